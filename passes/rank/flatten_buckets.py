"""Give each bucket of gradients that is all-reduced one flat buffer, and write the gradients into it.

Needs a localized graph. A product is computed in its slot, a sum over microbatches is
kept in it, and both are reduced and handed to the user there. Any other gradient is copied in once.
While gradients accumulate under `no_sync`, the buffer is that of `.grad`, and the same calls add to it.

    g = mm(a, b); h = start(g, ...); g, ... = wait(h)
    =>   g = mm_into(slot(bucket), a, b); h = start(fill(bucket, g, ...)); g = slot(wait(h)), ...
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import fx

from shardfx.compiler.ir import bucket_ops, collectives
from shardfx.compiler.ir.accumulators import accumulate, mm_into
from shardfx.compiler.ir.build import call_beside, replace_node
from shardfx.compiler.ir.collectives import Exchange, TensorSpec
from shardfx.compiler.ir.graph import TensorType, call, info, operands, section, shape, tensor_type, update
from shardfx.compiler.ir.queries import is_cast, results_of
from shardfx.compiler.ops.grouped import outer_into

aten = torch.ops.aten
_ALIGNMENT_BYTES = 256
# These give their result the memory of their first operand, if nothing else reads it.
_CARRIERS = (aten.reshape.default, aten.addmm.default, aten.add.Tensor, accumulate, mm_into, outer_into)


def flatten_buckets(graph: fx.Graph, device: torch.device, same_ops: bool) -> None:
    """Give each all-reduce of several gradients one flat buffer.

    What is sent depends on the exchange alone, since the ranks of a group need not have the same ops.
    """
    for start in graph.find_nodes(op="call_function", target=collectives.start):
        planned = info(start).exchange
        assert planned
        collective = planned.collective
        if (collective.kind, collective.role) == ("all_reduce", "gradient") and len(planned.tensor_specs) > 1:
            _flatten(start, planned, device, same_ops)


def _flatten(start: fx.Node, planned: Exchange, device: torch.device, same_ops: bool) -> None:
    graph, offsets = start.graph, bucket_offsets(planned.tensor_specs)
    numel = sum(math.prod(tensor_spec.shape) for tensor_spec in planned.tensor_specs)
    kind = TensorType((numel,), planned.tensor_specs[0].dtype)
    # Without `same_ops` nothing overwrites, so a slot would only be read.
    products = {
        product: offset
        for value, offset in zip(operands(start), offsets, strict=True)
        if same_ops and (product := _product_behind(value))
    }
    first = min(products, default=start)
    microbatch = min(section(node).microbatches[0] for node in (start, *products))
    # No call binds an empty list of parameters.
    params = planned.collective.params if _can_accumulate(start, products) else ()
    earlier, accumulates = bucket_ops.Earlier(params), bucket_ops.Accumulates(params)
    with graph.inserting_before(first):
        bucket = call_beside(first, kind, bucket_ops.empty, numel, earlier, dtype=kind.dtype, device=device)
    update(bucket, section=section(first)._replace(microbatches=range(microbatch, microbatch + 1)))
    for product, offset in products.items():
        with graph.inserting_before(product):
            written = _slot(bucket, offset, product)
            if product.target is aten.mm.default:
                written = call(graph, mm_into, (written, *product.args, accumulates), info(product))
        replace_node(product, written)
    values = operands(start)
    with graph.inserting_before(start):
        terms, totals = list(map(_uncast, values)), list(products.values())
        start.args = (call_beside(start, kind, bucket_ops.fill, bucket, terms, offsets, accumulates, totals),)
    update(start, exchange=replace(planned, tensor_specs=(TensorSpec(kind.shape, kind.dtype),)))
    for value in dict.fromkeys(values):
        if not value.users:
            graph.erase_node(value)

    (wait,) = start.users
    results = results_of(wait)
    update(wait, type=(kind,))
    with graph.inserting_after(wait):
        reduced = call_beside(wait, kind, operator.getitem, wait, 0)
    for index, result in results:
        with graph.inserting_before(result):
            slot = _slot(reduced, offsets[index], result)
        replace_node(result, slot)


def bucket_offsets(tensor_specs: tuple[TensorSpec, ...]) -> list[int]:
    """Return each tensor's offset. Odd sizes go last, so that the others are aligned without padding."""
    alignments = [math.gcd(tensor_spec.nbytes, _ALIGNMENT_BYTES) for tensor_spec in tensor_specs]
    offsets, end = [0] * len(tensor_specs), 0
    for index in sorted(range(len(tensor_specs)), key=lambda index: -alignments[index]):
        offsets[index], end = end, end + math.prod(tensor_specs[index].shape)
    return offsets


def _product_behind(value: fx.Node) -> fx.Node | None:
    """The matmul or the total whose memory becomes the value's, if nothing else reads it on the way."""
    nbytes, dtype = tensor_type(value).nbytes, tensor_type(value).dtype
    while len(value.users) == 1 and (tensor_type(value).nbytes, tensor_type(value).dtype) == (nbytes, dtype):
        if value.target in (aten.mm.default, aten.empty.memory_format):
            return value
        if value.target not in _CARRIERS or not isinstance(value.args[0], fx.Node):
            break
        value = value.args[0]
    return None


def _can_accumulate(start: fx.Node, products: Iterable[fx.Node]) -> bool:
    """Whether what is added to each product ends up in its parameter's gradient, once and unscaled."""

    def is_carried_once(value: fx.Node) -> bool:
        (user,) = value.users
        return not user.kwargs and user.args.count(value) == 1 and (user is start or is_carried_once(user))

    return all(product.target is aten.mm.default and is_carried_once(product) for product in products)


def _uncast(value: fx.Node) -> fx.Node:
    """The copy into the bucket can do a cast on its way."""
    return value.all_input_nodes[0] if is_cast(value) and len(value.users) == 1 else value


def _slot(bucket: fx.Node, offset: int, like: fx.Node) -> fx.Node:
    sizes = shape(like)
    stride = tuple(math.prod(max(size, 1) for size in sizes[dim + 1 :]) for dim in range(len(sizes)))
    node_info = info(like).but(type=TensorType(sizes, tensor_type(bucket).dtype))
    return call(bucket.graph, bucket_ops.slot, (bucket, sizes, stride, offset), node_info)
