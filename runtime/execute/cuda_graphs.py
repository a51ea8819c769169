"""Replays a step from a CUDA graph.

A graph reads and writes fixed addresses. Parameters are read where they are stored. Every other input is
copied into place before a replay, and every output is copied out after it, since the caller may keep it.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

import torch

from shardfx.compiler.errors import RunError
from shardfx.compiler.ir.graph import Port
from shardfx.compiler.ir.sizes import NO_SIZES, Bindings
from shardfx.compiler.torch_private import foreach_copy_
from shardfx.runtime.cluster.world import World

Run = Callable[[Sequence[torch.Tensor], Bindings], list[torch.Tensor]]
# Where sizes vary. Graphs are never replaced, since recording costs more than many replays save.
_MOST_RECORDINGS, _MOST_SHAPES = 16, 1024


@dataclass(frozen=True)
class _Recording:
    graph: torch.cuda.CUDAGraph
    addresses: Hashable  # of the parameters
    copies: list[torch.Tensor]  # of the other inputs
    outputs: list[torch.Tensor]
    held: object  # the run's own tensors for these sizes, which the graph reads too


class AddressNumbers:
    """Numbers the sets of addresses that this rank's parameters have had, for the consistency check."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._count = itertools.count()

    def of(self, shards: Iterable[torch.Tensor]) -> int:
        addresses = tuple([(shard.data_ptr(), shard.stride()) for shard in shards])
        if addresses not in self._numbers:
            if len(self._numbers) >= _MOST_RECORDINGS:
                self._numbers.clear()
            self._numbers[addresses] = next(self._count)
        return self._numbers[addresses]


class CudaGraphRunner:
    """Stands in for `run`. It records a shape that comes again with the parameters in the same places.

    So the first call, in which libraries set themselves up, is not recorded. Nor is a call with other
    parameters, like `value_and_grad`. NCCL needs all ranks to record and replay together, so each
    call takes all ranks' `AddressNumbers`.
    """

    def __init__(
        self, run: Run, ports: Sequence[Port], world: World, hold: Callable[[Bindings], object] = id
    ) -> None:
        """`hold(sizes)` returns what `run` caches for those sizes, so that a recording can keep it alive."""
        self._run, self._world, self._hold = run, world, hold
        self._copied = [index for index, port in enumerate(ports) if port.kind != "param"]
        self._last_addresses: dict[Hashable, Hashable] = {}  # by shape
        self._recordings: dict[Hashable, _Recording] = {}

    def __call__(
        self, inputs: Sequence[torch.Tensor], addresses: Hashable, sizes: Bindings = NO_SIZES
    ) -> list[torch.Tensor]:
        shape = tuple(sizes.values())
        recorded = shape in self._recordings and self._recordings[shape].addresses == addresses
        settled = addresses == self._last_addresses.get(shape)
        if len(self._last_addresses) >= _MOST_SHAPES:
            self._last_addresses.clear()
        self._last_addresses[shape] = addresses
        if not recorded:
            if not settled or len(self._recordings.keys() - {shape}) >= _MOST_RECORDINGS:
                return self._run(inputs, sizes)
            self._recordings.pop(shape, None)  # its memory is needed for the new one
            self._recordings[shape] = self._record(inputs, sizes, addresses)
        recording = self._recordings[shape]
        _copy(recording.copies, [inputs[index] for index in self._copied])
        recording.graph.replay()
        return _copy([torch.empty_like(output) for output in recording.outputs], recording.outputs)

    # Tensors made in inference mode could not be written outside it.
    @torch.inference_mode(False)
    def _record(self, inputs: Sequence[torch.Tensor], sizes: Bindings, addresses: Hashable) -> _Recording:
        """Record a CUDA graph. Only one runs at a time, so all share their working memory and gradients."""
        fixed, held = list(inputs), self._hold(sizes)
        other = next(iter(self._recordings.values()), None)
        for index in self._copied:
            fixed[index] = inputs[index].clone()
        graph = torch.cuda.CUDAGraph()
        self._world.control.breaker.release_in_time(graph)
        try:
            # Other threads, such as a data loader's and the watchdog, go on calling CUDA meanwhile.
            with torch.cuda.graph(
                graph, other.graph.pool() if other else None, capture_error_mode="thread_local"
            ):
                outputs = self._run(fixed, sizes)
                if other:
                    outputs = _moved(outputs, other.outputs)
        except RuntimeError as error:
            where = " ".join(getattr(error, "__notes__", ()))
            raise RunError(
                f"The step cannot be recorded as a CUDA graph: {error} {where}\n"
                "An op that reads a value on the host cannot be replayed. Leave cuda_graphs out or, if it is "
                "the experts' grouped matmul, compute in bf16."
            ) from error
        return _Recording(graph, addresses, [fixed[index] for index in self._copied], outputs, held)


def _moved(tensors: list[torch.Tensor], homes: list[torch.Tensor]) -> list[torch.Tensor]:
    """Copy each tensor into its buffer in `homes` if the shapes match, and return where each is now."""
    results = [
        home if home.shape == tensor.shape else tensor for tensor, home in zip(tensors, homes, strict=True)
    ]
    moved = [at for at, tensor in enumerate(tensors) if results[at] is not tensor]
    _copy([results[at] for at in moved], [tensors[at] for at in moved])
    return results


@torch.no_grad()
def _copy(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> list[torch.Tensor]:
    # One launch serves many tensors only if they have one dtype.
    for dtype in dict.fromkeys(target.dtype for target in targets):
        chosen = [index for index, target in enumerate(targets) if target.dtype == dtype]
        foreach_copy_([targets[index] for index in chosen], [sources[index] for index in chosen])
    return targets
