"""What a call's inputs mean across ranks: one batch that all have, or each rank's own rows of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
from torch.distributed.tensor import DTensor

from shardfx.compiler.capture import Call
from shardfx.compiler.errors import RunError
from shardfx.compiler.ir.mesh import Axes, Mesh
from shardfx.compiler.spec import Spec, match_layouts
from shardfx.runtime.cluster.roll_call import Facts, RollCall

# For each input of which a rank passes only its own rows: how many each split of the batch has.
Rows = dict[str, tuple[int, ...]]


class Inputs:
    def __init__(self, spec: Spec, mesh: Mesh, data_axes: Axes, local: bool, rank: int) -> None:
        self.local = local
        self.count = mesh.size(*data_axes)
        self.indices = [mesh.index(data_axes, mesh.coordinates(rank)) for rank in range(mesh.world_size)]
        self._sharers = [other for other, index in enumerate(self.indices) if index == self.indices[rank]]
        # For each split of the batch, a rank that has it.
        self._holders = [at for _, at in sorted({index: at for at, index in enumerate(self.indices)}.items())]
        self._index = self.indices[rank]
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
        own = self.own(call)
        shapes = {
            f"input {name}": _shape_text(tensor, own_rows=name in own)
            for name, tensor in call.tensors.items()
        }
        advice = (
            "With local_inputs only dim 0 may differ, so pad the other dims to the same sizes on all ranks."
            if self.local
            else "Pass the same shapes on every rank, or compile with local_inputs=True."
        )
        roll.facts.append(Facts("passed inputs of different shapes", advice, shapes))
        roll.facts.append(self._shared({f"input {name}": f"{len(call.tensors[name])} rows" for name in own}))
        roll.note = [len(call.tensors[name]) for name in own]

    def rows(self, roll: RollCall, call: Call) -> Rows:
        """The rows of each split of the batch, from a roll call to which all brought their shapes."""
        own = self.own(call)
        if roll.unanimous:
            return {name: (rows,) * self.count for name, rows in zip(own, roll.note, strict=True)}
        return {name: tuple(roll.notes[rank][at] for rank in self._holders) for at, name in enumerate(own)}

    def bring_checksums(self, roll: RollCall, call: Call, checksum: Callable[[torch.Tensor], str]) -> None:
        """Require each input to be equal on the ranks that pass the same part of it."""
        if len(self.indices) == 1:
            return
        own = self.own(call)
        advice = (
            "Only the rows of inputs that the spec splits may differ between ranks."
            if self.local
            else "Every rank passes the same whole batch. For each to load its own rows, as with "
            "DistributedSampler, compile with local_inputs=True."
        )
        shared = {
            f"input {name}": checksum(tensor) for name, tensor in call.tensors.items() if name not in own
        }
        roll.facts.append(Facts("passed different data", advice, shared))
        if own and len(self._sharers) > 1:
            roll.facts.append(self._shared({f"input {name}": checksum(call.tensors[name]) for name in own}))

    def _shared(self, values: Mapping[str, str]) -> Facts:
        advice = (
            "Give the sampler the index and count in sharded.data_shard, not the rank and the world size."
        )
        complaint = f"that share split {self._index} of the batch passed different data"
        return Facts(complaint, advice, values, among=self._sharers)


def whole_call(call: Call, rows: Rows) -> Call:
    """The call as one process would see it, with stand-ins for the inputs that no rank has whole."""
    if not rows:
        return call
    tensors = call.tensors
    return call.with_tensors(
        {
            name: tensors[name].new_empty((sum(counts), *tensors[name].shape[1:]), device="meta")
            for name, counts in rows.items()
        }
    )


def require_values(call: Call) -> None:
    for name, tensor in call.tensors.items():
        if tensor.is_meta or isinstance(tensor, DTensor):
            kind = "on the meta device" if tensor.is_meta else "a DTensor"
            raise RunError(f"The input {name} is {kind}. Pass a plain tensor with values; shardfx splits it.")


def _shape_text(tensor: torch.Tensor, own_rows: bool) -> str:
    sizes = ["rows" if own_rows and not dim else str(size) for dim, size in enumerate(tensor.shape)]
    return f"{str(tensor.dtype).removeprefix('torch.')}[{', '.join(sizes)}]"
