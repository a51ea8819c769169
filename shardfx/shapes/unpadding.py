"""Take the padding of `pad` statements off a call's results, so that they fit the caller's own labels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from torch import Tensor

from shardfx.compiler.capture import Call
from shardfx.compiler.ir.graph import info, outputs, placeholders, shape
from shardfx.compiler.ir.layout import Split
from shardfx.compiler.ir.sizes import Bindings, bound
from shardfx.passes.partition import prepare
from shardfx.passes.request import CompileRequest
from shardfx.passes.sharding.follow_dims import follow_lengths, follow_rows
from shardfx.passes.sharding.split_results import held_rows
from shardfx.shapes.guards import Dim

# A padded dim of an input, the dim of this rank's result that contains it, and its size and stride there.
_PaddedFactor = tuple[Dim, int, int, int]


class Unpadding:
    def __init__(self, request: CompileRequest, rank: int) -> None:
        self._request, self._rank = request, rank
        # By the padded dims, and then by result.
        self._factors: dict[tuple[Dim, ...], dict[int, list[_PaddedFactor]]] = {}

    def apply(
        self, results: Sequence[Tensor], given: Call, padded: Call, sides: Mapping[Dim, str], sizes: Bindings
    ) -> Sequence[Tensor]:
        margins = {
            dim: padded.tensors[dim.input].shape[dim.number] - given.tensors[dim.input].shape[dim.number]
            for dim in sides
        }
        if not any(margins.values()):
            return results
        if (dims := tuple(sides)) not in self._factors:
            self._factors[dims] = self._find(dims)
        results = list(results)
        for index, located in self._factors[dims].items():
            # Major first, so that the strides of the others stay right.
            for source, dim, size, stride in sorted(bound(located, sizes), key=lambda factor: -factor[3]):
                if (margin := min(margins[source], size)) and results[index].numel():
                    start = margin if sides[source] == "left" else 0
                    factors = results[index].unflatten(dim, (-1, size, stride))
                    results[index] = (
                        factors.narrow(dim + 1, start, size - margin).flatten(dim, dim + 2).contiguous()
                    )
        return results

    def _find(self, dims: Sequence[Dim]) -> dict[int, list[_PaddedFactor]]:
        request = self._request
        graph, mesh = prepare(request), request.mesh
        seeds = {
            node: [
                (dim.number, Split((str(index),), (shape(node)[dim.number],), 1))
                for index, dim in enumerate(dims)
                if dim.input == port.name
            ]
            for node in placeholders(graph)
            if (port := info(node).port) and port.kind == "input"
        }
        lengths = follow_lengths(graph, seeds)
        rows = follow_rows(graph, held_rows(graph, mesh, request.batch))
        located: dict[int, list[_PaddedFactor]] = {}
        for node in outputs(graph):
            port = info(node).port
            if not port or port.kind != "result":
                continue
            for dim, split in lengths[node]:
                stride = split.stride
                for minor in rows[node].of_dim(dim) if node in rows else ():
                    if minor.extent <= split.stride:
                        stride = stride // minor.size * minor.shard_size(mesh, mesh.coordinates(self._rank))
                located.setdefault(int(port.name), []).append(
                    (dims[int(split.axes[0])], dim, split.size, stride)
                )
        return located
