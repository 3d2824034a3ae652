"""Other people's attention over a paged cache: the installed packages, and the dialects for anyone's fork."""

import importlib
import importlib.util

from kernelgate.spec import Dialect, Function, Impl
from kernelgate.suite.engines import Package

from .. import dialects
from ..dialects import flashmla, sglang, vllm
from . import _flash, _serving


def _triton_kernel(dialect: Dialect, package: Package, file: str) -> Impl:
    def load() -> Function:
        return dialect.adapt(getattr(package.import_installed(f"{package.homes[0]}.{file}"), dialect.function))

    return Impl(dialect.name, load, source=package.source, waives=dialect.waives)


def load_flashmla() -> Function:
    """Takes FlashMLA's own package, or else vLLM's build."""
    if importlib.util.find_spec("flash_mla"):
        module = importlib.import_module("flash_mla")
    else:
        module = vllm.PACKAGE.import_installed("vllm.third_party.flashmla.flash_mla_interface")
    return flashmla.DIALECT.adapt(module.flash_mla_with_kvcache)


def flashmla_source() -> str:
    if importlib.util.find_spec("flash_mla"):
        return f"flash_mla {importlib.import_module('flash_mla').__version__}"
    return f"the FlashMLA of {vllm.PACKAGE.source()}"


DIALECTS = dialects.PAGED
PEERS: list[Impl] = [
    Impl("fa2", _serving.load_paged_fa2, gpu_only=True, source=_flash.fa2_source, waives=_serving.NAN_ROWS),
    *_serving.later_versions(paged=True),
    Impl("flashmla", load_flashmla, gpu_only=True, source=flashmla_source, waives=_serving.NAN_ROWS),
    _triton_kernel(vllm.DIALECT, vllm.PACKAGE, "triton_unified_attention"),
    _triton_kernel(sglang.DIALECTS[0], sglang.PACKAGE, "decode_attention"),
    _triton_kernel(sglang.DIALECTS[1], sglang.PACKAGE, "extend_attention"),
]
