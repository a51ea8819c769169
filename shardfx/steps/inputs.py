"""What a call's inputs mean across ranks: one batch that all pass, or each data shard's own samples."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch.distributed.tensor import DTensor

from shardfx.compiler.capture import Call
from shardfx.compiler.errors import RunError
from shardfx.compiler.ir.dtypes import dtype_text
from shardfx.compiler.spec import match_layouts
from shardfx.frontend import Compiler
from shardfx.passes.sharding.plan_batch import batch_dim
from shardfx.runtime.cluster.consistency import ConsistencyCheck, ExpectedValues, require_equal
from shardfx.runtime.cluster.world import World
from shardfx.shapes.guards import Dim, Lengths, lengths_of
from shardfx.shapes.padding import suggested_statements

# An empty batch is traced with this many samples, because most models cannot reshape an empty tensor.
_TRACED_SAMPLES = 2


class Padded(NamedTuple):
    """This rank's call as it is run."""

    call: Call
    lengths: Lengths
    sides: Mapping[Dim, str]  # where each dim that may be padded gets its padding
    is_empty: bool = False  # in the per-rank view: it stands for a batch without samples, and is not run


class Inputs:
    def __init__(self, compiler: Compiler, local: bool, world: World) -> None:
        self._spec, self._padding, self._world = compiler.spec, compiler.padding, world
        mesh, axes, ranks = compiler.mesh, compiler.spec.data_axes, range(world.size)
        self.local, self.per_rank, self.count = local, bool(compiler.options.per_rank), mesh.size(*axes)
        self.indices = [mesh.index(axes, mesh.coordinates(rank)) for rank in ranks]  # each rank's data shard
        self.index = self.indices[world.rank]
        self.shards = tuple(
            tuple(at for at in ranks if self.indices[at] == index) for index in range(self.count)
        )
        # The ranks that must pass the same samples as this one.
        self.sharers = self.shards[self.index] if local else tuple(ranks)
        self._batch_dims: dict[tuple[tuple[str, int], ...], list[Dim]] = {}

    @property
    def are_joined(self) -> bool:
        """Whether the step depends on the other data shards' sizes, as the global view's does."""
        return self.local and not self.per_rank and self.count > 1

    def batch_dims(self, call: Call) -> list[Dim]:
        """Return the dims along which a rank passes its own samples: dim 0, or what the spec names."""
        if not self.local or self.count == 1:
            return []
        key = tuple((name, tensor.dim()) for name, tensor in call.tensors.items())
        if key not in self._batch_dims:
            shapes = {
                name: tuple(tensor.shape) for name, tensor in sorted(call.tensors.items()) if tensor.dim()
            }
            layouts = match_layouts(self._spec.inputs, shapes, "input", required=False)
            named = {name: batch_dim(dims, self._spec.data_axes) for name, dims in layouts.items()}
            dims = {name: named.get(name, 0) for name in shapes}
            self._batch_dims[key] = [Dim(name, dim) for name, dim in dims.items() if dim is not None]
        return self._batch_dims[key]

    def compare_shapes(self, check: ConsistencyCheck, call: Call) -> None:
        """Have `check` require equal shapes on the ranks that pass the same samples."""
        self._padding.of(call)  # which raises if a statement does not fit the call
        if len(self.sharers) > 1:
            shapes = {
                f"input {name}": f"{dtype_text(tensor.dtype)}{list(tensor.shape)}"
                for name, tensor in call.tensors.items()
            }
            advice = "Pass the same shapes on all. For each to pass its own, compile with local_inputs=True."
            topic = self._shard_topic() if self.local else ("disagree on the inputs", advice)
            check.required.append(ExpectedValues(*topic, shapes, among=self.sharers))

    def compare_values(self, check: ConsistencyCheck, call: Call, wait: bool) -> None:
        """Have `check` require equal values on the ranks that pass the same part of an input."""
        own = set(call.tensors) if self.per_rank else {dim.input for dim in self.batch_dims(call)}
        if not self.per_rank:
            advice = (
                "Only the samples of inputs that the spec splits may differ between ranks. Give the sampler "
                "the index and count in sharded.data_shard."
                if self.local
                else "Every rank passes the same global batch. For each to load its own samples, as with "
                "DistributedSampler, compile with local_inputs=True."
            )
            shared = {f"input {name}": tensor for name, tensor in call.tensors.items() if name not in own}
            self._world.compare_values(check, "passed different data", advice, (), shared, wait)
        if self.local and len(self.sharers) > 1:
            samples = {f"input {name}": call.tensors[name] for name in sorted(own)}
            self._world.compare_values(check, *self._shard_topic(), self.sharers, samples, wait)

    def sizes(self, call: Call) -> list[int]:
        """Return what `joined` needs to know of this rank's call."""
        return [size for _, tensor in sorted(call.tensors.items()) for size in tensor.shape]

    def padded(self, call: Call) -> Padded:
        """Pad a call that does not depend on the other data shards' sizes."""
        sides = {dim: statement.side for dim, statement in self._padding.of(call).items()}
        call, dims = self._padding.apply(call), self.batch_dims(call)
        is_empty = bool(dims) and not any(call.tensors[name].shape[dim] for name, dim in dims)
        if is_empty:
            call = call.with_tensors(
                {name: _resized(call.tensors[name], dim, _TRACED_SAMPLES) for name, dim in dims}
            )
            sides |= dict.fromkeys(dims, "right")
        return Padded(call, lengths_of(call, {}), sides, is_empty)

    def joined(self, call: Call, by_rank: Sequence[Sequence[int]]) -> Padded:
        """Pad a call to the longest among the ranks, given the `sizes` of each."""
        sizes = dict(zip(lengths_of(call, {}), zip(*by_rank, strict=True), strict=True))
        pads, dims = self._padding.of(call), self.batch_dims(call)
        if ragged := [
            dim for dim, lengths in sizes.items() if len(set(lengths)) > 1 and dim not in (*pads, *dims)
        ]:
            _refuse_ragged(call, sizes, ragged, dims)
        call = self._padding.apply(call, {dim: max(sizes[dim]) for dim in pads})
        samples = {
            dim: tuple(
                call.tensors[dim.input].shape[dim.number] if dim in pads else sizes[dim][ranks[0]]
                for ranks in self.shards
            )
            for dim in dims
        }
        return Padded(
            call, lengths_of(call, samples), {dim: statement.side for dim, statement in pads.items()}
        )

    def _shard_topic(self) -> tuple[str, str]:
        advice = (
            "Give the sampler the index and count in sharded.data_shard, not the rank and the world size."
        )
        return f"of data shard {self.index} passed different data", advice


def _resized(tensor: torch.Tensor, dim: int, size: int) -> torch.Tensor:
    return tensor.new_zeros(
        (*tensor.shape[:dim], size, *tensor.shape[dim + 1 :]), requires_grad=tensor.requires_grad
    )


def require_values(call: Call) -> None:
    for name, tensor in call.tensors.items():
        if tensor.is_meta or isinstance(tensor, DTensor):
            kind = "on the meta device" if tensor.is_meta else "a DTensor"
            raise RunError(f"The input {name} is {kind}. Pass a plain tensor with values; shardfx splits it.")


def without_sizes(call: Call) -> Call:
    """The call with placeholders for its inputs, which are the same whatever their sizes."""
    return call.with_tensors(
        {
            name: _placeholder(tensor.dim(), tensor.dtype, tensor.requires_grad)
            for name, tensor in call.tensors.items()
        }
    )


@functools.cache
def _placeholder(dims: int, dtype: torch.dtype, requires_grad: bool) -> torch.Tensor:
    return torch.empty((0,) * dims, dtype=dtype, device="meta", requires_grad=requires_grad)


def _refuse_ragged(
    call: Call, sizes: Mapping[Dim, Sequence[int]], ragged: list[Dim], rows: list[Dim]
) -> None:
    def text(name: str, rank: int) -> str:
        shape = (
            "rows" if dim in rows else str(lengths[rank])
            for dim, lengths in sizes.items()
            if dim.input == name
        )
        return f"{dtype_text(call.tensors[name].dtype)}[{', '.join(shape)}]"

    lines = "".join(f"\n    {line}" for line in suggested_statements(ragged))
    require_equal(
        "passed inputs of different shapes",
        f"For each rank to run on its own shapes, compile with per_rank=True. To pad them to the longest, "
        f"add this to the spec, with values that the model ignores:{lines}",
        {
            rank: {f"input {dim.input}": text(dim.input, rank) for dim in ragged}
            for rank in range(len(sizes[ragged[0]]))
        },
    )
