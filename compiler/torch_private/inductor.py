"""Inductor, to compile kernels. It is imported only when used, because that takes seconds."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from shardfx.compiler.torch_private.fakes import FakeTensorMode, ShapeEnvironment

_Function = Callable[..., list[Tensor]]


def inductor_fake_mode(environment: ShapeEnvironment | None = None) -> FakeTensorMode:
    """Return a fake mode with a shape environment, without which Inductor's disk cache does not work."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return FakeTensorMode(shape_env=environment.torch if environment else ShapeEnv(), static_shapes=True)


class _Kernel(functools.partial[list[Tensor]]):
    """A compiled function that is pickled as its key in Inductor's disk cache."""

    key: str | None = None

    @staticmethod
    def of(compiled: Any, key: str | None) -> _Kernel:
        kernel = _Kernel(compiled.current_callable)
        kernel.key = key
        return kernel

    def __reduce__(self) -> Any:
        if self.key is None:
            raise TypeError("Inductor has not cached this kernel")
        return _load_kernel, (self.key,)


def _load_kernel(key: str) -> _Kernel:
    from torch._inductor.codecache import FxGraphCache
    from torch._inductor.output_code import CompiledFxGraphConstants

    constants = CompiledFxGraphConstants()
    with _settings(inductor_fake_mode()):
        compiled: Any = FxGraphCache.load_with_key(key, [], [], True, None, False, constants)[0]
        if compiled is None:
            raise LookupError(f"Inductor's cache no longer has the kernel {key}")
        compiled.post_compile([], constants, compiled.fx_kwargs)
    return _Kernel.of(compiled, key)


@contextlib.contextmanager
def _settings(mode: FakeTensorMode) -> Iterator[None]:
    from torch._guards import TracingContext, tracing
    from torch._inductor import config
    from torch._inductor.virtualized import V

    with (
        torch.no_grad(),
        torch._C._DisableAutocast(),
        tracing(TracingContext(mode)),
        V.set_fake_mode(mode),
        # Otherwise each rank times its reduction kernels, and may choose one that rounds differently.
        config.patch(deterministic=True),
    ):
        yield


def inductor_compile(
    function: _Function, fakes: list[Tensor], mode: FakeTensorMode
) -> tuple[_Function, list[Tensor]]:
    """Return `function` compiled, and its fake results, whose strides the real ones will have.

    The compiled function takes its inputs as one list, and empties it. This enters Inductor below
    AOTAutograd, whose wrappers cost time at every call and keep the inputs alive until it ends.
    """
    from torch._inductor.compile_fx import compile_fx_inner

    with _settings(mode):
        module, results = _decomposed(function, fakes, mode)
        with mode:
            compiled = compile_fx_inner(module, fakes, is_inference=True)
    return _Kernel.of(compiled, getattr(compiled, "_fx_graph_cache_key", None)), results


def _decomposed(
    function: _Function, fakes: list[Tensor], mode: FakeTensorMode
) -> tuple[fx.GraphModule, list[Tensor]]:
    """Return the graph that Inductor takes for `function`, and its fake results."""
    from torch._dispatch.python import enable_python_dispatcher
    from torch._inductor.decomposition import select_decomp_table
    from torch.fx.experimental.proxy_tensor import make_fx

    aten = torch.ops.aten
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
    return module, results


def inductor_cache_file(digest: str, device: torch.device) -> Path | None:
    """Return a place in Inductor's cache folder for what `digest` describes, or None if the cache is off.

    The name also depends on all that Inductor hashes beside a graph: settings, hardware and torch's source.
    """
    from torch._inductor import config
    from torch._inductor.codecache import FxGraphCache
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    if config.force_disable_caches or not config.fx_graph_cache:
        return None
    mode = inductor_fake_mode()
    with mode:
        on_device = torch.empty(1, device=device)
    graph = fx.Graph()
    graph.output(())
    extras: Any = {"digest": digest, "cpu": torch.backends.cpu.get_cpu_capability()}
    with _settings(mode):
        key, _ = FxGraphCache.prepare_key(fx.GraphModule({}, graph), [on_device], extras, (), False)
    return key and Path(cache_dir(), "shardfx", key[0])
