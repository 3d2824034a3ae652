"""The ways in which a run or a check can end early."""

import difflib
from collections.abc import Iterable


class SetupError(Exception):
    """The user must fix an option, the table or the machine. Shown as one short message, without a traceback."""


class Fault(AssertionError):
    """A check found the implementation wrong. The message says all there is to say."""


class Unsupported(Exception):
    """An implementation that may decline a call has done so."""


def suggest(word: str, valid: Iterable[str]) -> str:
    """Returns the end of a message about a misspelt `word`: the nearest of the `valid` names, and then all of them."""
    names = list(valid)
    if not names:
        return "there is none to choose from"
    nearest = difflib.get_close_matches(word, names, n=1, cutoff=0)[0]
    return f"the nearest is '{nearest}' (valid: {', '.join(names)})"
