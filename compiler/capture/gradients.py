"""The `.grad` of a trace's fake tensors: what backward adds to it, and what the user's code reads there."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from shardfx.compiler.errors import CompileError
from shardfx.compiler.ir.graph import Port
from shardfx.compiler.torch_private import gradient_accumulator, real_tensors

_GRAD: Any = Tensor.grad
_WRITE = "this sets the .grad of {name}, which the step adds to only afterwards. Do that between steps."


class Gradients:
    """Collects what `backward` adds to each `.grad`, since reentrant checkpoints refuse `autograd.grad`."""

    def __init__(self, leaves: Mapping[Port, Tensor], originals: Mapping[Port, Tensor]) -> None:
        """`leaves` has each fake tensor under the port of its gradient, and `originals` has the real ones."""
        self._leaves, self._originals = leaves, originals
        self._ports = {id(fake): port for port, fake in leaves.items() if port.kind == "grad"}
        self._sums: dict[Port, Tensor] = {}
        self._accumulators: dict[Port, Any] = {}  # kept because autograd holds these nodes weakly
        self.read: dict[str, None] = {}
        self.replacements: dict[Any, Callable[..., Any]] = {
            _GRAD.__get__: self._get,
            _GRAD.__set__: self._set,
        }

    def watch(self) -> None:
        """Collect gradients for the leaves that require one now. Call again if the loss unfreezes more."""
        for port, fake in self._leaves.items():
            if fake.requires_grad and port not in self._accumulators:
                self._accumulators[port] = gradient_accumulator(fake)
                self._accumulators[port].register_prehook(functools.partial(self._take, port))

    def _take(self, port: Port, arrived: tuple[Tensor | None]) -> tuple[None]:
        if (grad := arrived[0]) is not None and self._leaves[port].requires_grad:
            self._sums[port] = self._sums[port] + grad if port in self._sums else grad
        return (None,)

    def collected(self) -> dict[Port, Tensor]:
        return {port: self._sums[port] for port in self._leaves if port in self._sums}

    def _get(self, tensor: Tensor) -> Tensor | None:
        """Read `.grad`. What earlier steps left there becomes a constant of the graph."""
        if (port := self._ports.get(id(tensor))) is None:
            grad: Tensor | None = tensor.grad
            return grad
        self.read[port.name] = None
        with real_tensors():
            before = self._originals[Port("param", port.name)].grad
        if before is None or port not in self._sums:
            return self._sums.get(port, before)
        return before + self._sums[port]

    def _set(self, tensor: Tensor, value: Tensor | None) -> None:
        if (port := self._ports.get(id(tensor))) is None:
            tensor.grad = value
        elif value is not None or self._get(tensor) is not None:
            raise CompileError(_WRITE.format(name=port.name))
