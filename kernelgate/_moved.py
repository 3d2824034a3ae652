"""Keeps released module paths working. An old path gives the very same module object, so patching it works too."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "kernelgate.audit.hunt": "kernelgate.audit.mutant_runs",
    "kernelgate.benchmarking": "kernelgate.bench.runner",
    "kernelgate.bfloat16": "kernelgate.interpreter.bfloat16",
    "kernelgate.calibration_edit": "kernelgate.calibration.editing",
    "kernelgate.calibration_text": "kernelgate.calibration.printing",
    "kernelgate.calling": "kernelgate.numerics.calling",
    "kernelgate.compare": "kernelgate.numerics.compare",
    "kernelgate.compiling": "kernelgate.runtime.compiling",
    "kernelgate.devices": "kernelgate.runtime.devices",
    "kernelgate.gate.imports": "kernelgate.isolation.imports",
    "kernelgate.git": "kernelgate.isolation.git",
    "kernelgate.implementations": "kernelgate.suite.implementations",
    "kernelgate.interpreter_selftest": "kernelgate.interpreter.selftest",
    "kernelgate.interpreter_types": "kernelgate.interpreter.type_cache",
    "kernelgate.launches": "kernelgate.runtime.launches",
    "kernelgate.layouts": "kernelgate.runtime.layouts",
    "kernelgate.locate": "kernelgate.numerics.locate",
    "kernelgate.markdown": "kernelgate.report.markdown",
    "kernelgate.memcheck": "kernelgate.interpreter.memcheck",
    "kernelgate.memory": "kernelgate.runtime.memory",
    "kernelgate.perturbation": "kernelgate.numerics.perturbation",
    "kernelgate.plugin.survival": "kernelgate.plugin.crash_recovery",
    "kernelgate.plugin.turns": "kernelgate.plugin.gpu_lock",
    "kernelgate.shadow": "kernelgate.interpreter.shadow",
    "kernelgate.sidecar": "kernelgate.isolation.sidecar",
    "kernelgate.table": "kernelgate.suite.tolerances",
    "kernelgate.tables": "kernelgate.report.terminal",
    "kernelgate.timing": "kernelgate.bench.timing",
    "kernelgate.trees": "kernelgate.isolation.trees",
}


class Finder:
    """An entry of `sys.meta_path`, and the loader of what it finds."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        # An import returns whatever stands in sys.modules afterwards.
        sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])
