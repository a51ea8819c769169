"""Choose what each layer of a stage recomputes and offloads, to fit a limit in the least estimated time.

The input is the memory of a full plan during each instruction, and the choices that it was made with. Other
choices shift that curve by what their parts hold and when. So the peak may move, as from the end of forward,
where activations count, to the end of backward, where gradients do.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from shardfx.compiler.cost.hardware import Hardware
from shardfx.compiler.cost.memory import ADAMW_PASSES, Memory
from shardfx.compiler.ir.program import Program
from shardfx.passes.memory.plan_parts import Part, lifetimes

# The part of a copy's time that is lost even if compute hides it. Ranks share the host's links.
_CONTENTION = 0.1
_STATEMENT_SECONDS = 1e-5  # so that nothing is chosen for a few bytes


class Choice(NamedTuple):
    recompute: int = 0  # 1 for all but the matmuls, and 2 for everything
    offloads_activations: bool = False
    offloads_params: bool = False

    def covers(self, other: Choice) -> bool:
        return all(own >= theirs for own, theirs in zip(self, other, strict=True))


class _Option(NamedTuple):
    seconds: float
    host_bytes: float
    # The device memory is `lasting_bytes`, and these sizes times the `Lifetimes`.
    lasting_bytes: int
    sizes: tuple[int, ...]
    mean_bytes: float


class Stage:
    """The options of each part of one pipeline stage, in the order of `program`."""

    def __init__(
        self, program: Program, parts: Mapping[str, Part], microbatches: int, hardware: Hardware
    ) -> None:
        self._counts = {name: torch.stack(counts) for name, counts in lifetimes(program, parts).items()}
        self._options = {
            name: _options(part, self._counts[name], microbatches, hardware) for name, part in parts.items()
        }

    def choose(
        self,
        memory: Memory,
        made_with: Mapping[str, Choice],
        least: Mapping[str, Choice],
        limit_bytes: float,
        host_limit_bytes: float,
    ) -> dict[str, Choice]:
        """Return choices that cover `least` and promise to fit, or else the leanest that were found."""
        peaks = torch.tensor(memory.by_instruction, dtype=torch.float64, device="cpu")
        self._curve = peaks + memory.adamw_bytes - limit_bytes  # positive where the limit is exceeded
        self._host_room = host_limit_bytes - memory.host_bytes
        self._chosen = {name: made_with.get(name, Choice()) for name in self._options}
        for name in self._options:
            self._switch(name, least.get(name, Choice()))
        while self._curve.max() > 0 and (move := self._cheapest_move()):
            self._switch(*move)
        # Later moves may have made earlier ones needless.
        excess = max(0.0, float(self._curve.max()))
        for name in sorted(self._options, key=lambda name: -self._options[name][self._chosen[name]].seconds):
            options = self._options[name]
            for choice in sorted(options, key=lambda choice: options[choice].seconds):
                if choice == self._chosen[name]:
                    break
                allowed = choice.covers(least.get(name, Choice())) and self._host_has_room(name, choice)
                if allowed and (self._curve + self._change(name, choice)).max() <= excess:
                    self._switch(name, choice)
                    break
        return self._chosen

    def _cheapest_move(self) -> tuple[str, Choice] | None:
        """Return the change that lowers the peak for the fewest seconds a byte."""
        peak = int(self._curve.argmax())
        excess, moves = float(self._curve[peak]), []
        for name, options in self._options.items():
            counts, now = self._counts[name][:, peak].tolist(), self._chosen[name]
            at_peak = {
                choice: option.lasting_bytes
                + sum(size * count for size, count in zip(option.sizes, counts, strict=True))
                for choice, option in options.items()
                if choice.covers(now)
            }
            for choice, nbytes in at_peak.items():
                if (saved := min(excess, at_peak[now] - nbytes)) > 0 and self._host_has_room(name, choice):
                    price = (options[choice].seconds - options[now].seconds) / saved
                    # Among equal layers, the one that saves its bytes for longest.
                    longest = options[choice].mean_bytes - options[now].mean_bytes
                    moves.append((float(f"{price:.2g}"), longest, name, choice))
        return min(moves)[2:] if moves else None

    def _host_has_room(self, name: str, choice: Choice) -> bool:
        return self._host_change(name, choice) <= max(0, self._host_room)

    def _host_change(self, name: str, choice: Choice) -> float:
        return self._options[name][choice].host_bytes - self._options[name][self._chosen[name]].host_bytes

    def _change(self, name: str, choice: Choice) -> Tensor:
        old, new = self._options[name][self._chosen[name]], self._options[name][choice]
        counts = self._counts[name]
        change = (counts.new_tensor(new.sizes) - counts.new_tensor(old.sizes)) @ counts
        return change + (new.lasting_bytes - old.lasting_bytes)

    def _switch(self, name: str, choice: Choice) -> None:
        self._curve += self._change(name, choice)
        self._host_room -= self._host_change(name, choice)
        self._chosen[name] = choice


def _options(part: Part, counts: Tensor, microbatches: int, hardware: Hardware) -> dict[Choice, _Option]:
    options, means, in_flight = {}, counts.mean(1).tolist(), float(counts[0].max())
    parameter, gradient = part.parameter_bytes, part.gradient_bytes
    slower_on_host = max(0, 1 / hardware.host_gb_per_s - 1 / hardware.memory_gb_per_s) / 1e9  # seconds a byte
    for choice in itertools.starmap(Choice, itertools.product(range(3), (False, True), (False, True))):
        # A layer that is cut between stages gets the choices of both, so all must exist.
        level, (_, activations, params) = min(choice.recompute, len(part.kept_bytes) - 1), choice
        kept, state = part.kept_bytes[level], parameter + 2 * gradient
        staying = kept * (not activations), gradient * (not params)
        sizes = (*staying, kept * activations, gradient * params, parameter * params)
        microbatch_seconds = _microbatch_seconds(
            part, choice._replace(recompute=level), microbatches, hardware
        )
        seconds = microbatches * microbatch_seconds + params * ADAMW_PASSES * gradient * slower_on_host
        options[choice] = _Option(
            seconds + _STATEMENT_SECONDS * sum(choice),
            activations * kept * in_flight + params * (state + gradient),
            state * (not params),
            sizes,
            state * (not params) + sum(size * mean for size, mean in zip(sizes, means, strict=True)),
        )
    return options


def _microbatch_seconds(part: Part, choice: Choice, microbatches: int, hardware: Hardware) -> float:
    """Return the time to recompute, and that of the copies which compute cannot hide."""
    rate = hardware.host_link_gb_per_s * 1e9  # in each direction at once
    activations = choice.offloads_activations * part.kept_bytes[choice.recompute] / rate
    parameter = choice.offloads_params * part.parameter_bytes / rate
    gradient = choice.offloads_params * part.gradient_bytes / rate
    again, forward = part.recompute_seconds[choice.recompute], part.forward_seconds
    backward_uploads = activations + parameter + gradient * (1 - 1 / microbatches)
    exposed = max(0, max(activations, parameter) - forward) + max(0, backward_uploads - 2 * forward - again)
    return again + exposed + _CONTENTION * (activations + parameter + backward_uploads + gradient)
