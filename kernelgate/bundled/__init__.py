"""Our own suite, as the wheel ships it. In a checkout, tests/ and tolerances.toml here are links."""

from pathlib import Path

from kernelgate import table

SETTINGS = Path(__file__).with_name("pytest.ini")
ROOT = Path(__file__).with_name(table.FILE_NAME).resolve().parent
