"""Keeps ranks in step when some run out of batches before the others."""

from __future__ import annotations

import io
import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch

from shardfx.runtime.cluster.world import World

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
            taken = list(itertools.islice(iterator, 1))  # empty once this rank has run out
            check.payload = bool(taken)
        if check.unanimous and not taken:
            return
        if not check.unanimous:
            empty = _share_empty(world, check.payloads.index(True), taken, batch_dims)
            taken = taken or [pickle.loads(empty)]
        yield taken.pop()


def _share_empty(world: World, donor: int, taken: list[Batch], batch_dims: BatchDims) -> bytearray:
    with world.consistency_check("join") as check:
        pickled = _Emptier(batch_dims(taken[0])).dumps(taken[0]) if world.rank == donor else b""
        check.payload = len(pickled)
    return world.broadcast_bytes("sharing an empty batch", pickled, check.payloads[donor], donor)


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
