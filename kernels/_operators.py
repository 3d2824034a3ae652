"""Custom operators that an eager call can bypass: PyTorch's dispatcher takes longer than many a kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active as _transforms
from torch._C import _functorch, _is_tracing
from torch._C import _is_torch_function_mode_enabled as _function_mode
from torch._C import _len_torch_dispatch_stack as _dispatch_modes
from torch.autograd import forward_ad
from torch.compiler import is_compiling

_TENSORS = frozenset([Tensor, torch.nn.Parameter])
_VALUES = frozenset([int, float, bool, str, type(None), torch.dtype])


class Operator:
    """A `torch.library.custom_op` whose launcher is called directly when nothing needs to see the operator."""

    def __init__(self, name: str, launcher: Callable[..., Any]) -> None:
        self.launcher = launcher
        self.registered = torch.library.custom_op(name, launcher, mutates_args=())
        self.register_fake = self.registered.register_fake
        self._name = name
        self._differentiably: Callable[..., Any] = self.registered

    def register_autograd(self, backward: Callable[..., Any], setup_context: Callable[..., None] | None = None) -> None:
        """Makes the operator differentiable in reverse mode.

        Args:
            backward: Takes the context and the outputs' gradients, and returns a gradient or None for each argument.
            setup_context: Takes the context, the arguments and the output, and saves what `backward` needs.
        """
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
        if forward_ad._current_level >= 0 and _may_have_tangents((args, kwargs)):
            # A custom operator would drop the tangents, which PyTorch reads as a derivative of zero.
            raise RuntimeError(f"{self._name} has no forward-mode derivative (forward_ad, jvp, jacfwd or hessian)")
        if kwargs or operators_are_watched():
            return self.registered(*args, **kwargs)
        training = False
        for arg in args:
            if type(arg) not in _VALUES:
                if type(arg) not in _TENSORS or arg.is_meta or arg.is_neg():
                    return self.registered(*args)
                training = training or arg.requires_grad
        return self._differentiably(*args) if training and torch.is_grad_enabled() else self.launcher(*args)


def operator(name: str) -> Callable[[Callable[..., Any]], Operator]:
    """Returns a decorator that turns a launcher into a custom operator, so that it works under `torch.compile`.

    The launcher must have type annotations, change none of its arguments, and return new tensors.

    Args:
        name: The operator's name in `torch.library`, as in "namespace::name".
    """
    return lambda launcher: Operator(name, launcher)


def operators_are_watched() -> bool:
    """Whether the compiler, a mode, a transform, a tracer or forward-mode autograd has to see each operator."""
    if is_compiling() or forward_ad._current_level >= 0:
        return True
    return bool(_dispatch_modes() or _function_mode() or _transforms() or _is_tracing())


def _may_have_tangents(arguments: Any) -> bool:
    """`torch.compile` and nested `torch.func` transforms hide tangents, so their tensors all count."""
    return is_compiling() or any(
        _functorch.is_functorch_wrapped_tensor(x) or forward_ad.unpack_dual(x).tangent is not None
        for x in torch.utils._pytree.tree_leaves(arguments)
        if isinstance(x, Tensor)
    )
