"""Look at a trainer's batches without changing what it trains on."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch.utils.data import IterableDataset

from shardfx.compiler.ir.operands import map_tensors
from shardfx.compiler.pytrees import flatten
from shardfx.compiler.torch_private import version

Batch = TypeVar("Batch")


def peek(first_batch: Callable[[], Batch], datasets: list[Any]) -> Batch:
    """Return `first_batch()`. Streams among `datasets` that cannot rewind will yield its items again."""
    streams = [dataset for dataset in datasets if isinstance(dataset, IterableDataset)]
    if not streams:
        return first_batch()
    with contextlib.ExitStack() as stack:
        taken = [stack.enter_context(_recorded(stream)) for stream in streams]
        batch, again = first_batch(), first_batch()
    if not _are_equal(batch, again):
        for stream, (items, iterators) in zip(streams, taken, strict=True):
            _put_back(stream, items, iterators)
    return batch


def _with_iter(stream: Any, method: Callable[[Any], Iterator[Any]]) -> None:
    """Change one object's `__iter__`, which Python looks up on its class. Loaders hold that very object."""
    stream.__class__ = type(type(stream).__name__, (type(stream),), {"__iter__": method})


@contextlib.contextmanager
def _recorded(stream: Any) -> Iterator[tuple[list[Any], list[Any]]]:
    original, items, iterators = type(stream), [], []

    def record(self: Any) -> Iterator[Any]:
        # Kept, because a generator that is dropped closes the stream that it yields from.
        iterators.append(iterator := original.__iter__(self))
        for item in iterator:
            items.append(item)
            yield item

    _with_iter(stream, record)
    try:
        yield items, iterators
    finally:
        stream.__class__ = original


def _put_back(stream: Any, items: list[Any], iterators: list[Any]) -> None:
    original = type(stream)

    def replay(self: Any) -> Iterator[Any]:
        self.__class__, self._shardfx_open_iterators = original, iterators
        return itertools.chain(items, original.__iter__(self))

    if items:  # worker processes read copies of the stream
        _with_iter(stream, replay)


def _leaves(batch: Any, kind: Any) -> dict[str, Any]:
    flatten(batch, "batch", leaves := dict[str, object]())
    return {name: leaf for name, leaf in leaves.items() if isinstance(leaf, kind)}


def _tensors(batch: Any) -> dict[str, torch.Tensor]:
    return _leaves(batch, torch.Tensor)


def _are_equal(one: Any, other: Any) -> bool:
    if _leaves(one, str | bytes | int | float) != _leaves(other, str | bytes | int | float):
        return False
    ours, theirs = _tensors(one), _tensors(other)
    return ours.keys() == theirs.keys() and all(map(torch.equal, ours.values(), theirs.values()))


class HostCopies:
    """Remembers the masks and positions of the batch that a trainer has just moved to the GPU.

    Attention chooses its kernel from their values, which it can read without waiting only on the host.
    """

    def __init__(self) -> None:
        self._originals: dict[int, tuple[torch.Tensor, int, torch.Tensor]] = {}

    def remember(self, before: Any, moved: Any) -> None:
        on_host = {
            name: tensor
            for name, tensor in _tensors(before).items()
            if tensor.is_cpu and not tensor.is_floating_point()
        }
        pairs = [
            (tensor, on_host[name])
            for name, tensor in _tensors(moved).items()
            if name in on_host and not tensor.is_cpu
        ]
        if pairs:
            self._originals = {id(tensor): (tensor, version(tensor), original) for tensor, original in pairs}

    def substitute(self, arguments: Any) -> Any:
        """Return `arguments` with the host's tensor in place of each moved one that is unchanged."""

        def original(tensor: torch.Tensor) -> torch.Tensor:
            _, moved_version, on_host = self._originals.get(id(tensor), (None, None, tensor))
            return on_host if moved_version == version(tensor) else tensor

        return map_tensors(arguments, original) if self._originals else arguments
