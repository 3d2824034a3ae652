"""Our own suite, as the wheel ships it. In a checkout, tests/ and tolerances.toml here are links."""

from kernelgate.suite.bundled import ROOT, SETTINGS

__all__ = ["ROOT", "SETTINGS"]
