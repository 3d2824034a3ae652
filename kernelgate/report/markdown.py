"""Names and messages in Markdown."""

import re


def escaped(text: str) -> str:
    """On one line, and with no meaning as markup. An underscore inside a word has none."""
    text = re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
    # GitHub turns these into mentions and links even when they are escaped.
    return re.sub(r"(@|:(?=//)|www)", "\\1\u200b", text)
