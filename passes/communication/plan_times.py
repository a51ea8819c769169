"""Rough times of the nodes of a graph that is not localized yet, on the rank with the largest shards.

They depend on nothing that differs between ranks, so all ranks make the same choices from them.
"""

from __future__ import annotations

import bisect
import math
from dataclasses import dataclass

from torch import fx

from shardfx.compiler.cost.hardware import Hardware
from shardfx.compiler.cost.op_cost import arithmetic_seconds, collective_seconds, flops, is_compute
from shardfx.compiler.ir import markers
from shardfx.compiler.ir.collectives import Collective
from shardfx.compiler.ir.graph import TensorType, info, tensor_type
from shardfx.compiler.ir.mesh import HALF, MICROBATCH, Mesh

# Of the memory traffic of ops other than matmuls, the part that fusing them saves.
_FUSED_AWAY = 0.75


def shard_type(value: fx.Node) -> TensorType:
    kind = tensor_type(value)
    return TensorType(info(value).layout.largest_shape(kind.shape), kind.dtype)


def shard_bytes(node: fx.Node) -> int:
    """Return the size of a node's result, or of all its results."""
    if isinstance(info(node).type, TensorType):
        return shard_type(node).nbytes
    return sum(map(shard_bytes, node.users))


@dataclass(frozen=True)
class Times:
    mesh: Mesh
    hardware: Hardware

    def traffic(self, moved_bytes: float) -> float:
        return moved_bytes / (self.hardware.memory_gb_per_s * 1e9)

    def compute(self, node: fx.Node) -> float:
        hardware = self.hardware
        if not is_compute(node) or node.target in (markers.communicate, markers.shard):
            return 0.0
        traffic = self.traffic(sum(map(shard_bytes, (node, *node.all_input_nodes))))
        if not (count := flops(node, shard_type)):
            return (hardware.launch_us * 1e-6 + traffic) * (1 - _FUSED_AWAY * hardware.fusion)
        return hardware.launch_us * 1e-6 + math.hypot(arithmetic_seconds(node, count, hardware), traffic)

    def transfer(self, collective: Collective, nbytes: float) -> float:
        """Return the time of a collective whose `carried_bytes` are `nbytes`."""
        group = self.mesh.group(collective.axes, 0)
        size, in_host = len(group), bisect.bisect_left(group, self.hardware.ranks_per_host)
        sent_bytes = nbytes * (size - 1) / size * (2 if collective.kind == "all_reduce" else 1)
        ranks = self.mesh.size(*(axis for axis in self.mesh.axes if axis not in (HALF, MICROBATCH)))
        return collective_seconds(collective.kind, sent_bytes, size, in_host, self.hardware, ranks)


def carried_bytes(node: fx.Node) -> int:
    """Return the size of a collective's operand or of its result, whichever is larger."""
    return max(shard_bytes(node), shard_bytes(node.all_input_nodes[0]))
