"""Custom operators that an eager call can bypass: the dispatcher takes longer than many a kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_TENSORS = frozenset([Tensor, torch.nn.Parameter])


def intercepted() -> bool:
    """Whether a mode, a transform or a tracer has to see each operator."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def is_plain(tensor: Tensor) -> bool:
    """Whether its memory holds its values."""
    return type(tensor) in _TENSORS and not tensor.is_meta and not tensor.is_neg()


class Operator:
    """`torch.library.custom_op` for a launcher that changes no argument, and takes none by keyword."""

    def __init__(self, name: str, launcher: Callable[..., Any]) -> None:
        self.launcher = launcher
        self.registered = torch.library.custom_op(name, self.launcher, mutates_args=())
        self.register_fake = self.registered.register_fake
        self._name = name
        self._differentiably: Callable[..., Any] = self.registered

    def register_autograd(self, backward: Callable[..., Any], setup_context: Callable[..., None] | None = None) -> None:
        self.registered.register_autograd(backward, setup_context=setup_context)
        if setup_context is None:
            return
        launcher = self.launcher

        def forward(ctx: Any, *args: Any) -> Any:
            output = launcher(*args)
            setup_context(ctx, args, output)
            return output

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        function: Any = type(self._name.replace("::", "_"), (torch.autograd.Function,), methods)
        self._differentiably = function.apply

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or kwargs:
            return self.registered(*args, **kwargs)
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        if intercepted() or not all(map(is_plain, tensors)):
            return self.registered(*args)
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            return self._differentiably(*args)
        return self.launcher(*args)


def operator(name: str) -> Callable[[Callable[..., Any]], Operator]:
    return lambda launcher: Operator(name, launcher)
