"""The memory that the runtime's transports need for an exchange, beside its operands and results."""

from __future__ import annotations

import math
from collections.abc import Container
from dataclasses import dataclass

from shardfx.compiler.ir.collectives import PACK_BELOW_BYTES, Exchange, TensorSpec


@dataclass(frozen=True)
class Staging:
    nbytes: int  # from the start until the wait has made the results
    copied: Container[int] = ()  # the indices of the operands that are not needed after the start
    late: Container[int] = ()  # those whose results are made only at the wait
    packing_bytes: int = 0  # during the start
    unpacking_bytes: int = 0  # during the wait


def native_staging(what: Exchange) -> Staging:
    kind, count = what.collective.kind, len(what.group)
    if kind in ("send", "recv"):
        return Staging(0)
    flat = set(what.flattened()) if kind != "all_to_all" else set()
    nbytes, copied, late, temporary_bytes = 0, set(flat), set(flat), 0
    for index, tensor_spec in enumerate(what.tensor_specs):
        cut, itemsize = tensor_spec.send or tensor_spec.receive, tensor_spec.dtype.itemsize
        if cut is None:
            nbytes += tensor_spec.nbytes * (index in flat)
        elif tensor_spec.send and tensor_spec.receive:
            for side, staged in ((tensor_spec.send, copied), (tensor_spec.receive, late)):
                if len(what.tensor_specs) > 1 or not side.in_order:
                    nbytes += math.prod(side.view) * itemsize
                    staged.add(index)
        else:
            rows_bytes, padded = count * cut.width * itemsize, bool(tensor_spec.send and cut.view[1] % count)
            rearranged = cut.view[0] > 1 or not cut.chunked or padded
            if index in flat:
                nbytes += rows_bytes + cut.width * itemsize
                temporary_bytes += rows_bytes * rearranged
            elif rearranged:
                nbytes += rows_bytes
                (copied if tensor_spec.send else late).add(index)
    if kind == "reduce_scatter":
        return Staging(nbytes, copied, late, packing_bytes=temporary_bytes)
    return Staging(nbytes, copied, late, unpacking_bytes=temporary_bytes)


def pairwise_staging(what: Exchange) -> Staging:
    # Small results that travel as one message are copied out of it, while it is still alive.
    small = [tensor_spec.nbytes for tensor_spec in what.tensor_specs if tensor_spec.nbytes < PACK_BELOW_BYTES]
    unpacks = len(small) > 1 and what.collective.kind in ("all_reduce", "reduce_scatter")
    nbytes = sum(_pairwise_bytes(tensor_spec, len(what.group)) for tensor_spec in what.tensor_specs)
    return Staging(nbytes, late=what.concatenated(), unpacking_bytes=sum(small) * unpacks)


def _pairwise_bytes(tensor_spec: TensorSpec, count: int) -> int:
    total = 0
    for cut in filter(None, (tensor_spec.send, tensor_spec.receive)):
        replicated_bytes = math.prod(cut.view) * tensor_spec.dtype.itemsize
        small = replicated_bytes < count * PACK_BELOW_BYTES
        if small and tensor_spec.send is None:  # a gather packs its own piece too
            total += replicated_bytes
        elif small or cut.view[0] > 1:
            total += replicated_bytes * (count - 1) // count
    if tensor_spec.send and not tensor_spec.receive:  # each peer's term arrives in a buffer of its own
        total += max(0, count - 2) * tensor_spec.nbytes
    return total
