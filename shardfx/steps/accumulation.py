"""Stand-ins for the all-reduces of replicated gradients, in the backwards of a step that uses `no_sync`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardfx.compiler.torch_private import foreach_add_, storage_id
from shardfx.runtime.execute.channel import Channel

Pieces = Callable[[Sequence[Tensor]], Sequence[Tensor]]  # cuts a bucket into a tensor for each parameter


class AccumulatingReduction:
    """Adds a bucket of new gradients to the accumulated ones, and all-reduces the sum if `syncs`.

    `.grad` usually still lies in the bucket of the step's first backward. With `in_place` the new bucket is
    added to that one and freed, so a rank never holds its gradients twice.

    Args:
        earlier: Returns the shards of those `.grad`s that have not been averaged, by parameter.
    """

    def __init__(
        self,
        channel: Channel,
        pieces: Pieces,
        earlier: Callable[[], Mapping[str, Tensor]],
        syncs: bool,
        in_place: bool,
    ) -> None:
        self._channel, self._pieces, self._earlier = channel, pieces, earlier
        self._syncs, self._in_place, self.activity = syncs, in_place, channel.activity
        self.totals: Mapping[str, Tensor] = {}  # the `.grad`s whose values the results include

    def start(self, *operands: Tensor) -> Any:
        earlier, names = self._earlier(), self._channel.exchange.collective.params
        may_add = self._in_place and len(earlier) == len(names) and len(operands) == 1
        bucket = self._bucket_of(list(earlier.values()), operands[0]) if may_add else None
        if bucket is not None:
            own, self.totals = [bucket.add_(operands[0])], earlier
        else:
            own = self._writable(operands)
            if self._syncs and earlier:
                pieces = dict(zip(names, self._pieces(own), strict=True))
                terms = [gradient.to(own[0].device) for gradient in earlier.values()]
                foreach_add_([pieces[name] for name in earlier], terms)
                for gradient in earlier.values():
                    gradient.zero_()
        return self._channel.start(*own) if self._syncs else own

    def wait(self, handle: Any) -> Sequence[Tensor]:
        results: Sequence[Tensor] = self._channel.wait(handle) if self._syncs else handle
        return results

    def _bucket_of(self, gradients: Sequence[Tensor], like: Tensor) -> Tensor | None:
        """Return the bucket with the type of `like` whose pieces are `gradients`, if there is one."""
        first = gradients[0]
        if (first.dtype, first.device, first.untyped_storage().nbytes()) != (
            like.dtype,
            like.device,
            like.nbytes,
        ):
            return None
        bucket = first.as_strided((like.numel(),), (1,), 0).view(like.shape)
        pairs = zip(self._pieces([bucket]), gradients, strict=True)
        return bucket if all(_place(piece) == _place(gradient) for piece, gradient in pairs) else None

    def _writable(self, operands: Sequence[Tensor]) -> list[Tensor]:
        pairs = zip(operands, self._channel.exchange.tensor_specs, strict=True)
        return [
            operand
            if tensor_spec.donated and operand.is_contiguous()
            else operand.clone(memory_format=torch.contiguous_format)
            for operand, tensor_spec in pairs
        ]


def _place(tensor: Tensor) -> tuple[Any, ...]:
    return storage_id(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()
