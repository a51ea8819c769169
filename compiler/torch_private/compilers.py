"""Dynamo, to find and bypass `torch.compile`, and Inductor, to compile kernels."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from shardfx.compiler.torch_private.fakes import FakeTensorMode, ShapeEnvironment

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


def inductor_fake_mode(environment: ShapeEnvironment | None = None) -> FakeTensorMode:
    """Return a fake mode with a shape environment, without which Inductor's disk cache does not work."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return FakeTensorMode(shape_env=environment.torch if environment else ShapeEnv(), static_shapes=True)


def inductor_compile(
    function: Callable[..., list[torch.Tensor]], fakes: list[torch.Tensor], mode: FakeTensorMode
) -> tuple[Callable[[list[torch.Tensor]], list[torch.Tensor]], list[torch.Tensor]]:
    """Return `function` compiled, and its fake results, whose strides the real ones will have.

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
