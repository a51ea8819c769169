"""Replays a step from a CUDA graph.

A graph reads and writes fixed addresses. Parameters are read where they are stored. Every other input is
copied into place before a replay, and every output is copied out after it, since the caller may keep it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from shardfx.compiler.errors import RunError
from shardfx.compiler.ir.graph import Port
from shardfx.compiler.torch_private import foreach_copy_
from shardfx.runtime.cluster.world import World

Run = Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]
_Place = tuple[int, tuple[int, ...]]


@dataclass(frozen=True)
class _Recording:
    graph: torch.cuda.CUDAGraph
    places: list[_Place]  # of the parameters
    copies: list[torch.Tensor]  # of the other inputs
    outputs: list[torch.Tensor]


class CudaGraphRunner:
    """Stands in for `run`. It records once the parameters are in the same places as at the call before.

    So the first call, in which libraries set themselves up, is not recorded. Nor is a call with other
    parameters, like `value_and_grad`. NCCL needs all ranks to record and replay together, and their
    addresses may differ, so they decide in a roll call.
    """

    def __init__(self, run: Run, ports: Sequence[Port], world: World) -> None:
        self._run, self._world = run, world
        self._stored = [index for index, port in enumerate(ports) if port.kind == "param"]
        self._copied = [index for index, port in enumerate(ports) if port.kind != "param"]
        self._last_places: list[_Place] | None = None
        self._recording: _Recording | None = None

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        places = [(inputs[index].data_ptr(), inputs[index].stride()) for index in self._stored]
        with self._world.roll_call("choosing a CUDA graph") as roll:
            roll.note = [
                self._recording is not None and self._recording.places == places,
                places == self._last_places,
            ]
        recorded, settled = roll.note if roll.unanimous else map(all, zip(*roll.notes, strict=True))
        self._last_places = places
        if self._recording is None or not recorded:
            if not settled:
                return self._run(inputs)
            self._recording = None  # its memory is needed for the new one
            self._recording = self._record(inputs, places)
        recording = self._recording
        _copy(recording.copies, [inputs[index] for index in self._copied])
        recording.graph.replay()
        return _copy([torch.empty_like(output) for output in recording.outputs], recording.outputs)

    # Tensors made in inference mode could not be written outside it.
    @torch.inference_mode(False)
    def _record(self, inputs: Sequence[torch.Tensor], places: list[_Place]) -> _Recording:
        fixed = list(inputs)
        for index in self._copied:
            fixed[index] = inputs[index].clone()
        graph = torch.cuda.CUDAGraph()
        self._world.control.breaker.release_in_time(graph)
        try:
            # Other threads, such as a data loader's and the watchdog, go on calling CUDA meanwhile.
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                outputs = self._run(fixed)
        except RuntimeError as error:
            where = " ".join(getattr(error, "__notes__", ()))
            raise RunError(
                f"The step cannot be recorded as a CUDA graph: {error} {where}\n"
                "An op that reads a value on the host cannot be replayed. Leave cuda_graphs out."
            ) from error
        return _Recording(graph, places, [fixed[index] for index in self._copied], outputs)


@torch.no_grad()
def _copy(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> list[torch.Tensor]:
    # One launch serves many tensors only if they have one dtype.
    for dtype in dict.fromkeys(target.dtype for target in targets):
        chosen = [index for index, target in enumerate(targets) if target.dtype == dtype]
        foreach_copy_([targets[index] for index in chosen], [sources[index] for index in chosen])
    return targets
