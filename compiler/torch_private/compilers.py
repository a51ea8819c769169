"""Dynamo, to find and bypass `torch.compile`."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

_Function = TypeVar("_Function", bound=Callable[..., Any])


def hidden_from_dynamo(function: _Function) -> _Function:
    """Like `torch.compiler.disable`, but Dynamo is imported only at the first call."""
    return torch._disable_dynamo(function)  # type: ignore[attr-defined, return-value]


def unwrap_compiled(module: Any) -> Any:
    """Return the module that `torch.compile` has wrapped, or else `module` itself."""
    dynamo = sys.modules.get("torch._dynamo.eval_frame")
    return module._orig_mod if dynamo and isinstance(module, dynamo.OptimizedModule) else module


def _dynamo_contexts(module: nn.Module) -> list[Any]:
    """Return the context of each `torch.compile` that wraps the module, its `forward` or its calls."""
    calls: list[Any] = [vars(module).get(name) for name in ("forward", "_compiled_call_impl")]
    getters = (call.get_compiler_config for call in calls if hasattr(call, "get_compiler_config"))
    return [inspect.getclosurevars(getter).nonlocals["self"] for getter in getters]


def _uses_inductor(context: Any) -> bool:
    backend = getattr(context, "callback", None)
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend  # type: ignore[union-attr]
    return isinstance(backend, torch._TorchCompileInductorWrapper)


def asks_for_inductor(module: nn.Module) -> bool:
    """Whether `torch.compile` was applied to `module` with Inductor as its backend."""
    return any(map(_uses_inductor, _dynamo_contexts(module)))


def caller_asks_for_inductor() -> bool:
    """Whether a function further up this thread's stack runs under `torch.compile` with Inductor."""
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if frame.f_code.co_name == "compile_wrapper":
            return _uses_inductor(frame.f_locals.get("self"))
    return False


def ignoring_torch_compile(model: nn.Module) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which the compiled submodules of `model` run their own Python code."""
    if any(map(_dynamo_contexts, model.modules())):
        return torch.compiler.set_stance("force_eager")  # type: ignore[no-any-return]
    return contextlib.nullcontext()
