"""Keeps a message's text from acting on a terminal, on a workflow's log or on Markdown."""

import re
from typing import Any

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# GitHub's runner obeys `::name::` at the start of a line, indented or not, and `##[name]` anywhere.
_COMMAND = re.compile(r"(?:^|(?<=\r))([^\S\r\n]*)::", re.MULTILINE)


def encodable(value: Any) -> Any:
    """A string, or plain data that holds some, with each lone surrogate written as an escape."""
    if isinstance(value, str):
        return value if value.isascii() else value.encode(errors="backslashreplace").decode()
    if type(value) is dict:
        return {encodable(key): encodable(item) for key, item in value.items()}
    return type(value)(map(encodable, value)) if type(value) in (list, tuple) else value


def without_commands(text: str) -> str:
    """Escapes GitHub's workflow commands in `text`, and leaves its colours."""
    return _COMMAND.sub(r"\1\\::", encodable(text)).replace("##[", "##\\[")


def plain(text: str) -> str:
    """Makes `text` safe to print, by writing control characters and workflow commands as visible escapes."""
    return without_commands(_CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text.replace("\r\n", "\n")))


def escaped(text: str) -> str:
    """Puts `text` on one line, and escapes its markup. An underscore inside a word is none."""
    text = re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
    # GitHub turns these into mentions and links even when they are escaped.
    return re.sub(r"(@|:(?=//)|www)", "\\1\u200b", text)


def first_line(text: str) -> str:
    return text.strip().partition("\n")[0]
