"""Keeps ranks in step when some run out of batches before the others."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch

from shardfx.runtime.cluster.world import World
from shardfx.runtime.transport.base import broadcast

Batch = TypeVar("Batch")
# Returns the batch dim of a batch's tensors by their ids: None if one has none, and by default 0.
BatchDims = Callable[[Any], Mapping[int, int | None]]


def join(world: World, batches: Iterable[Batch], batch_dims: BatchDims) -> Iterator[Batch]:
    """Yield this rank's batches, and then empty ones for as long as any rank has more.

    An empty batch is a copy of a busy rank's with no rows, so that its other sizes are those of that step.
    """
    iterator: Iterator[Batch] | None = None
    while True:
        with world.consistency_check("join") as check:
            iterator = iter(batches) if iterator is None else iterator
            own = [batch] if (batch := next(iterator, _END)) is not _END else []
            check.payload = bool(own)
        if check.unanimous and not own:
            return
        if not check.unanimous:
            empty = _share_empty(world, check.payloads.index(True), own, batch_dims)
            own = own or [pickle.loads(empty)]
        yield own.pop()


_END: Any = object()


def _share_empty(world: World, donor: int, own: list[Batch], batch_dims: BatchDims) -> bytearray:
    with world.consistency_check("join") as check:
        text = bytearray(_Emptier(batch_dims(own[0])).dumps(own[0]) if world.rank == donor else b"")
        check.payload = len(text)
    text = text or bytearray(check.payloads[donor])
    with world.abort_on_error("join"):
        group = world.everyone(on_host=True)
        broadcast(group, "sharing an empty batch", torch.frombuffer(text, dtype=torch.uint8), donor)
    return text


class _Emptier(pickle.Pickler):
    """Pickles a batch of any class with the rows of its tensors left out."""

    def __init__(self, dims: Mapping[int, int | None]) -> None:
        self._file = io.BytesIO()
        self._dims = dims
        super().__init__(self._file)

    def dumps(self, batch: object) -> bytes:
        self.dump(batch)
        return self._file.getvalue()

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        dim = self._dims.get(id(value), 0) if value.dim() else None
        kept = value if dim is None else value.narrow(dim, 0, 0)
        return _tensor, (kept.tolist(), tuple(kept.shape), kept.dtype, kept.device.type)


def _tensor(values: Any, shape: tuple[int, ...], dtype: torch.dtype, device_type: str) -> torch.Tensor:
    return torch.tensor(values, dtype=dtype, device=device_type).view(shape)
