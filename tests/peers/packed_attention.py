"""Other people's attention over packed sequences: the installed packages, and the dialects for anyone's fork."""

import torch

from kernelgate.spec import Impl

from .. import dialects
from . import _flash, _serving

# It adds up dq with atomics, in whatever order the blocks finish.
_FA2 = {"gpu_only": True, "repeatable": False, "waives": _serving.NAN_ROWS}

DIALECTS = dialects.PACKED
PEERS: list[Impl] = [
    Impl("fa2", _serving.load_packed_fa2, source=_flash.fa2_source, **_FA2),
    *_serving.later_versions(paged=False),
    Impl("varlen", _serving.load_varlen, source=lambda: f"varlen_attn in PyTorch {torch.__version__}", **_FA2),
]
