"""Every private torch name that shardfx uses, so that a new torch release breaks one file at most."""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
import logging
import math
import operator
import sys
import threading
import traceback
from collections.abc import Callable, Hashable, Iterator, Mapping
from types import FrameType
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch import nn

from shardfx.compiler.versions import require_supported

require_supported("torch")  # first, because another release may lack the names below

from torch._C._distributed_c10d import AllgatherOptions as AllgatherOptions
from torch._ops import OpOverload as OpOverload
from torch._subclasses.fake_tensor import DataDependentOutputException as DataDependentOutputException
from torch._subclasses.fake_tensor import DynamicOutputShapeException as DynamicOutputShapeException
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch._subclasses.fake_tensor import UnsupportedOperatorException as UnsupportedOperatorException
from torch.nn.attention import flex_attention
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Held while global switches are set. Threads that overlapped would put back each other's values.
_SWITCHES = threading.RLock()
_COMPILING = contextlib.ExitStack()  # holds `_compiling`, so that a trace can leave it for a while


@contextlib.contextmanager
def real_tensors() -> Iterator[None]:
    """Step outside any trace, to compute on real tensors."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


# Contexts in which no `__torch_dispatch__`, and no `__torch_function__`, is called. Together they are a quicker
# `real_tensors`, for ops whose kernels call no Python.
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


def pointerless_fake_mode(environment: ShapeEnvironment | None) -> FakeTensorMode:
    """A fake mode whose tensors raise when C++ code asks for their memory, instead of giving it address 0."""
    mode = FakeTensorMode(shape_env=environment.torch if environment else None)
    mode._allow_unsafe_data_ptr_access = False
    # On SymInts, filling torch's cache costs more than the ops do, and `FakeResults` answers the repeats.
    mode.cache_enabled &= environment is None
    return mode


GLOBAL_MODULE_HOOKS: dict[str, dict[int, Any]] = {
    name: getattr(nn.modules.module, f"_global{name}")
    for name in ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
}


def is_profiling_hook(hook: Any) -> bool:
    """Whether a global module hook belongs to one of torch's tools, such as `FlopCounterMode`."""
    return type(getattr(hook, "__self__", None)).__module__.startswith("torch.")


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


class ShapeEnvironment:
    """torch's record of what a trace on SymInts has assumed of them. Symbols and assumptions are sympy's."""

    def __init__(self, on_pin: Callable[[Any], None]) -> None:
        """`on_pin` is told of each symbol as it turns out to need one value."""
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        class Watched(ShapeEnv):
            def _set_replacement(self, a: Any, tgt: Any, msg: str) -> None:
                if tgt.is_number:
                    on_pin(a)
                super()._set_replacement(a, tgt, msg)

        # Values that depend on data must raise, as they do without symbols.
        self.torch = Watched(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
        self._hints: tuple[int, ...] = ()

    def symbol(self, hint: int) -> Any:
        """A new SymInt, which torch takes to be at least 2."""
        from torch._dynamo.source import ConstantSource
        from torch.fx.experimental.symbolic_shapes import DimDynamic

        source = ConstantSource(f"size{len(self.torch.var_to_range)}")
        self._hints += (hint,)
        return self.torch.create_symintnode(
            self.torch.create_symbol(hint, source, DimDynamic.DYNAMIC), hint=hint, source=source
        )

    def symint(self, expression: Any, hint: int) -> Any:
        return self.torch.create_symintnode(expression, hint=hint)

    def unguarded(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which comparing SymInts records no assumption."""
        return self.torch.suppress_guards()

    def state(self) -> Hashable:
        """Equal for environments that answer every question about a SymInt alike."""
        known = self.torch
        return (
            self._hints,
            tuple(known.var_to_range.items()),
            tuple(known.replacements.items()),
            frozenset(known.divisible),
            tuple([guard.expr for guard in known.guards]),
            tuple([check.expr for checks in known.deferred_runtime_asserts.values() for check in checks]),
        )

    def assumptions(self) -> Iterator[Any]:
        import sympy  # type: ignore[import-untyped]

        for symbol, bounds in self.torch.var_to_range.items():
            yield sympy.Ge(symbol, bounds.lower, evaluate=False)
            if bounds.upper.is_Integer:
                yield sympy.Le(symbol, bounds.upper, evaluate=False)
        yield from (guard.expr for guard in self.torch.guards)
        yield from (check.expr for checks in self.torch.deferred_runtime_asserts.values() for check in checks)

    def divisors(self) -> dict[Any, int]:
        """For some symbols, a number that divides them."""
        found: dict[Any, int] = {}
        for symbol, divisor in (remainder.args for remainder in self.torch.divisible):
            if symbol.is_Symbol and divisor.is_Integer:
                found[symbol] = math.lcm(found.get(symbol, 1), int(divisor))
        return found


def mark_as_parameter(fake: torch.Tensor) -> None:
    """Make a tensor subclass an instance of `nn.Parameter`."""
    fake._is_param = True


def schema(op: OpOverload) -> Any:
    return op._schema


@functools.cache
def composite_kernel(op: OpOverload, device: str) -> Callable[..., Any] | None:
    """The implementation of an op that, on the type of `device`, is nothing but calls of other ops."""
    keys = torch._C.DispatchKey
    own = (
        keys.CUDA if device == "cuda" else keys.CPU,
        keys.CompositeExplicitAutograd,
        keys.CompositeExplicitAutogradNonFunctional,
    )
    if not torch._C._dispatch_has_kernel(op.name()):
        return None
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    if has(keys.CompositeImplicitAutograd) and not any(map(has, own)):
        return functools.partial(op._op_dk, keys.CompositeImplicitAutograd)
    return None


def storage_id(tensor: torch.Tensor) -> int:
    """Equal for tensors that share memory, fake ones too."""
    return int(tensor.untyped_storage()._cdata)


def version(tensor: torch.Tensor) -> int:
    """Grows with each write to the tensor."""
    return 0 if tensor.is_inference() else tensor._version


def has_hooks(tensor: torch.Tensor) -> bool:
    """Other than that of `set_own_hook`."""
    hooks = tensor._backward_hooks
    return bool((hooks and len(hooks) > (_OWN_HOOK in hooks)) or tensor._post_accumulate_grad_hooks)


_OWN_HOOK = -1  # the keys of handles count from 0


def set_own_hook(leaf: Any, hook: Callable[[torch.Tensor | None], torch.Tensor | None]) -> None:
    """Unlike `register_hook`, this may be repeated, and holds after `Module.to` has swapped the tensor."""
    # The handles of the user's hooks refer to this very dict.
    hooks = collections.OrderedDict() if leaf._backward_hooks is None else leaf._backward_hooks
    ordered = {_OWN_HOOK: hook, **hooks}
    hooks.clear()
    hooks.update(ordered)
    leaf._backward_hooks = hooks


def share_hooks(old: Any, new: Any) -> None:
    """Give the leaf `new` the hooks of the leaf `old`, so that their handles still remove them."""
    if old._backward_hooks:
        old._backward_hooks.pop(_OWN_HOOK, None)
        new._backward_hooks = old._backward_hooks
    if old._post_accumulate_grad_hooks:
        new._post_accumulate_grad_hooks = old._post_accumulate_grad_hooks


def wrap_hooks(leaf: Any, wrapper: type, name: str) -> None:
    """Replace each function from `leaf.register_hook` by `wrapper(function, name)`, unless that is done."""
    for key, hook in list((leaf._backward_hooks or {}).items()):
        if key != _OWN_HOOK and not isinstance(hook, wrapper):
            leaf._backward_hooks[key] = wrapper(hook, name)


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


def gradient_accumulator(leaf: torch.Tensor) -> Any:
    """Return the autograd node of a leaf. Unlike `get_gradient_edge`, this runs no op in Python."""
    with without_dispatch(), without_functions(), torch.enable_grad():
        return torch.ops.aten.alias.default(leaf).grad_fn.next_functions[0][0]


def next_autograd_number() -> int:
    """The sequence number that this thread's next autograd node will get."""
    return torch._C._autograd._get_sequence_nr()


def autograd_number(node: Any) -> int:
    return int(node._sequence_nr())


def running_autograd_number() -> int | None:
    """The sequence number of the autograd node that the engine is running, if it is."""
    node = torch._C._current_autograd_node()
    return None if node is None else autograd_number(node)


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


@contextlib.contextmanager
def redirect_calls(calls: Mapping[nn.Module, Callable[..., Any] | None]) -> Iterator[None]:
    """Meanwhile, calling each module calls its function instead, hooks and all. None is the module itself."""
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


def saved_tensors_hooks_in_force() -> Any:
    """Return the innermost pair of pack and unpack hooks, or None."""
    autograd: Any = torch._C._autograd
    return autograd._top_saved_tensors_default_hooks(True)


def after_this_backward(callback: Callable[[], None]) -> None:
    """Have the running backward call `callback` at its end. If it fails, it drops the callback."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def backward_retains_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


def ends_recomputation(error: BaseException) -> bool:
    """Whether activation checkpointing has raised `error` because it has all the tensors that it needs."""
    return type(error).__name__ == "_StopRecomputationError"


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
module_hooks = operator.itemgetter(
    "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
)

# torch's own functions that read a tensor's value only to find a shortcut, so that False is always right.
SHORTCUT_PROBES = frozenset({torch.nn.modules.transformer._detect_is_causal_mask.__code__})


# `torch._check_tensor_all` reads its condition's value here.
TENSOR_CHECK = torch._check_tensor_all_with.__code__


def decomposition(op: Any) -> Any:
    """torch's own meaning of an op in smaller ops, or None."""
    return torch._decomp.decomposition_table.get(op)


def overloads_of(op: object) -> list[OpOverload]:
    """The overloads that an op stands for, however it was got. Anything that is not an op has none."""
    if isinstance(op, torch._library.custom_ops.CustomOpDef):
        return [op._opoverload]
    if isinstance(op, torch._ops.OpOverloadPacket):
        return [getattr(op, name) for name in op.overloads()]
    return [op] if isinstance(op, OpOverload) else []


def tensor_arguments(op: Any) -> list[str]:
    """The names of an op's arguments that take one tensor, or may."""
    optional_tensor = torch._C.OptionalType.ofTensor()
    return [formal.name for formal in schema(op).arguments if formal.type.isSubtypeOf(optional_tensor)]


def bare_call(target: Callable[..., Any]) -> Callable[..., Any]:
    """An op without the Python frame that calling it goes through. Any other function is given back."""
    return target._op if type(target) is OpOverload else target


def sdpa_priority() -> list[int]:
    """Return all values of `SDPBackend`, in the order in which torch's attention tries them."""
    return torch._C._get_sdp_priority_order()


def settle_sdpa_priority() -> list[int]:
    """Make torch choose the order for the current GPU now, and return it.

    It would do so in its first attention call, and overwrite an order that the user has set. This keeps that.
    """
    backend = nn.attention.SDPBackend
    initial = [backend.FLASH_ATTENTION, backend.EFFICIENT_ATTENTION, backend.MATH, backend.CUDNN_ATTENTION]
    before = sdpa_priority()
    with real_tensors(), any_sdpa_backend():
        probe = torch.empty(1, 1, 8, 8, device="cuda")
        torch._fused_sdp_choice(probe, probe, probe)
    settled = sdpa_priority()
    if before[:4] != [each.value for each in initial]:
        torch._C._set_sdp_priority_order(before)
    return settled


@contextlib.contextmanager
def any_sdpa_backend() -> Iterator[None]:
    """Enable all backends, so that `can_use_flash_attention` and the like say what a kernel can run."""
    C = torch._C
    switches = (
        (C._get_cudnn_sdp_enabled, C._set_sdp_use_cudnn),
        (C._get_flash_sdp_enabled, C._set_sdp_use_flash),
        (C._get_mem_efficient_sdp_enabled, C._set_sdp_use_mem_efficient),
        (C._get_math_sdp_enabled, C._set_sdp_use_math),
        (C._get_cudnn_enabled, C._set_cudnn_enabled),
        (
            lambda: not C._get_deterministic_algorithms() or C._get_deterministic_algorithms_warn_only(),
            lambda lenient: C._set_deterministic_algorithms(True, warn_only=lenient),
        ),
    )
    switched_off = [switch for is_on, switch in switches if not is_on()]
    for switch in switched_off:
        switch(True)
    try:
        yield
    finally:
        for switch in switched_off:
            switch(False)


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


def profiling() -> bool:
    return torch._C._autograd._profiler_enabled()


# A DTensor's own shard, in a hundredth of the time that `to_local` takes.
local_shard: Callable[[Any], torch.Tensor] = operator.attrgetter("_local_tensor")


def empty_wrapper(kind: type[torch.Tensor], like: torch.Tensor) -> torch.Tensor:
    """A tensor of a class with a `__torch_dispatch__`, with the shape and type of `like` and no memory."""
    return torch.Tensor._make_wrapper_subclass(kind, like.shape, dtype=like.dtype, device=like.device)


def dtensor_spec(
    mesh: Any, placements: Any, shape: torch.Size, stride: tuple[int, ...], dtype: torch.dtype
) -> Any:
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    return DTensorSpec(mesh, placements, tensor_meta=TensorMeta(shape, stride, dtype))


def dtensor_of(kind: Any, shard: torch.Tensor, spec: Any) -> Any:
    """A DTensor of the class `kind`, made much faster than by `from_local`."""
    # `__init__` does nothing, slowly.
    return kind.__new__(kind, shard, spec, requires_grad=False)


def dtensor_become(dtensor: Any, other: Any) -> None:
    """Give a DTensor the shape, shard, class and attributes of another."""
    torch._C.TensorBase.data.__set__(dtensor, other)  # type: ignore[attr-defined]
    dtensor.__class__, dtensor._spec = type(other), other._spec
    if not isinstance(type(other)._local_tensor, property):
        dtensor._local_tensor = other._local_tensor
    vars(dtensor).update(vars(other))


def compute_local_shard(kind: Any, compute: Callable[[Any], torch.Tensor]) -> None:
    """Have a subclass of DTensor compute its local tensor for whoever reads it."""
    kind._local_tensor = property(compute, lambda dtensor, shard: None)


def adopt_dtensor_subclass(kind: Any) -> None:
    """Have torch call a class's `__torch_dispatch__`, and choose `foreach` for it as for its own types."""
    from torch.optim.optimizer import _foreach_supported_types as for_optimizers
    from torch.utils._foreach_utils import _foreach_supported_types as for_clipping

    for_optimizers.append(kind)
    for_clipping.append(kind)
    if torch.__version__ < "2.13":  # which takes any subclass for a plain DTensor, unless the op has a rule
        for name in torch._C._dispatch_get_all_op_names():
            rules = torch._library.simple_registry.singleton.find(name).torch_dispatch_rules
            rules.register(kind, kind.__torch_dispatch__.__func__)


def enclosing_torch_save() -> FrameType | None:
    """Return the frame of the `torch.save` that is further up this thread's stack, if there is one."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((frame for frame in frames if frame.f_code is torch.save.__code__), None)


def process_groups() -> list[Any]:
    """Return the process groups that this rank belongs to."""
    return list(torch.distributed.distributed_c10d._world.pg_map)


def collectives_begun(group: Any) -> int:
    """How many operations this rank has started on a process group. Not every backend counts them."""
    count = 0
    for device in group._device_types:
        with contextlib.suppress(RuntimeError):
            count += group._get_backend(device)._get_sequence_number_for_group()
    return count


def without_torch_function() -> Any:
    """A context in which tensor subclasses' `__torch_function__` is not called."""
    return torch._C.DisableTorchFunctionSubclass()


def share_members(wrapper: nn.Module, module: nn.Module) -> None:
    """Give `wrapper` the very parameters, buffers and children of `module`, under the same names."""
    for members in ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules"):
        vars(wrapper)[members] = vars(module)[members]


foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm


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


def function_of_context(context: Any) -> Any:
    """The `autograd.Function` that a `ctx` belongs to."""
    return context._forward_cls


def indexing_under_vmap() -> Any:
    """A context in which `tensor[index]` does not read the value of an index that `vmap` has made 0-d."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

    return TransformGetItemToIndex()


def inductor_fake_mode(environment: ShapeEnvironment | None = None) -> FakeTensorMode:
    """Inductor's disk cache works only under a mode with a shape environment."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return FakeTensorMode(shape_env=environment.torch if environment else ShapeEnv(), static_shapes=True)


def inductor_compile(
    function: Callable[..., list[torch.Tensor]], fakes: list[torch.Tensor], mode: FakeTensorMode
) -> tuple[Callable[[list[torch.Tensor]], list[torch.Tensor]], list[torch.Tensor]]:
    """`function` compiled, and its fake results, whose strides the real ones will have.

    The compiled function takes its inputs as one list, and empties it. This enters Inductor below
    AOTAutograd, whose wrappers cost time at every call and keep the inputs alive until it ends.
    """
    # Importing Inductor takes seconds, which the eager backend should not pay.
    from torch._dispatch.python import enable_python_dispatcher
    from torch._guards import TracingContext, tracing
    from torch._inductor import config
    from torch._inductor.compile_fx import compile_fx_inner
    from torch._inductor.decomposition import select_decomp_table
    from torch._inductor.virtualized import V
    from torch.fx.experimental.proxy_tensor import make_fx

    aten = torch.ops.aten
    with torch.no_grad(), torch._C._DisableAutocast(), tracing(TracingContext(mode)), V.set_fake_mode(mode):
        with mode, enable_python_dispatcher():
            # In two steps, because decompositions would be traced below functionalization.
            functional = make_fx(torch.func.functionalize(function))(*fakes)
            # A decomposition may give other strides than its op, on which a view is no longer possible.
            for node in functional.graph.nodes:
                if node.target in (aten.view.default, aten._unsafe_view.default):
                    node.target = aten.reshape.default
            functional.recompile()
            module = make_fx(functional, decomposition_table=select_decomp_table())(*fakes)
        module.graph.eliminate_dead_code()
        output = module.graph.output_node()
        results = [node.meta["val"] for node in output.args[0]]  # type: ignore[union-attr]
        output.meta["user_visible_output_idxs"] = list(range(len(results)))
        output.meta["original_output_strides"] = [result.stride() for result in results]
        module.recompile()
        # Otherwise each rank times its reduction kernels, and may choose one that rounds differently.
        with mode, config.patch(deterministic=True):
            compiled: Any = compile_fx_inner(module, fakes, is_inference=True)
    return compiled.current_callable, results


# torch 2.16 has a new NCCL backend. It connects when a group is made, on a GPU that it guesses from the rank,
# and launches each tensor of a coalesced collective separately.
NEW_NCCL_BACKEND = torch.__version__ >= "2.16.0.dev0"


def lazy_nccl_options() -> Any:
    """The `pg_options` with which NCCL connects only at a group's first operation."""
    if not NEW_NCCL_BACKEND:
        return None
    options: Any = torch.distributed.ProcessGroupNCCL.Options()
    options.lazy_init = True
    return options


def set_nccl_device(group: Any, device: torch.device) -> None:
    """Choose the GPU of a lazy NCCL group, unless it has connected. The old backend takes the tensor's."""
    if NEW_NCCL_BACKEND and not (backend := group._get_backend(device))._get_sequence_number_for_group():
        backend.bound_device_id = device


def nccl_has_failed(group: Any) -> bool:
    """Whether an NCCL group has timed out, lost a peer or been aborted."""
    return bool(group._get_backend(torch.device("cuda")).get_error().name != "SUCCESS")


class _FirstToEnd(NamedTuple):
    shutdown: Callable[[], None]
    abort: Callable[[], None]


def before_groups_end(callback: Callable[[], None]) -> None:
    """Have the next `destroy_process_group()` call `callback` first. It ends groups by name, last first."""
    names: Any = torch.distributed.distributed_c10d._world.pg_names
    names[_FirstToEnd(callback, callback)] = "~"


def has_views(tensor: torch.Tensor) -> bool:
    """Whether another tensor shares this one's memory."""
    # The storage object that is asked holds one reference itself.
    return int(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)) > 2


def checkpoint_place_type() -> Any:
    """What torch's own reader wants for the file, offset and length of a value in a checkpoint."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo


def set_arguments(node: torch.fx.Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Like assigning both, without filing the node anew in its graph's index."""
    node._update_args_kwargs(args, kwargs)


def group_members(group: Any) -> tuple[tuple[int, ...], int]:
    """The ranks of a process group as a c10d op gets it, and this process's index among them."""
    dist = torch.distributed
    if isinstance(group, str):
        group = dist.distributed_c10d._resolve_process_group(group)  # type: ignore[arg-type, attr-defined]
    elif isinstance(group, torch.ScriptObject):
        group = dist.ProcessGroup.unbox(group)
    return tuple(dist.get_process_group_ranks(group)), group.rank()


def reduce_op_name(op: Any) -> str:
    """Like "sum", for a reduction as a c10d op gets it."""
    return op if isinstance(op, str) else torch.distributed.ReduceOp.RedOpType(op.op()).name.lower()


def finished_work() -> Any:
    """What a c10d op returns for the caller to wait on."""
    return torch._C._distributed_c10d.FakeWork().boxed()


plain_batch_norm: Callable[[Any, torch.Tensor], torch.Tensor] = nn.modules.batchnorm._BatchNorm.forward


def fate_of_gradient(accumulator: Any) -> Literal["accumulated", "returned", "dropped"]:
    """What the running backward does with the gradient of a leaf, given the leaf's autograd node."""
    try:
        return "accumulated" if torch._C._will_engine_execute_node(accumulator) else "dropped"
    except RuntimeError:  # how torch says that `autograd.grad` asks for this leaf
        return "returned"
