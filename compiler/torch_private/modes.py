"""Dispatch modes and global switches: what a trace sets, and the ways to step outside it."""

from __future__ import annotations

import contextlib
import logging
import sys
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.attention import flex_attention
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes

from shardfx.compiler.torch_private.fakes import FakeTensor
from shardfx.compiler.torch_private.modules import GLOBAL_MODULE_HOOKS, is_profiling_hook

# Held while global switches are set. Threads that overlapped would put back each other's values.
_SWITCHES = threading.RLock()
_COMPILING = contextlib.ExitStack()  # holds `_compiling`, so that a trace can leave it for a while


@contextlib.contextmanager
def real_tensors() -> Iterator[None]:
    """Step outside any trace, to compute on real tensors."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


# Contexts in which no `__torch_dispatch__`, and no `__torch_function__`, is called. Together they are a
# quicker `real_tensors`, for ops whose kernels call no Python.
without_dispatch = torch._C._DisableTorchDispatch
without_functions = torch._C.DisableTorchFunction


@contextlib.contextmanager
def _setting(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def _compiling() -> Any:
    """A context in which `torch.compiler.is_compiling()` is true."""
    if hasattr(torch.compiler, "_compile_session_context"):
        return torch.compiler._compile_session_context()
    return _setting(torch.compiler, "_is_compiling_flag", True)  # torch 2.11


def _differentiable_collectives() -> Any:
    """A context in which `torch.distributed.nn`'s functions do not refuse to be traced."""
    functions, refusal = sys.modules.get("torch.distributed.nn.functional"), "_not_supported_under_compile"
    if hasattr(functions, refusal):
        return _setting(functions, refusal, lambda *args, **kwargs: None)
    return contextlib.nullcontext()


@contextlib.contextmanager
def tracing_settings() -> Iterator[None]:
    """Set torch's global switches so that models take the paths that can be traced."""
    with (
        _SWITCHES,
        # Under these two, libraries skip the shortcuts and checks that read a tensor's values.
        _COMPILING,
        _differentiable_collectives(),
        # `flex_attention` then calls its op directly, and also on the fake CPU tensors of a plan for GPUs.
        _setting(flex_attention, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True),
        _setting(flex_attention, "_validate_device", lambda *tensors: None),
        _setting(torch.distributions.Distribution, "_validate_args", False),
        # It logs a page of its own frames before raising an error, which capture reports in the user's terms.
        _setting(logging.getLogger(FakeTensor.__module__), "disabled", True),
        # The gradient of a write to a view is then made of the view's own ops, and not of `as_strided`.
        torch.autograd.grad_mode._force_original_view_tracking(True),
    ):
        _COMPILING.enter_context(_compiling())
        backends = torch._C._get_cudnn_enabled(), torch._C._get_mkldnn_enabled()
        # These backends' ops for batch norm and RNNs hide what the rules need to see.
        torch._C._set_cudnn_enabled(False)
        torch._C._set_mkldnn_enabled(False)
        try:
            yield
        finally:
            torch._C._set_cudnn_enabled(backends[0])
            torch._C._set_mkldnn_enabled(backends[1])


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Suspend the caller's dispatch modes, profiling hooks and saved-tensor hooks, which are for the step."""
    with _SWITCHES, _disable_current_modes():
        suspended = [
            (table, key, hook)
            for table in GLOBAL_MODULE_HOOKS.values()
            for key, hook in table.items()
            if is_profiling_hook(hook)
        ]
        for table, key, _ in suspended:
            del table[key]
        autograd: Any = torch._C._autograd
        packers = []
        while hooks := autograd._top_saved_tensors_default_hooks(True):
            packers.append(hooks)
            autograd._pop_saved_tensors_default_hooks()
        try:
            yield
        finally:
            for hooks in reversed(packers):
                autograd._push_saved_tensors_default_hooks(*hooks)
            for table, key, hook in suspended:
                table[key] = hook


@contextlib.contextmanager
def symbolic_settings() -> Iterator[None]:
    """Set torch's global switches so that ops on fake tensors leave SymInts symbolic."""
    from torch._dispatch.python import enable_python_dispatcher

    # These backends are chosen by the size of the batch, which would become a guard.
    backends = torch.backends
    with (
        _SWITCHES,
        enable_python_dispatcher(),
        backends.nnpack.flags(False),
        backends.mkldnn.flags(False, None, None, None),
    ):
        yield


# torch's own functions that read a tensor's value only to find a shortcut, so that False is always right.
SHORTCUT_PROBES = frozenset({torch.nn.modules.transformer._detect_is_causal_mask.__code__})


# `torch._check_tensor_all` reads its condition's value here.
TENSOR_CHECK = torch._check_tensor_all_with.__code__


def redispatch(function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Call one of torch's Python functions, without its offering itself to the modes again."""
    if hasattr(torch.overrides, "redispatch_function"):
        return torch.overrides.redispatch_function(function, types, args, kwargs)
    # torch 2.11 lacks that, so call a copy whose checks find nothing.
    checks = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
    scope = function.__globals__ | dict.fromkeys(checks, lambda *args: False)
    copy = type(function)(function.__code__, scope, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy(*args, **kwargs)


def without_torch_function() -> Any:
    """A context in which tensor subclasses' `__torch_function__` is not called."""
    return torch._C.DisableTorchFunctionSubclass()


def below_autograd() -> Any:
    """A context in which ops skip autograd's bookkeeping. Unlike inference mode it makes ordinary tensors."""
    return torch._C._AutoDispatchBelowADInplaceOrView()


@contextlib.contextmanager
def above_autograd() -> Iterator[None]:
    """Undo `below_autograd`, for third-party code that takes gradients by itself."""
    keys, excluded = torch._C.DispatchKey, torch._C._dispatch_tls_local_exclude_set()
    for key in (
        keys.AutogradFunctionality,
        keys.AutogradOther,
        keys.AutogradNestedTensor,
        keys.ADInplaceOrView,
    ):
        excluded = excluded.remove(key)
    with torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded):
        yield


@contextlib.contextmanager
def outside_tracing() -> Iterator[None]:
    """In the middle of a trace, run third-party code on real tensors as a step would."""
    from torch._dispatch.python import no_python_dispatcher

    modes = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
    _COMPILING.close()
    try:
        with unobserved(), no_python_dispatcher():
            yield
    finally:
        _COMPILING.enter_context(_compiling())
        for mode in reversed(modes):
            torch._C._push_on_torch_function_stack(mode)


def indexing_under_vmap() -> Any:
    """A context in which `tensor[index]` does not read the value of an index that `vmap` has made 0-d."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

    return TransformGetItemToIndex()
