"""What a node costs: its FLOPs, and an estimate of its time on stated hardware."""

from __future__ import annotations

import math
from collections.abc import Callable

from torch import fx

from shardfx.compiler.cost.hardware import Hardware
from shardfx.compiler.ir import bucket_ops, collectives
from shardfx.compiler.ir.collectives import Exchange
from shardfx.compiler.ir.graph import op_name, operands, result_types, shape, tensor_type
from shardfx.compiler.ir.queries import only_renames


def flops(node: fx.Node) -> int:
    """Multiplies and adds in matmuls, convolutions and attention, as torch's `FlopCounterMode` counts them.

    Like it, this counts all of a causal attention, and nothing for pointwise ops and reductions.
    """
    count = _FLOPS.get(op_name(node).removesuffix("_")) if node.op == "call_function" else None
    return count(node) if count else 0


def _matmul(node: fx.Node) -> int:
    # 2 m k n for each matrix of the batch.
    left, right = map(shape, operands(node)[:2])
    return 2 * math.prod(left) * right[-1]


def _biased_matmul(node: fx.Node) -> int:
    left, right = map(shape, operands(node)[1:3])
    return 2 * math.prod(left) * right[-1]


def _grouped_matmul(node: fx.Node) -> int:
    # Where one operand is ragged, each of its rows or columns meets one matrix of the other.
    left, right = map(shape, operands(node)[:2])
    return 2 * math.prod(left if len(right) == 3 else left[-2:]) * right[-1]


def _window_flops(image: fx.Node, weight: fx.Node, result: tuple[int, ...], transposed: object) -> int:
    # The whole weight is applied once at each position of the result, or of the input if transposed.
    batch, _, *positions = shape(image) if transposed else result
    return 2 * batch * math.prod(positions) * math.prod(shape(weight))


def _convolution(node: fx.Node) -> int:
    image, weight = operands(node)[:2]
    return _window_flops(image, weight, shape(node), node.args[6])


def _convolution_backward(node: fx.Node) -> int:
    # The gradients of the input and of the weight each cost as much as the forward.
    grad, image, weight = operands(node)[:3]
    wanted = node.args[10]
    assert isinstance(wanted, list | tuple)
    return sum(map(bool, wanted[:2])) * _window_flops(image, weight, shape(grad), node.args[7])


def _attention(node: fx.Node) -> int:
    # Two matmuls: the scores q k, and their product with v.
    query, key, value = map(shape, operands(node)[:3])
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


def _attention_backward(node: fx.Node) -> int:
    # Five matmuls: the scores again, and the gradients of q and k; then those of the scores and of v.
    query, key, value = map(shape, operands(node)[1:4])
    return 2 * math.prod(query[:-1]) * key[-2] * (3 * query[-1] + 2 * value[-1])


_FLOPS: dict[str, Callable[[fx.Node], int]] = {
    "mm": _matmul,
    "bmm": _matmul,
    "_scaled_mm": _matmul,
    "addmm": _biased_matmul,
    "baddbmm": _biased_matmul,
    "_grouped_mm": _grouped_matmul,
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
    "attention": _attention,
    "attention_backward": _attention_backward,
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
    """max(FLOPs / rate, bytes read and written / memory bandwidth)"""
    if not is_compute(node):
        return 0.0
    types = [kind for value in (node, *node.all_input_nodes) for kind in result_types(value) if kind]
    seconds = sum(kind.nbytes for kind in types) / (hardware.memory_gb_per_s * 1e9)
    if count := flops(node):
        narrow = tensor_type(operands(node)[1]).dtype.itemsize < 4
        seconds = max(seconds, count / ((hardware.tflops if narrow else hardware.fp32_tflops) * 1e12))
    return seconds


def exchange_seconds(what: Exchange, hardware: Hardware) -> float:
    """hops * latency + bytes sent / bandwidth, with the hops of a tree and the bytes of a ring."""
    hosts = {rank // hardware.ranks_per_host for rank in (what.group[0], what.group[-1])}
    gb_per_s = hardware.link_gb_per_s if len(hosts) == 1 else hardware.network_gb_per_s
    hops = math.ceil(math.log2(len(what.group))) * (2 if what.collective.kind == "all_reduce" else 1)
    return hops * hardware.latency_us * 1e-6 + what.sent_bytes / (gb_per_s * 1e9)
