"""Where our own suite lies, in a wheel or in a checkout."""

from pathlib import Path

from kernelgate.suite import tolerances

SETTINGS = Path(__file__).parents[1] / "bundled" / "pytest.ini"
ROOT = SETTINGS.with_name(tolerances.FILE_NAME).resolve().parent
