"""What is alive at a rank's peak of memory, by the module that it belongs to and by its kind."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from shardfx.compiler.cost.block_memory import Buffer, Tally
from shardfx.compiler.cost.memory import MemoryWalk
from shardfx.compiler.ir.graph import Port
from shardfx.compiler.ir.program import CallBlock, Instruction, Program, Start, Wait, module_of

_Label = tuple[str, str]  # a module, and a kind of memory
_KINDS_BY_ROLE = {"weight": "gathered weights", "gradient": "gradients"}


def memory_by_module(program: Program, pairwise: bool, fused: bool = False) -> dict[str, dict[str, int]]:
    """Return bytes by module and by kind, the largest module first. They add up to the peak."""
    walk = _LabellingWalk(program, pairwise, fused)
    for instruction in program.code:
        walk.step(instruction)
    modules: dict[str, dict[str, int]] = {}
    for (module, kind), nbytes in (+walk.at_peak).most_common():
        modules.setdefault(module, {})[kind] = nbytes
    return dict(sorted(modules.items(), key=lambda item: -sum(item[1].values())))


class _LabellingWalk(MemoryWalk):
    def __init__(self, program: Program, pairwise: bool, fused: bool) -> None:
        self.at_peak, self._live = Counter[_Label](), Counter[_Label]()
        self._labels: dict[Buffer, _Label] = {}
        self._instruction: Instruction | None = None
        self._ports = iter(program.inputs)  # whose buffers are counted first, in this order
        super().__init__(program, pairwise, fused)

    def step(self, instruction: Instruction) -> None:
        self._instruction = instruction
        super().step(instruction)

    def _count(self, buffer: Buffer, sign: int) -> None:
        if buffer not in self._labels:
            self._labels[buffer] = self._label(buffer) if self._instruction else _of_input(next(self._ports))
        change = 0 if buffer.on_host else sign * buffer.nbytes
        self._live[self._labels[buffer]] += change
        if self.tally.live + change > self.tally.peak:
            self.at_peak = self._live.copy()
        super()._count(buffer, sign)

    def _follow(self, change: Tally) -> None:
        if self.tally.live + change.peak > self.tally.peak:
            self.at_peak = self._live.copy()
            self._apply(change.changes[: change.changes_at_peak], self.at_peak)
            if not change.changes:  # the buffer that an exchange packs its tensors in
                self.at_peak[self._label(Buffer(change.peak, False))] += change.peak
        self._apply(change.changes, self._live)
        super()._follow(change)

    def _outliving(self, buffer: Buffer) -> Buffer:
        own = super()._outliving(buffer)
        self._labels[own] = self._label(buffer)
        return own

    def _apply(self, changes: Sequence[tuple[Buffer, int]], totals: Counter[_Label]) -> None:
        for buffer, sign in changes:
            if buffer.nbytes:
                totals[self._label(buffer)] += sign * buffer.nbytes

    def _label(self, buffer: Buffer) -> _Label:
        """Return the module and the kind of memory of a buffer that the current instruction allocates."""
        if isinstance(self._instruction, CallBlock):
            origin = self._instruction.origins[buffer.call]
            return origin.module, "activations" if origin.phase == "forward" else "gradients"
        assert isinstance(self._instruction, Start | Wait)
        collective = self._instruction.exchange.collective
        kind = "activations" if buffer.is_activation else _KINDS_BY_ROLE.get(collective.role, "communication")
        return module_of(collective.params), kind


def _of_input(port: Port) -> _Label:
    if port.kind in ("param", "buffer"):
        return module_of([port.name]), "parameters" if port.kind == "param" else "buffers"
    return "", "inputs"
