"""Stand-ins for the all-reduces of replicated gradients, in the backwards of a step that uses `no_sync`."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardfx.compiler.torch_private import foreach_add_
from shardfx.runtime.execute.channel import Channel

Pieces = Callable[[Sequence[Tensor]], Sequence[Tensor]]  # cuts a bucket into a tensor for each parameter


class AccumulatingReduction:
    """Adds a bucket of new gradients to the accumulated ones, and all-reduces the sum if `syncs`.

    `.grad` usually still lies in the bucket of the step's first backward. With `in_place` that is `bucket`,
    and the program computes on top of it, so a rank never holds its gradients twice.

    Args:
        earlier: The shards of those `.grad`s that have not been averaged, by parameter.
    """

    def __init__(
        self, channel: Channel, pieces: Pieces, earlier: Mapping[str, Tensor], syncs: bool, in_place: bool
    ) -> None:
        self._channel, self._pieces, self._earlier, self._syncs = channel, pieces, earlier, syncs
        self.activity, self.params = channel.activity, channel.exchange.collective.params
        self.bucket = self._find_bucket() if in_place else None
        self.totals = {} if self.bucket is None else earlier  # the `.grad`s whose values the results include

    def start(self, *operands: Tensor) -> Any:
        if self.bucket is not None:
            own = [self.bucket if operands[0].is_set_to(self.bucket) else self.bucket.add_(operands[0])]
        else:
            own = self._writable(operands)
            if self._syncs and self._earlier:
                pieces = dict(zip(self.params, self._pieces(own), strict=True))
                terms = [gradient.to(own[0].device) for gradient in self._earlier.values()]
                foreach_add_([pieces[name] for name in self._earlier], terms)
                for gradient in self._earlier.values():
                    gradient.zero_()
        return self._channel.start(*own) if self._syncs else own

    def wait(self, handle: Any) -> Sequence[Tensor]:
        results: Sequence[Tensor] = self._channel.wait(handle) if self._syncs else handle
        return results

    def _find_bucket(self) -> Tensor | None:
        """Return the tensor, of the type that is all-reduced, whose pieces are the `.grad`s."""
        (sent, *others), gradients = self._channel.exchange.tensor_specs, list(self._earlier.values())
        if others or len(gradients) != len(self.params):
            return None
        first = gradients[0]
        if (first.dtype, first.untyped_storage().nbytes()) != (sent.dtype, sent.nbytes):
            return None
        bucket = first.as_strided((math.prod(sent.shape),), (1,), 0).view(sent.shape)
        pairs = zip(self._pieces([bucket]), gradients, strict=True)
        return bucket if all(piece.is_set_to(gradient) for piece, gradient in pairs) else None

    def _writable(self, operands: Sequence[Tensor]) -> list[Tensor]:
        pairs = zip(operands, self._channel.exchange.tensor_specs, strict=True)
        return [
            operand
            if tensor_spec.donated and operand.is_contiguous()
            else operand.clone(memory_format=torch.contiguous_format)
            for operand, tensor_spec in pairs
        ]
