"""Cases and calling modes as text: what `--case` and `--calling` take, and what a failure prints."""

import ast
import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from kernelgate.domain import Params
from kernelgate.draw import stable_seed
from kernelgate.errors import SetupError, suggest
from kernelgate.spec import Case, Spec

_LONGEST_ID = 100
_WORDS = {"true": True, "false": False, "none": None, "inf": float("inf")}


@dataclass(frozen=True)
class CallingMode:
    """A check that runs a drawn case, with layouts for its inputs and incoming gradients."""

    check: str = "strict"
    label: str = ""
    layouts: Mapping[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        name = f"{self.check}:{self.label}" if self.label else self.check
        return ",".join([name, *(f"{name}={layout}" for name, layout in self.layouts.items())])

    @classmethod
    def parse(cls, text: str) -> "CallingMode":
        parts = [part.strip() for part in text.split(",") if part.strip()]
        checks = [part for part in parts if "=" not in part]
        if len(checks) > 1:
            raise SetupError(f"--calling {text}: write one CHECK or CHECK:VARIANT, and then any TENSOR=LAYOUT")
        check, _, label = (checks[0] if checks else "strict").partition(":")
        pairs = (part.partition("=") for part in parts if "=" in part)
        return cls(check, label, {name.strip(): layout.strip() for name, _, layout in pairs})


def case_of(spec: Spec, params: Params) -> Case:
    """Makes a case of `params`, named after them. It is a probe, so that every check takes it."""
    name = re.sub(r"[^\w.+-]+", "_", "-".join(_label(*item) for item in params.items())) or "default"
    if len(name) > _LONGEST_ID:
        name = f"{name[:_LONGEST_ID]}-{stable_seed(name):08x}"
    return Case(name, params, ordinary=spec.domain is not None and spec.domain.is_ordinary(params), probe=True)


def _label(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return name if value else f"no_{name}"
    return name + ("_".join(map(str, value)) if isinstance(value, tuple | list) else str(value))


def source(case: Case) -> str:
    """Writes `case` as a line of Python, to paste into a spec's cases."""
    flags = {"ordinary=False": not case.ordinary, "probe=True": case.probe, "gpu_only=True": case.gpu_only}
    params = ", ".join(f'"{name}": {value!r}' for name, value in case.params.items())
    return f'Case("{case.id}", {{{params}}}{"".join(f", {flag}" for flag, given in flags.items() if given)})'


def written(params: Mapping[str, Any]) -> str:
    """Writes `params` as the text that `--case` takes."""
    return ",".join(f"{name}={value!r}" for name, value in params.items())


def parse(text: str) -> Params:
    """Parses comma-separated NAME=VALUE pairs. A value is a Python literal, a dtype, or a bare word for a string."""
    try:
        call = ast.parse(f"case({text.strip()})", mode="eval").body
        if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name) or call.args:
            raise ValueError
        names = [keyword.arg for keyword in call.keywords]
        if None in names or len(set(names)) < len(names):
            raise ValueError
        return {str(keyword.arg): _value(keyword.value) for keyword in call.keywords}
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        advice = "write NAME=VALUE once for each parameter, with commas between"
        raise SetupError(f"--case {text!r}: {advice}, as in 'N=300,H=8,causal=True,window=(5,0)'") from None


def _value(node: ast.expr) -> Any:
    match node:
        case ast.Name(word):
            return _WORDS.get(word.lower(), word)
        case ast.Attribute(ast.Name("torch"), name) if isinstance(getattr(torch, name, None), torch.dtype):
            return getattr(torch, name)
        case ast.Tuple(items):
            return tuple(map(_value, items))
    return ast.literal_eval(node)


def check_names(spec: Spec, params: Params) -> None:
    """Refuses `params` with a missing name, or with one that the spec never uses: `make_inputs` may take any."""
    declared = list(inspect.signature(spec.make_inputs).parameters.values())[1:]
    named = [each for each in declared if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
    known = {each.name for each in named}.union(*(case.params for case in (*spec.cases, *spec.benchmarks)))
    if len(named) < len(declared):
        known |= set(inspect.signature(spec.kernel).parameters) - {tensor.name for tensor in spec.inputs}
        known |= set(spec.domain.parameters) if spec.domain and not spec.domain.params else set()
    for name in params.keys() - known:
        raise SetupError(f"--case: {spec.name} has no parameter '{name}'; {suggest(name, sorted(known))}")
    if missing := [each.name for each in named if each.default is each.empty and each.name not in params]:
        raise SetupError(f"--case: {spec.name} also needs {', '.join(missing)}")
