"""Checks a call, and then times it."""

from kernelgate.errors import Fault


class InvalidTiming(Fault):
    """The measured time is not that of the work, as when work is cached, skipped or left on another stream."""
