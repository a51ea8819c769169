"""The tables, hooks and calls of `nn.Module`."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

GLOBAL_MODULE_HOOKS: dict[str, dict[int, Any]] = {
    name: getattr(nn.modules.module, f"_global{name}")
    for name in ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
}


def is_profiling_hook(hook: Any) -> bool:
    """Whether a global module hook belongs to one of torch's tools, such as `FlopCounterMode`."""
    return type(getattr(hook, "__self__", None)).__module__.startswith("torch.")


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def parametrizations_are_cached() -> bool:
    return bool(nn.utils.parametrize._cache_enabled)


@contextlib.contextmanager
def redirect_calls(calls: Mapping[nn.Module, Callable[..., Any] | None]) -> Iterator[None]:
    """In this context, calling a module calls its function and skips its hooks. None means no redirect."""
    before = {module: module._compiled_call_impl for module in calls}

    def install(functions: Mapping[nn.Module, Callable[..., Any] | None]) -> None:
        for module, function in functions.items():
            vars(module).pop("_compiled_call_impl", None)
            if function:
                vars(module)["_compiled_call_impl"] = function

    install(calls)
    try:
        yield
    finally:
        install(before)


def set_parameter_table(module: nn.Module, table: dict[str, Any]) -> None:
    vars(module)["_parameters"] = table


def call_unredirected(module: nn.Module, args: Any, kwargs: Any) -> Any:
    """Call a module with its hooks, whatever `redirect_calls` says."""
    return module._call_impl(*args, **kwargs)


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def set_member_tables(module: nn.Module, parameters: dict[str, Any], buffers: dict[str, Any]) -> None:
    vars(module).update(_parameters=parameters, _buffers=buffers)


# The code that every call of a module passes through, with the module as `self`.
MODULE_CALL = nn.Module._call_impl.__code__
# The same for `to`, `cuda`, `float` and their kin.
MODULE_CONVERSION = nn.Module._apply.__code__

# These read a module's `__dict__`.
module_tables = operator.itemgetter("_parameters", "_buffers", "_modules")
module_hooks = operator.itemgetter(*GLOBAL_MODULE_HOOKS)


def share_members(wrapper: nn.Module, module: nn.Module) -> None:
    """Give `wrapper` the very parameters, buffers and children of `module`, under the same names."""
    for members in ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules"):
        vars(wrapper)[members] = vars(module)[members]


plain_batch_norm: Callable[[Any, torch.Tensor], torch.Tensor] = nn.modules.batchnorm._BatchNorm.forward
