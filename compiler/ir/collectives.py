"""Communication as data: what a collective is for, and exactly what one rank sends and receives in it."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any, Literal

import torch

from shardfx.compiler.ir.effects import declare
from shardfx.compiler.ir.layout import Reduction, Shape
from shardfx.compiler.ir.mesh import Axes
from shardfx.compiler.torch_private import NEW_NCCL_BACKEND

Kind = Literal[
    "all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send", "recv", "upload", "download"
]
# Copies from the host's memory to the device, and back. They have no axes, and a group of one rank.
COPIES = ("upload", "download")
Role = Literal["weight", "gradient", "activation"]
Runs = tuple[tuple[int, int], ...]

# Where ranks exchange messages in pairs: below this size, a copy costs less than a message of its own.
PACK_BELOW_BYTES = 256 * 1024
# On NCCL each tensor pays a hop's latency for every rank. Below this size a rank, a copy costs less.
# Where each tensor would also be a launch of its own, all share one buffer, as they do in FSDP2.
FLATTEN_BELOW_BYTES = math.inf if NEW_NCCL_BACKEND else 4 * 1024 * 1024


@declare("communicates")
def start(*tensors: torch.Tensor) -> Any:
    """In a graph: begin communicating, and give a handle. The tensors must stay unchanged until `wait`."""
    raise AssertionError("an executor supplies this")


@declare("communicates")
def wait(handle: Any) -> list[torch.Tensor]:
    """In a graph: finish a `start`, and give one contiguous tensor for each spec (none for a send)."""
    raise AssertionError("an executor supplies this")


COMMUNICATION = (start, wait)


@dataclass(frozen=True)
class Collective:
    """A communication as all ranks of a stage see it."""

    kind: Kind
    axes: Axes  # in the mesh's order
    reduction: Reduction = "sum"
    # "weight" moves parameter values and "gradient" their gradients. These are the ones that buckets merge.
    role: Role = "activation"
    params: tuple[str, ...] = ()
    # For a send or a recv: the other end's coordinate on the axis. Both ends of a pair of ranks
    # start their transfers in one direction in the same order.
    peer: int | None = None
    transfer: int | None = None  # and the number that both ends know it by
    ragged: bool = False  # its rows are counted at run time: see `ragged.py`
    # For an all-to-all that is a step of a ring: each member sends all it has to the one this far after it.
    shift: int = 0
    divisor: int = 1  # of a sum's result: gradients are averaged over data shards in the per-rank view
    unreduced: Axes = ()  # the axes over which a reduction's result is still a partial sum


@dataclass(frozen=True)
class SplitSizes:
    """A tensor cut into one piece for each rank of a group.

    With the tensor viewed as `view`, (outer, middle, inner), the piece of member `i` is made of the
    (start, stop) runs `runs[i]` of the middle dim. Only an all-to-all has more than one run a piece.
    """

    view: tuple[int, int, int]
    runs: tuple[Runs, ...]

    def numel(self, member: int) -> int:
        outer, _, inner = self.view
        return outer * inner * sum(stop - start for start, stop in self.runs[member])

    @functools.cached_property
    def shard_size(self) -> int:
        """The most indices of the middle dim that a member has."""
        return max(sum(stop - start for start, stop in runs) for runs in self.runs)

    @property
    def width(self) -> int:
        """The elements of the largest piece."""
        return self.view[0] * self.shard_size * self.view[2]

    @functools.cached_property
    def chunked(self) -> bool:
        """Whether the middle dim is cut as by `torch.chunk`."""
        starts = range(0, self.view[1], self.shard_size or 1)
        chunks = [[(start, min(start + self.shard_size, self.view[1]))] for start in starts]
        filled = [[run for run in runs if run[0] < run[1]] for runs in self.runs]
        return filled == chunks + [[]] * (len(filled) - len(chunks))

    @property
    def in_order(self) -> bool:
        """Whether the tensor's memory is its pieces, one after another."""
        filled = [run for runs in self.runs for run in runs if run[0] < run[1]]
        starts, stops = [start for start, _ in filled], [stop for _, stop in filled]
        return self.view[0] == 1 and [*starts, self.view[1]] == [0, *stops]


@dataclass(frozen=True)
class TensorSpec:
    """One tensor's part in an exchange. The operand may have any strides, and may be empty.

    | kind           | member `i` is sent     | the result is                                          |
    |----------------|------------------------|--------------------------------------------------------|
    | all_reduce     | the operand            | the reduction of what arrives                          |
    | all_gather     | the operand            | what member `i` sent, in piece `i` of `receive`        |
    | reduce_scatter | piece `i` of `send`    | the reduction of what arrives                          |
    | all_to_all     | piece `i` of `send`    | what member `i` sent, in piece `i` of `receive`        |

    Elements are sent in row-major order.
    """

    shape: Shape  # of the result; for a send, of the operand
    dtype: torch.dtype
    send: SplitSizes | None = None
    receive: SplitSizes | None = None
    donated: bool = False  # nothing else reads the operand's memory, so the runtime may overwrite it

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Exchange:
    """A communication as one rank does it. A recv has no operands; the others have one per spec.

    A copy gives one result for each operand, and has one spec for all operands that share memory.
    """

    collective: Collective
    rank: int
    group: tuple[int, ...]  # ascending, with `rank` among them; two ranks for a send or a recv
    tensor_specs: tuple[TensorSpec, ...]  # of one dtype, except in a gather, a send or a recv
    cause: str  # the module, op and source line

    @functools.cached_property
    def member(self) -> int:
        return self.group.index(self.rank)

    @property
    def is_copy(self) -> bool:
        return self.collective.kind in COPIES

    @property
    def copied_bytes(self) -> int:
        """What crosses the link between the host and the device."""
        return sum(tensor_spec.nbytes for tensor_spec in self.tensor_specs) if self.is_copy else 0

    @property
    def can_swap(self) -> bool:
        """Whether two ranks may swap their terms. That has half a ring's latency, but is not in place."""
        return len(self.group) == 2 and self.collective.role != "gradient"

    def concatenated(self) -> set[int]:
        """Return the indices of the small results that a gather on Gloo makes only in `wait`, by `cat`."""
        by_dtype: dict[torch.dtype, list[int]] = {}
        gathered = self.tensor_specs if self.collective.kind == "all_gather" else ()
        for index, tensor_spec in enumerate(gathered):
            cut, dtype = tensor_spec.receive, tensor_spec.dtype
            is_small = cut and cut.in_order and cut.width * dtype.itemsize < PACK_BELOW_BYTES
            if cut and is_small and all(map(cut.numel, range(len(self.group)))):
                by_dtype.setdefault(dtype, []).append(index)
        return {index for indices in by_dtype.values() if len(indices) > 1 for index in indices}

    def flattened(self) -> list[int]:
        """The tensors that share a flat buffer on NCCL, in a gather or a reduction."""
        small = []
        for index, tensor_spec in enumerate(self.tensor_specs):
            cut = tensor_spec.send or tensor_spec.receive
            piece_bytes = (
                cut.width * tensor_spec.dtype.itemsize if cut else tensor_spec.nbytes / len(self.group)
            )
            if 0 < piece_bytes < FLATTEN_BELOW_BYTES:
                small.append(index)
        return small if len(small) > 1 else []

    @functools.cached_property
    def sent_bytes(self) -> int:
        """What this rank sends under a ring algorithm."""
        return sum(self._sent_bytes(tensor_spec) for tensor_spec in self.tensor_specs)

    def _sent_bytes(self, tensor_spec: TensorSpec) -> int:
        count, kind = len(self.group), self.collective.kind
        if tensor_spec.send is not None:  # every piece but its own
            return (
                math.prod(tensor_spec.send.view) - tensor_spec.send.numel(self.member)
            ) * tensor_spec.dtype.itemsize
        if tensor_spec.receive is not None:  # every piece but that of the next rank in the ring
            return (
                tensor_spec.nbytes
                - tensor_spec.receive.numel((self.member + 1) % count) * tensor_spec.dtype.itemsize
            )
        if kind == "all_reduce":
            return 2 * (count - 1) * tensor_spec.nbytes // count
        return tensor_spec.nbytes if kind == "send" else 0
