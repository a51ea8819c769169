"""What a call's inputs mean across ranks: one batch that all have, or each rank's own rows of it."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import torch
from torch.distributed.tensor import DTensor

from shardfx.compiler.capture import Call
from shardfx.compiler.errors import RunError
from shardfx.compiler.ir.mesh import Axes, Mesh
from shardfx.compiler.spec import Spec, match_layouts
from shardfx.runtime.cluster.roll_call import Facts, RollCall, require_equal
from shardfx.runtime.cluster.world import World
from shardfx.shapes.domain import Dim, Rows, lengths_of
from shardfx.shapes.padding import Padding, suggested_statements


class Inputs:
    def __init__(self, spec: Spec, mesh: Mesh, data_axes: Axes, local: bool, rank: int) -> None:
        self.local = local
        self.count = mesh.size(*data_axes)
        self.indices = [mesh.index(data_axes, mesh.coordinates(rank)) for rank in range(mesh.world_size)]
        self.sharers = [other for other, index in enumerate(self.indices) if index == self.indices[rank]]
        # For each split of the batch, a rank that has it.
        self._holders = [at for _, at in sorted({index: at for at, index in enumerate(self.indices)}.items())]
        self._index = self.indices[rank]
        self.padding = Padding(spec.pads)
        self._spec = spec
        self._own: dict[tuple[tuple[str, int], ...], list[str]] = {}

    def own(self, call: Call) -> list[str]:
        """The inputs of which a rank passes its own rows: all but those whose dim 0 the spec leaves whole."""
        if not self.local or self.count == 1:
            return []
        key = tuple((name, tensor.dim()) for name, tensor in call.tensors.items())
        if key not in self._own:
            shapes = {name: tuple(tensor.shape) for name, tensor in sorted(call.tensors.items())}
            dims = match_layouts(self._spec.inputs, shapes, "input", required=False)
            self._own[key] = [name for name in shapes if shapes[name] and (name not in dims or dims[name][0])]
        return self._own[key]

    def bring_shapes(self, roll: RollCall, call: Call) -> None:
        """Under `local_inputs`, tell the other ranks this one's shapes."""
        own, tensors = self.own(call), sorted(call.tensors.items())
        self.padding.of(call)
        kinds = {f"input {name}": f"{tensor.dim()}-d {_dtype_text(tensor)}" for name, tensor in tensors}
        roll.facts.append(Facts("passed different kinds of inputs", "Only their sizes may differ.", kinds))
        roll.facts.append(self._shared({f"input {name}": f"{len(call.tensors[name])} rows" for name in own}))
        roll.note = [size for _, tensor in tensors for size in tensor.shape]

    def padded(self, call: Call, roll: RollCall | None) -> tuple[Call, Rows]:
        """This rank's call as it is run, and the rows of each split of the batch.

        Under `local_inputs`, `roll` is a roll call to which all brought their shapes.
        """
        own = self.own(call)
        if roll is None or roll.unanimous:
            call = self.padding.apply(call)
            return call, {name: (len(call.tensors[name]),) * self.count for name in own}
        sizes = dict(zip(lengths_of(call, {}), zip(*roll.notes, strict=True), strict=True))
        padded = self.padding.of(call)
        rows = [Dim(name, 0) for name in own]
        ragged = [dim for dim, each in sizes.items() if len(set(each)) > 1 and dim not in (*padded, *rows)]
        if ragged:
            _refuse_ragged(call, sizes, ragged, rows)
        call = self.padding.apply(call, {dim: max(sizes[dim]) for dim in padded})
        return call, {
            dim.input: tuple(
                len(call.tensors[dim.input]) if dim in padded else sizes[dim][at] for at in self._holders
            )
            for dim in rows
        }

    def bring_whole_shapes(self, roll: RollCall, call: Call) -> None:
        """Without `local_inputs`, all ranks must pass the same shapes."""
        if not self.local and len(self.indices) > 1:
            advice = "Pass the same shapes on all. For each to pass its own, compile with local_inputs=True."
            shapes = {
                f"input {name}": f"{_dtype_text(it)}{list(it.shape)}" for name, it in call.tensors.items()
            }
            roll.facts.append(Facts("disagree on the inputs", advice, shapes))

    def bring_checksums(self, world: World, roll: RollCall, call: Call, wait: bool) -> None:
        """Require each input to be equal on the ranks that pass the same part of it."""
        if len(self.indices) == 1:
            return
        own = self.own(call)
        advice = (
            "Only the rows of inputs that the spec splits may differ between ranks. Give the sampler the "
            "index and count in sharded.data_shard."
            if self.local
            else "Every rank passes the same whole batch. For each to load its own rows, as with "
            "DistributedSampler, compile with local_inputs=True."
        )
        shared = {f"input {name}": tensor for name, tensor in call.tensors.items() if name not in own}
        world.compare_values(roll, "passed different data", advice, (), shared, wait)
        if own and len(self.sharers) > 1:
            rows, topic = {f"input {name}": call.tensors[name] for name in own}, self._shared({})
            world.compare_values(roll, topic.complaint, topic.advice, self.sharers, rows, wait)

    def _shared(self, values: Mapping[str, str]) -> Facts:
        advice = (
            "Give the sampler the index and count in sharded.data_shard, not the rank and the world size."
        )
        complaint = f"that share split {self._index} of the batch passed different data"
        return Facts(complaint, advice, values, among=self.sharers)


def whole_call(call: Call, rows: Rows) -> Call:
    """The call as one process would see it, with stand-ins for the inputs that no rank has whole."""
    if not rows:
        return call
    return call.with_tensors(
        {
            name: it.new_empty(
                (sum(rows[name]), *it.shape[1:]), device="meta", requires_grad=it.requires_grad
            )
            for name, it in call.tensors.items()
            if name in rows
        }
    )


def require_values(call: Call) -> None:
    for name, tensor in call.tensors.items():
        if tensor.is_meta or isinstance(tensor, DTensor):
            kind = "on the meta device" if tensor.is_meta else "a DTensor"
            raise RunError(f"The input {name} is {kind}. Pass a plain tensor with values; shardfx splits it.")


def without_sizes(call: Call) -> Call:
    """The call with stand-ins for its inputs, which are the same whatever their sizes."""
    return call.with_tensors(
        {name: _stand_in(it.dim(), it.dtype, it.requires_grad) for name, it in call.tensors.items()}
    )


@functools.cache
def _stand_in(dims: int, dtype: torch.dtype, requires_grad: bool) -> torch.Tensor:
    return torch.empty((0,) * dims, dtype=dtype, device="meta", requires_grad=requires_grad)


def _dtype_text(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _refuse_ragged(
    call: Call, sizes: Mapping[Dim, Sequence[int]], ragged: list[Dim], rows: list[Dim]
) -> None:
    def text(name: str, rank: int) -> str:
        shape = (
            "rows" if dim in rows else str(each[rank]) for dim, each in sizes.items() if dim.input == name
        )
        return f"{_dtype_text(call.tensors[name])}[{', '.join(shape)}]"

    lines = "".join(f"\n    {line}" for line in suggested_statements(ragged))
    require_equal(
        "passed inputs of different shapes",
        f"To pad them to the longest, add this to the spec, with values that the model ignores:{lines}",
        {
            rank: {f"input {dim.input}": text(dim.input, rank) for dim in ragged}
            for rank in range(len(sizes[ragged[0]]))
        },
    )
