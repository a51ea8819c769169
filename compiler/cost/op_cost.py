"""What a node costs: its FLOPs, and an estimate of its time on stated hardware."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, fx
from torch.utils.flop_counter import flop_registry

from shardfx.compiler.cost.hardware import Hardware
from shardfx.compiler.ir import bucket_ops, collectives
from shardfx.compiler.ir.accumulators import mm_into
from shardfx.compiler.ir.collectives import Exchange
from shardfx.compiler.ir.graph import (
    TensorType,
    argument,
    body,
    info,
    op_name,
    operands,
    phase,
    result_types,
    shape,
    tensor_type,
)
from shardfx.compiler.ir.mesh import Mesh
from shardfx.compiler.ir.program import CallBlock, FusedKernel, Program
from shardfx.compiler.ir.queries import only_renames
from shardfx.compiler.ir.sizes import at_hints, hint
from shardfx.compiler.ops import DECOMPOSITIONS, grouped, head
from shardfx.compiler.ops.attention import ATTENTION, ATTENTION_BACKWARD
from shardfx.compiler.torch_private import OpOverload

_Cost = TypeVar("_Cost", int, float)
# Packing an exchange, NCCL's launch, its events and the wait take the host as long as this many ops.
OPS_PER_EXCHANGE = 12


def flops(node: fx.Node, type_of: Callable[[fx.Node], object] = lambda value: info(value).type) -> int:
    """Return the node's FLOPs, by the formulas of `FlopCounterMode` and any that users register there.

    Like that mode, this counts all of a causal attention, and nothing for pointwise ops and reductions.
    """
    if isinstance(node.target, FusedKernel):
        return node.target.flops
    op = getattr(node.target, "overloadpacket", node.target)
    if op not in flop_registry and op not in _FORMULAS:
        return 0
    given: Any = node.args, tuple(node.kwargs.items())
    arguments = fx.map_arg(given, type_of)  # type: ignore[arg-type]
    return _count(op, *at_hints((arguments, info(node).type)))


@functools.lru_cache(maxsize=4096)
def _count(op: Any, arguments: Any, result: Any) -> int:
    def placeholder(value: Any) -> Any:
        is_tensor = isinstance(value, TensorType)
        return torch.empty(value.shape, dtype=value.dtype, device="meta") if is_tensor else value

    (args, kwargs), out = fx.node.map_aggregate((arguments, result), placeholder)
    return int((flop_registry.get(op) or _FORMULAS[op])(*args, **dict(kwargs), out_val=out))


def _grouped_matmul(left: Tensor, right: Tensor, *args: Any, **kwargs: Any) -> int:
    # Where one operand is ragged, each of its rows or columns meets one matrix of the other.
    return 2 * math.prod(left.shape if right.dim() == 3 else left.shape[-2:]) * right.shape[-1]


def _attention(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> int:
    # Two matmuls: the scores q k, and their product with v.
    return 2 * math.prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1])


def _attention_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> int:
    # Five matmuls: the scores again, and the gradients of q and k; then those of the scores and of v.
    return 2 * math.prod(query.shape[:-1]) * key.shape[-2] * (3 * query.shape[-1] + 2 * value.shape[-1])


# For the ops that torch has no formula for.
_FORMULAS: dict[Any, Callable[..., int]] = {
    mm_into: lambda total, left, right, *args, **kwargs: 2 * math.prod(left.shape) * right.shape[1],
    torch.ops.aten._grouped_mm: _grouped_matmul,
    grouped.GROUPED_MM.overloadpacket: grouped.matmul_flops,
    grouped.GROUPED_OUTER.overloadpacket: grouped.outer_flops,
    grouped.outer_into: lambda total, *args, **kwargs: grouped.outer_flops(*args[:4]),
    head.HEAD.overloadpacket: head.forward_flops,
    head.HEAD_BACKWARD.overloadpacket: head.backward_flops,
    ATTENTION.overloadpacket: _attention,
    ATTENTION_BACKWARD.overloadpacket: _attention_backward,
}


def is_compute(node: fx.Node) -> bool:
    """Whether the node runs a kernel on this rank. Most of a bucket is filled by the ops that write it."""
    return (
        node.op == "call_function"
        and node.target not in (*collectives.COMMUNICATION, bucket_ops.fill)
        and op_name(node) != "empty"
        and not only_renames(node)
    )


def compute_seconds(node: fx.Node, hardware: Hardware) -> float:
    """launch + hypot(FLOPs / rate, bytes read and written / memory bandwidth)

    That is a roofline with a round knee: the smaller or thinner a matmul, the less of the rate it gets.
    A CPU also packs a matmul's operands first, which no arithmetic hides.
    """
    if not is_compute(node):
        return 0.0
    moved_bytes, launches = sum(map(_result_bytes, (node, *node.all_input_nodes))), 1.0
    if hardware.fusion and _fuses(node):
        stored = not is_fused_away(node)
        least_bytes = sum(_fused_read(value, node) for value in node.all_input_nodes)
        least_bytes += stored * _result_bytes(node)
        moved_bytes += round(hardware.fusion * (least_bytes - moved_bytes))
        launches -= hardware.fusion * (not stored)
    seconds = traffic = moved_bytes / (hardware.memory_gb_per_s * 1e9)
    if count := flops(node):
        seconds = math.hypot(arithmetic_seconds(node, count, hardware), traffic) + hardware.packing * traffic
    return launches * hardware.launch_us * 1e-6 + seconds


def arithmetic_seconds(node: fx.Node, flop_count: int, hardware: Hardware) -> float:
    """Return the time that the node's FLOPs take. A score's softmax costs the same in any size of head."""
    narrow = tensor_type(operands(node)[:2][-1]).dtype.itemsize < 4
    seconds = flop_count / ((hardware.tflops if narrow else hardware.fp32_tflops) * 1e12)
    if node.target not in (ATTENTION, ATTENTION_BACKWARD):
        return seconds
    head_size: int = hint(shape(argument(node, "query"))[-1])
    return seconds * _unmasked_fraction(node) * (1 + hardware.softmax / head_size) / hardware.attention


def dispatch_seconds(node: fx.Node, hardware: Hardware) -> float:
    """Return the host's time to issue the op. The device does other work meanwhile, if it has any queued."""
    if not is_compute(node):
        return 0.0
    return hardware.dispatch_us * 1e-6 * (1 - (hardware.fusion and hardware.fusion * is_fused_away(node)))


def is_fused_away(node: fx.Node) -> bool:
    """Whether Inductor would compute the value inside its readers' kernels, and never write it."""
    return _fuses(node) and all(_fuses(user) and phase(user) == phase(node) for user in _readers(node))


def _result_bytes(node: fx.Node) -> int:
    return sum(kind.nbytes for kind in result_types(node) if kind)


def _fuses(node: fx.Node) -> bool:
    """Whether Inductor would write the op's kernel, and so could join it to its neighbours."""
    is_ours = isinstance(node.target, OpOverload) and node.target.namespace != "aten"
    return is_compute(node) and not flops(node) and not (is_ours and node.target not in DECOMPOSITIONS)


def _readers(value: fx.Node) -> list[fx.Node]:
    return [node for user in value.users for node in (_readers(user) if only_renames(user) else [user])]


def _fused_read(value: fx.Node, reader: fx.Node) -> float:
    """Return the reader's share of a fused kernel's one read of the value, or 0 if that kernel makes it."""
    source = value
    while source.op == "call_function" and only_renames(source):
        source = source.all_input_nodes[0]
    if _fuses(source) and phase(source) == phase(reader):
        return 0.0
    sharing = sum(_fuses(other) and phase(other) == phase(reader) for other in _readers(source))
    return min(_result_bytes(value), _result_bytes(source)) / max(sharing, 1)


def _unmasked_fraction(node: fx.Node) -> float:
    """Return the fraction of scores that a kernel computes. It skips what a window or causality hides."""
    queries, keys = (hint(shape(argument(node, name))[2]) for name in ("query", "key"))
    behind, ahead = (
        keys + queries if reach is None else hint(reach)
        for reach in (argument(node, "behind"), argument(node, "ahead"))
    )
    # The middle query stands for all.
    return float(max(0, min(keys, queries / 2 + ahead + 0.5) - max(0, queries / 2 - behind - 0.5)) / keys)


def straddles(block: int, world_size: int, host: int) -> bool:
    """Whether blocks of so many ranks would fit a host, but some of them lie on two."""
    return block < host < world_size and host % block != 0


def exchange_seconds(what: Exchange, hardware: Hardware, mesh: Mesh | None = None) -> float:
    """Return the exchange's time. With `mesh`, take the slowest group over its axes, which all wait for."""
    if what.is_copy:
        return what.copied_bytes / (hardware.host_link_gb_per_s * 1e9)
    group, kind = what.group, what.collective.kind
    first = what.rank - what.rank % hardware.ranks_per_host
    in_host = bisect.bisect_left(group, first + hardware.ranks_per_host) - bisect.bisect_left(group, first)
    if mesh and in_host == len(group) > 1:
        block = mesh.size(*itertools.dropwhile(lambda axis: axis not in what.collective.axes, mesh.axes))
        in_host = 1 if straddles(block, mesh.world_size, hardware.ranks_per_host) else in_host
    world_size = mesh.world_size if mesh else len(group)
    return collective_seconds(kind, hint(what.sent_bytes), len(group), in_host, hardware, world_size)


def collective_seconds(
    kind: str, sent_bytes: float, size: int, in_host: int, hardware: Hardware, world_size: int
) -> float:
    """Return the time of a collective of `size` ranks, of which `in_host` are on this rank's host."""
    latency_us = _hops(kind, size) * hardware.latency_us
    if in_host < size:
        latency_us += _hops(kind, math.ceil(size / in_host)) * hardware.network_latency_us
        in_host = 1 if kind == "all_to_all" else in_host
    return latency_us * 1e-6 + sent_bytes / bytes_per_second(size, in_host, hardware, world_size)


def bytes_per_second(size: int, in_host: int, hardware: Hardware, world_size: int) -> float:
    """Return the bandwidth of a ring or a tree. Between hosts, it has the network of all its ranks on one.

    It runs at the pace of its slowest link, and the more hosts a job has, the more flows share a link.
    """
    doublings = math.log2(max(1, world_size / hardware.ranks_per_host / 2))
    network_gb_per_s = in_host * hardware.network_gb_per_s / (1 + hardware.congestion * doublings)
    return 1e9 * min(hardware.link_gb_per_s, network_gb_per_s if in_host < size else math.inf)


def _hops(kind: str, members: int) -> int:
    """Return the length of a collective's longest path through so many ranks, or hosts."""
    # NCCL reduces along trees where rings would be slow, but gathers and scatters only in rings.
    return {"all_reduce": 2 * math.ceil(math.log2(members)), "all_to_all": 1}.get(kind, members - 1)


def packing_seconds(what: Exchange, hardware: Hardware) -> float:
    """Return a CPU's time to copy the pieces of the tensors that are split, in about four calls for each."""
    cuts = [(cut, spec.dtype) for spec in what.tensor_specs if (cut := spec.send or spec.receive)]
    copied_bytes = sum(hint(math.prod(cut.view)) * dtype.itemsize for cut, dtype in cuts)
    seconds = 2 * copied_bytes / (hardware.memory_gb_per_s * 1e9) + 4 * len(cuts) * hardware.launch_us * 1e-6
    return hardware.packing * seconds


def by_block(program: Program, cost: Callable[[fx.Node], _Cost]) -> list[_Cost | int]:
    """Return the cost of one call of each block."""
    return [sum(map(cost, body(block))) for block in program.blocks]


def total(program: Program, cost: Callable[[fx.Node], _Cost]) -> _Cost | int:
    costs = by_block(program, cost)
    return sum(costs[call.block] for call in program.code if isinstance(call, CallBlock))
