"""Carries what eager code writes to its weights, as a momentum update does, back to the shards.

The code gets gathered copies, and may write to one by any route for as long as it holds it. So a copy is
compared only once the code has let go of it. A changed one then stays until the end of forward, when all
data shards have finished reading the old values.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from shardfx.compiler.capture.subclasses import plain
from shardfx.compiler.errors import RunError
from shardfx.compiler.ir.checksums import Fingerprint, WriteWatch
from shardfx.compiler.ir.tensor_classes import is_packed
from shardfx.compiler.torch_private import has_views, storage_id, version
from shardfx.runtime.model.shards import Shards

_FIX = "Change parameters between steps, or keep such values in a buffer."


def refusal(name: str, how: str) -> RunError:
    return RunError(f"The model's code changed the parameter {name} {how}. {_FIX}")


@dataclass
class _Loan:
    """A full weight that the code has read."""

    parameter: Tensor
    weight: Tensor | None  # None once the code holds at most aliases of it
    values: Tensor
    version: int | None  # None if `values` is the stored tensor, which takes writes directly
    fingerprint: Fingerprint | None
    assigned: Tensor | None = None  # the memory that `weight.data = x` has put in the place of `values`
    is_written: bool = False  # in place
    is_unfrozen: bool = False

    @property
    def current(self) -> Tensor:
        return self.values if self.assigned is None else self.assigned

    def follow_weight(self) -> None:
        """Take over what the code has assigned to the weight's `.data` and other attributes."""
        if self.weight is not None:
            self.assigned = None if (now := plain(self.weight)).is_set_to(self.values) else now
            self.is_unfrozen |= self.weight.requires_grad and not self.parameter.requires_grad
            if not is_packed(self.weight):  # whose attributes are gathered parts
                vars(self.parameter).update(vars(self.weight))


class Writes:
    def __init__(self, shards: Shards) -> None:
        self._shards, self._watch = shards, WriteWatch()
        self._loans: dict[str, _Loan] = {}
        # The weights that backward will gather again, for eager code and for a compiled module.
        self.regathered, self.compiled = set[str](), set[str]()

    def lend(self, name: str, weight: Tensor, stored: Tensor | None) -> None:
        if name in self._loans:
            self._loans[name].weight = weight
        elif (values := plain(weight)).numel():
            is_copy = stored is None or storage_id(values) != storage_id(stored)
            before = (version(values), self._watch.before(values)) if is_copy else (None, None)
            self._loans[name] = _Loan(self._shards.parameters[name], weight, values, *before)

    def lent(self, name: str) -> Tensor | None:
        """Return the memory that the code still holds for a weight, or has written to."""
        return self._loans[name].current if name in self._loans else None

    def free_unused(self) -> None:
        for name, loan in list(self._loans.items()):
            if loan.weight is not None:
                loan.follow_weight()
                reference, loan.weight = weakref.ref(loan.weight), None
                loan.weight = reference()
            if loan.weight is None and not has_views(loan.values) and not self._is_written(name):
                del self._loans[name]

    def has_written(self, names: Collection[str]) -> bool:
        return any(self._is_written(name) for name in self._loans if name in names)

    def take(self) -> dict[str, Tensor]:
        """End all loans, and return the new values of the weights that were written."""
        written = {name: loan.current for name, loan in self._loans.items() if self._is_written(name)}
        memories = [storage_id(loan.current) for loan in self._loans.values()]
        for name, values in written.items():
            loan = self._loans[name]
            if loan.is_unfrozen:
                raise refusal(name, "to require a gradient")
            if (values.shape, values.dtype) != (loan.parameter.shape, loan.parameter.dtype):
                raise refusal(name, "in another dtype or shape than it is stored in")
            # As in PyTorch, the backward of eager code sees a write in place, but not an assignment.
            if name in self.compiled or (loan.assigned is not None and name in self.regathered):
                raise refusal(name, "after using it, but backward needs the old values")
            if loan.assigned is not None and memories.count(storage_id(values)) > 1:
                raise refusal(name, "to share memory with another")
            if loan.assigned is not None and loan.version is None:
                self._leave_old_values(name)
        self.clear()
        return written

    @torch.inference_mode(False)
    def _leave_old_values(self, name: str) -> None:
        """Give a weight new memory, as assigning `.data` does, so that saved views keep the old values."""
        stored = self._shards.local(name)
        stored.data = stored.clone()

    def clear(self) -> None:
        self._loans.clear()
        self.regathered.clear()
        self.compiled.clear()

    def _is_written(self, name: str) -> bool:
        loan = self._loans[name]
        loan.follow_weight()
        loan.is_written |= loan.version not in (None, version(loan.values))
        if loan.fingerprint and not loan.is_written:
            late = refusal(name, "by a route that torch does not count, and on a GPU that write was lost")
            loan.is_written = self._watch.has_changed(loan.values, loan.fingerprint, str(late))
        return loan.is_written or loan.is_unfrozen or loan.assigned is not None
