"""Keeps a message's text from acting on a terminal or on a workflow's log."""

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
    """For captured output, which may keep its colours."""
    return _COMMAND.sub(r"\1\\::", encodable(text)).replace("##[", "##\\[")


def plain(text: str) -> str:
    """Safe to print. Every escape is visible, so nothing is lost."""
    return without_commands(_CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text.replace("\r\n", "\n")))


def first_line(text: str) -> str:
    return text.strip().partition("\n")[0]
