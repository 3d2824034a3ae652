"""What `kernelgate --version` prints: all that a bug report needs, even where torch or the GPU is broken."""

import importlib.metadata
import os
import platform
from collections.abc import Iterator
from pathlib import Path

from kernelgate import __version__

_PACKAGES = ("torch", "triton", "numpy", "pytest", "pytest-xdist", "pytest-benchmark", "flash-attn", "tilelang")
_VARIABLES = ("KERNELGATE_", "TRITON_", "CUDA_VISIBLE_DEVICES", "PYTORCH_")


def lines() -> Iterator[str]:
    yield f"kernelgate {__version__}"
    yield f"installed in: {Path(__file__).parent}"
    yield f"python: {platform.python_version()} on {platform.platform()}"
    for package in _PACKAGES:
        try:
            yield f"{package}: {importlib.metadata.version(package)}"
        except importlib.metadata.PackageNotFoundError:
            yield f"{package}: not installed"
    try:
        yield from _devices()
    except Exception as error:
        yield f"GPU: unknown, since torch raised {type(error).__name__}: {error}"
    yield from (f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith(_VARIABLES))


def _devices() -> Iterator[str]:
    import torch

    yield f"CUDA: {torch.version.cuda or 'not in this build of torch'}"
    if not torch.cuda.is_available():
        yield "GPU: none is usable"
        return
    yield f"cuDNN: {torch.backends.cudnn.version()}"
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        yield f"GPU {index}: {card.name}, sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB"
