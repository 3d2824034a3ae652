"""Chooses between the GPU and Triton's interpreter, and says what was chosen."""

import importlib.metadata
import os
import platform
import sys
import warnings
from pathlib import Path

import torch

from kernelgate.errors import SetupError, suggest

CHOICES = ("auto", "cuda", "cpu")
VARIABLE = "KERNELGATE_DEVICE"


def choose(request: str | None) -> str:
    """Returns 'cuda' or 'cpu' for `--device request`. A machine whose GPU is broken never falls back on its CPU."""
    request = request or os.environ.get(VARIABLE) or "auto"
    if request not in CHOICES:
        raise SetupError(f"{VARIABLE}={request}: unknown device; {suggest(request, CHOICES)}")
    if request == "cpu":
        return "cpu"
    with warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return "cuda"
    cause = str(complaints[0].message) if complaints else "PyTorch finds no CUDA device"
    if torch.version.cuda is None:
        cause = "this PyTorch was built without CUDA"
    if request == "cuda":
        raise SetupError(f"the device is cuda, but there is no usable GPU: {cause}")
    if nvidia_present():
        raise SetupError(f"an NVIDIA device is present but unusable: {cause}. To test without it, pass --device cpu")
    return "cpu"


def nvidia_present() -> bool:
    """Whether the machine has an NVIDIA GPU. This looks at the bus too, since a broken driver leaves no files."""
    if any(Path("/dev").glob("nvidia[0-9]*")):
        return True
    return any(
        (slot / "vendor").read_text().strip() == "0x10de" and (slot / "class").read_text().startswith("0x03")
        for slot in Path("/sys/bus/pci/devices").glob("*")
    )


def activate(kind: str, worker: int = 0) -> torch.device:
    """Readies this process for a device of that `kind`, and returns it. Call it before any kernel is imported.

    `worker` is the process's number, by which workers spread over the visible GPUs.
    """
    if kind == "cpu":
        if "triton" in sys.modules and os.environ.get("TRITON_INTERPRET") != "1":
            raise SetupError(
                "Triton was imported before kernelgate could turn on its interpreter: set TRITON_INTERPRET=1"
            )
        os.environ["TRITON_INTERPRET"] = "1"
        # For the workers that this process starts: a tile's dot is too small to share, and idle threads spin.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        from kernelgate import interpreter

        interpreter.install()
        return torch.device("cpu")
    os.environ.pop("TRITON_INTERPRET", None)
    import triton

    from kernelgate.runtime import cache_keys

    cache_keys.hash_helpers_first()
    # Otherwise Inductor points this elsewhere when it first runs, and every kernel is compiled a second time.
    os.environ.setdefault("TRITON_CACHE_DIR", triton.knobs.cache.dir)
    device = torch.device("cuda", worker % torch.cuda.device_count())
    try:
        torch.cuda.set_device(device)
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        raise SetupError(f"{device} is unusable: {str(error).splitlines()[0]}") from None
    return device


def name(device: torch.device) -> str:
    """Returns what reports call `device`."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU (Triton's interpreter)"


def environment(device: torch.device) -> dict[str, str]:
    """Returns the name of `device` and the versions that a run on it depends on."""
    facts = {"device": name(device), "torch": str(torch.__version__), "triton": importlib.metadata.version("triton")}
    if device.type == "cuda":
        facts |= {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
    return facts | {"python": platform.python_version()}
