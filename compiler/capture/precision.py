"""What the `precision` statement does to a call, in a trace or in eager PyTorch."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from shardfx.compiler.ir.dtypes import DTYPES
from shardfx.compiler.ir.graph import Port, call, info, outputs, placeholders, tensor_type, update
from shardfx.compiler.ir.operands import map_tensors
from shardfx.compiler.ir.queries import parameter_behind
from shardfx.compiler.spec import Spec

# CUDA's autocast runs these in float32: the first on widened operands, the second with a `dtype` argument.
_WIDENED = frozenset(
    {"exp", "expm1", "log", "log10", "log1p", "log2", "logsumexp", "pow", "reciprocal", "rsqrt", "square"}
    | {"acos", "asin", "cosh", "sinh", "tan", "erfinv", "softplus"}
    | {"cosine_similarity", "group_norm", "layer_norm", "norm", "normalize"}
)
_ACCUMULATED = frozenset({"cumprod", "cumsum", "log_softmax", "prod", "softmax", "sum"})
AUTOCAST_DIFFERS = _WIDENED | _ACCUMULATED | {"cross_entropy", "__pow__"}
_NORMS = (functional.batch_norm, functional.group_norm, functional.instance_norm, functional.layer_norm)


@contextlib.contextmanager
def precision(spec: Spec, device: torch.device) -> Iterator[None]:
    """The autocast that the spec asks for."""
    with contextlib.ExitStack() as stack:
        if spec.precision:
            dtype = None if spec.precision.compute == "fp32" else DTYPES[spec.precision.compute]
            stack.enter_context(torch.autocast(device.type, dtype, enabled=dtype is not None))
        if spec.precision and spec.precision.params:
            stack.enter_context(_WidenedNorms())
        yield


def parameter_dtype(spec: Spec, stored: torch.dtype) -> torch.dtype:
    """The dtype in which the model sees a parameter."""
    name = spec.precision and spec.precision.params
    return DTYPES[name] if name and stored.is_floating_point else stored


class _WidenedNorms(TorchFunctionMode):
    """A norm's kernel refuses weights that are narrower than its input or its running statistics."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func in _NORMS:
            dtypes = (x.dtype for x in (*args, *kwargs.values()) if isinstance(x, Tensor))
            widest = functools.reduce(torch.promote_types, dtypes)
            kwargs |= {
                name: kwargs[name].to(widest) for name in ("weight", "bias") if kwargs.get(name) is not None
            }
        return func(*args, **kwargs)


def as_cuda_autocasts(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` in the dtypes of CUDA's autocast, where those of the CPU's would differ.

    Autograd cannot run on stand-ins for CUDA tensors without a GPU, so a plan for one traces on the CPU's.
    """
    x, name = args[0] if args else None, function.__name__.strip("_")
    narrow = (torch.bfloat16, torch.float16)
    if not (isinstance(x, Tensor) and x.dtype in narrow and x.is_cpu and torch.is_autocast_enabled("cpu")):
        return function(*args, **kwargs)
    if name in _WIDENED:
        args, kwargs = map_tensors((args, kwargs), lambda it: it.float() if it.is_floating_point() else it)
    elif name in _ACCUMULATED and not any(isinstance(it, torch.dtype) for it in (*args, *kwargs.values())):
        kwargs["dtype"] = torch.float32
    elif name == "cross_entropy" and not (args[1].is_floating_point() or kwargs["label_smoothing"]):
        del kwargs["label_smoothing"]
        return functional.nll_loss(x.log_softmax(min(1, x.dim() - 1)), *args[1:], **kwargs)
    return function(*args, **kwargs)


def cast_parameters(graph: fx.Graph, ports: Sequence[Port], stored: Mapping[str, torch.dtype]) -> None:
    """Let a graph that was traced with cast parameters take the stored ones, and give gradients like them."""

    def cast(value: fx.Node, dtype: torch.dtype, near: fx.Node) -> fx.Node:
        facts = info(near).beside(replace(tensor_type(value), dtype=dtype))
        return call(graph, torch.ops.aten._to_copy.default, (value,), facts, {"dtype": dtype})

    results = outputs(graph)
    for at, (port, value) in enumerate(zip(ports, results, strict=True)):
        if port.kind == "grad" and tensor_type(value).dtype != stored[port.name]:
            with graph.inserting_after(value):
                results[at] = cast(value, stored[port.name], value)
    graph.output_node().args = (tuple(results),)
    for node in placeholders(graph):
        name, kind, users = parameter_behind(node), tensor_type(node), sorted(node.users)
        if name and kind.dtype != stored[name]:
            if users:
                with graph.inserting_before(users[0]):
                    seen = cast(node, kind.dtype, node if users[0].op == "output" else users[0])
                node.replace_all_uses_with(seen, lambda user: user is not seen)  # noqa: B023
            update(node, type=replace(kind, dtype=stored[name]))
