"""What a call's inputs mean across ranks: one batch that all have, or each rank's own rows of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shardfx.compiler.capture import Call
from shardfx.compiler.errors import RunError
from shardfx.compiler.ir.mesh import Axes, Mesh
from shardfx.compiler.spec import Spec, match_layouts
from shardfx.runtime.cluster.roll_call import Facts, RollCall
from shardfx.runtime.cluster.uneven_batches import require_same_share

# For each input of which a rank passes only its own rows: how many each split of the batch has.
Rows = dict[str, tuple[int, ...]]


class Inputs:
    def __init__(self, spec: Spec, mesh: Mesh, data_axes: Axes, local: bool) -> None:
        self.local = local
        self.count = mesh.size(*data_axes)
        self.indices = [mesh.index(data_axes, mesh.coordinates(rank)) for rank in range(mesh.world_size)]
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
        roll.note = [len(call.tensors[name]) for name in own]

    def rows(self, roll: RollCall, call: Call) -> Rows:
        """The rows of each split of the batch, from a roll call to which all brought their shapes."""
        own = self.own(call)
        counts = [
            {f"input {name}": f"{rows} rows" for name, rows in zip(own, note, strict=True)}
            for note in roll.notes
        ]
        require_same_share(counts, self.indices)
        firsts = [roll.notes[self.indices.index(index)] for index in range(self.count)]
        return {name: tuple(note[at] for note in firsts) for at, name in enumerate(own)}

    def bring_checksums(self, roll: RollCall, call: Call, checksum: Callable[[torch.Tensor], str]) -> Any:
        """Require the inputs that all ranks pass whole to be equal. Gives a note for `compare_checksums`."""
        if len(self.indices) == 1:
            return {}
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
        shares_rows = self.count < len(self.indices)
        return {f"input {name}": checksum(call.tensors[name]) for name in own if shares_rows}

    def compare_checksums(self, notes: Sequence[Mapping[str, str]]) -> None:
        if any(notes):
            require_same_share(notes, self.indices)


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
