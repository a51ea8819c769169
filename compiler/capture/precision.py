"""What the `precision` statement does to a call, in a trace or in eager PyTorch."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from shardfx.compiler.ir.dtypes import DTYPES
from shardfx.compiler.ir.operands import map_tensors
from shardfx.compiler.ir.tensor_classes import is_packed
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
        if spec.precision and spec.precision.compute:
            dtype = None if spec.precision.compute == "fp32" else DTYPES[spec.precision.compute]
            stack.enter_context(torch.autocast(device.type, dtype, enabled=dtype is not None))
        if spec.precision and spec.precision.params:
            stack.enter_context(_WidenedNorms())
        yield


def parameter_dtype(spec: Spec, parameter: Tensor) -> torch.dtype:
    """The dtype in which the model sees a parameter."""
    name = spec.precision and spec.precision.params
    return (
        DTYPES[name]
        if name and parameter.is_floating_point() and not is_packed(parameter)
        else parameter.dtype
    )


class _WidenedNorms(TorchFunctionMode):
    """Widens a norm's weights, as its kernel refuses any that are narrower than its input or statistics."""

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

    Autograd cannot run on fake CUDA tensors without a GPU, so a plan for one traces on fake CPU tensors.
    """
    x, name = args[0] if args else None, function.__name__.strip("_")
    narrow = (torch.bfloat16, torch.float16)
    if not (isinstance(x, Tensor) and x.dtype in narrow and x.is_cpu and torch.is_autocast_enabled("cpu")):
        return function(*args, **kwargs)
    if name in _WIDENED:
        args, kwargs = map_tensors(
            (args, kwargs), lambda tensor: tensor.float() if tensor.is_floating_point() else tensor
        )
    elif name in _ACCUMULATED and not any(isinstance(arg, torch.dtype) for arg in (*args, *kwargs.values())):
        kwargs["dtype"] = torch.float32
    elif name == "cross_entropy" and not (args[1].is_floating_point() or kwargs["label_smoothing"]):
        del kwargs["label_smoothing"]
        return functional.nll_loss(x.log_softmax(min(1, x.dim() - 1)), *args[1:], **kwargs)
    return function(*args, **kwargs)
