"""Follow the calls of modules, whether the model writes `module(x)` or `module.forward(x)`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType

from torch import nn

from shardfx.compiler.torch_private import MODULE_CALL

# What code may read from a method, as to list its arguments.
_METHOD_ATTRIBUTES = (*functools.WRAPPER_ASSIGNMENTS, "__self__", "__func__", "__code__")
Hook = Callable[..., object]


def is_callable(module: nn.Module) -> bool:
    """False for a container like `ModuleList`, which has no `forward`."""
    return type(module).forward is not nn.Module.forward or "forward" in vars(module)


def forward_code(module: nn.Module) -> CodeType | None:
    """The code of `module.forward`, if that is a plain method, whose frames show the module as `self`."""
    if getattr(module.forward, "__self__", None) is not module:
        return None
    code: CodeType | None = getattr(inspect.unwrap(module.forward), "__code__", None)
    return code if code and code.co_name == "forward" and code.co_argcount else None


@contextlib.contextmanager
def hooked(
    modules: Iterable[tuple[str, nn.Module]], enter: Hook | None = None, leave: Hook | None = None
) -> Iterator[None]:
    """Add a forward pre-hook and a forward hook that also run when `forward` is called directly.

    They are called as `enter(name, module, args)` and `leave(name, module, args, kwargs, output)`.
    """
    with contextlib.ExitStack() as undo:
        for name, module in modules:
            before, after = (hook and functools.partial(hook, name) for hook in (enter, leave))
            if before:
                undo.enter_context(module.register_forward_pre_hook(before, prepend=True))
            if after:
                undo.enter_context(module.register_forward_hook(after, with_kwargs=True))
            if is_callable(module):
                undo.enter_context(_wrapped(module, before, after))
        yield


@contextlib.contextmanager
def _wrapped(module: nn.Module, enter: Hook | None, leave: Hook | None) -> Iterator[None]:
    fields, forward, hooks = vars(module), module.forward, [(enter, leave)]
    had_own = "forward" in fields
    # A walk of the Python state sees through a partial, to whatever the user's own `forward` reads.
    wrapper = functools.partial(_call_forward, module, forward, hooks)
    fields["forward"] = functools.update_wrapper(wrapper, forward, _METHOD_ATTRIBUTES)
    try:
        yield
    finally:
        hooks[:] = [(None, None)]  # the model may have kept the wrapper
        if fields.get("forward") is wrapper:  # or have assigned another
            fields["forward"] = forward
            if not had_own:
                del fields["forward"]


def _call_forward(
    module: nn.Module,
    forward: Hook,
    hooks: list[tuple[Hook | None, Hook | None]],
    /,
    *args: object,
    **kwargs: object,
) -> object:
    """Run `forward` between the hooks, unless an enclosing call of the module has run them."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not (
        (frame.f_code is MODULE_CALL and frame.f_locals["self"] is module)
        or (frame.f_code is FORWARD_CALL and frame.f_locals["hooks"] is hooks)
    ):
        frame = frame.f_back
    enter, leave = (None, None) if frame else hooks[0]
    if enter:
        enter(module, args)
    output = forward(*args, **kwargs)
    replacement = leave(module, args, kwargs, output) if leave else None
    return output if replacement is None else replacement


# The code that the `forward` of a hooked module passes through, with the module as its first argument.
FORWARD_CALL = _call_forward.__code__
