"""The few figures of a whole step from which the cost of any split of it can be estimated."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from torch import fx

from shardfx.compiler.cost.hardware import Hardware
from shardfx.compiler.cost.op_cost import compute_seconds, flops, is_compute, is_fused_away
from shardfx.compiler.ir.graph import (
    body,
    info,
    outputs,
    phase,
    placeholders,
    result_types,
    shape,
)
from shardfx.compiler.ir.queries import (
    Dependencies,
    is_cast,
    memory_bases,
    only_renames,
    parameter_behind,
    parameter_under,
)
from shardfx.compiler.ops.attention import ATTENTION
from shardfx.compiler.ops.grouped import GROUPED_MM
from shardfx.compiler.ops.routing import DISPATCH
from shardfx.passes.prepare.tile_head import limit_bytes, logit_bytes
from shardfx.passes.search.plan_tensor import TensorPlan


@dataclass(frozen=True)
class StepFigures:
    rows: int
    tokens: int  # of attention's queries, or 0
    layer_names: tuple[str, ...]
    expert_names: tuple[str, ...]  # the parameters with a matrix for each expert
    experts: int
    expert_bytes: int
    # The size of each other parameter, by whether tensor parallelism splits it.
    split_bytes: tuple[int, ...]
    replicated_bytes: tuple[int, ...]
    trainable_fraction: float
    cast_fraction: float  # the size of a weight as it is computed with, over that as it is stored
    tensor_fraction: float  # of the time, that tensor parallelism splits
    summed_bytes: int
    stream_bytes: int  # of what one layer hands to the next, over all layers
    routed_bytes: int  # of the rows that go to experts, over all layers
    passing_bytes: int  # of one layer's activations, which backward needs at once
    input_bytes: int  # every rank is passed the whole batch
    logit_bytes: int
    untiled_bytes: int  # the most logits that a rank computes at once
    # On one rank, by what is recomputed.
    seconds: Mapping[str, float]
    launches: Mapping[str, int]
    kept_bytes: Mapping[str, int]
    per_shard: bool = False  # whether `rows` are one data shard's, and not the global batch's

    @property
    def layers(self) -> int:
        return len(self.layer_names)

    def rows_of(self, data_shards: int) -> int:
        """Return the batch size of the largest of `data_shards` shards."""
        return self.rows if self.per_shard else -(-self.rows // data_shards)

    def dense_bytes(self, tp: int) -> tuple[float, float]:
        """Return one of `tp` ranks' bytes of non-expert parameters: their total, and the largest one."""
        return (
            sum(self.split_bytes) / tp + sum(self.replicated_bytes),
            max(max(self.split_bytes, default=0) / tp, max(self.replicated_bytes, default=0)),
        )


def profile(
    graph: fx.Graph,
    rows: int,
    tensor: TensorPlan,
    narrowed: Collection[str],
    hardware: Hardware,
    device: torch.device,
) -> StepFigures:
    """Summarize a step's time and memory. `narrowed` are the parameters split over the tensor axis."""
    nodes, dependencies, bases = body(graph), Dependencies.of(graph), memory_bases(graph)
    seconds = {node: compute_seconds(node, hardware) for node in nodes if is_compute(node)}
    kernels = {node for node in seconds if not (hardware.fusion and is_fused_away(node))}
    forward = [node for node in nodes if phase(node) == "forward" and not dependencies.is_weight(node)]
    readers = (node for node in nodes if phase(node) == "backward" and not info(node).port)
    saved = {bases[value] for node in readers for value in node.all_input_nodes}.intersection(forward)
    layered = {node for node in forward if info(node).layer}
    stream = {
        bases[value]
        for node in forward
        for value in node.all_input_nodes
        if value in layered and info(value).layer != info(node).layer and not info(node).port
    }
    products = {node for node in layered if flops(node)}
    again = {"": set(), "matmuls": layered - products, "all": layered}
    kept = {"": saved, "matmuls": saved - layered | stream | products, "all": saved - layered | stream}
    # Logits that are larger than anything in a layer will be computed in tiles.
    largest = max(map(_bytes, layered or forward), default=0)
    held = {node: min(_bytes(node), largest) for node in forward}
    by_layer = Counter[str]()
    for node in saved:
        by_layer[info(node).layer] += held[node]

    params = {name: node for node in placeholders(graph) if (name := parameter_behind(node))}
    grouped = [node.args[1] for node in forward if node.target is GROUPED_MM]
    experts = {name: params[name] for weight in grouped if (name := parameter_under(weight))}  # type: ignore[arg-type]
    dense = {name: _bytes(node) for name, node in params.items() if name not in experts}
    all_bytes, expert_bytes = (sum(map(_bytes, group.values())) for group in (params, experts))
    trained = sum(
        _bytes(node) for node in outputs(graph) if (port := info(node).port) and port.kind == "grad"
    )
    used = sum(min([_bytes(param), *map(_bytes, filter(is_cast, param.users))]) for param in params.values())
    split = sum(time for node, time in seconds.items() if info(node).origin.position in tensor.positions)
    return StepFigures(
        rows=rows,
        tokens=max(
            (shape(node.all_input_nodes[0])[2] for node in forward if node.target is ATTENTION), default=0
        ),
        layer_names=tuple(dict.fromkeys(filter(None, (info(node).layer for node in forward)))),
        expert_names=tuple(experts),
        experts=min((shape(node)[0] for node in experts.values()), default=0),
        expert_bytes=expert_bytes,
        split_bytes=tuple(size for name, size in dense.items() if name in narrowed),
        replicated_bytes=tuple(size for name, size in dense.items() if name not in narrowed),
        trainable_fraction=trained / all_bytes,
        cast_fraction=used / all_bytes,
        tensor_fraction=split / sum(seconds.values()),
        summed_bytes=tensor.summed_bytes,
        stream_bytes=sum(map(_bytes, stream)),
        routed_bytes=sum(_bytes(node) for node in forward if node.target is DISPATCH),
        passing_bytes=max(by_layer.values(), default=0),
        input_bytes=sum(
            _bytes(node) for node in placeholders(graph) if (port := info(node).port) and port.kind == "input"
        ),
        logit_bytes=max(map(logit_bytes, forward), default=0),
        untiled_bytes=limit_bytes(device),
        seconds={
            key: sum(seconds.values()) + sum(seconds.get(node, 0) for node in more)
            for key, more in again.items()
        },
        launches={key: len(kernels) + len(more & kernels) for key, more in again.items()},
        kept_bytes={key: sum(held.get(node, 0) for node in values) for key, values in kept.items()},
    )


def _bytes(node: fx.Node) -> int:
    """Return the bytes of a node's result. A tuple counts as 0, because its elements are counted."""
    return (
        0
        if isinstance(info(node).type, tuple) and not only_renames(node)
        else sum(kind.nbytes for kind in result_types(node) if kind)
    )
