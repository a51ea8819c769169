"""The memory that the runtime's transports need for an exchange, beside its operands and results."""

from __future__ import annotations

import math
from collections.abc import Container
from dataclasses import dataclass

from shardfx.compiler.ir.collectives import PACK_BELOW_BYTES, Exchange, Parcel


@dataclass(frozen=True)
class Staging:
    nbytes: int  # from the start until the wait has made the results
    copied: Container[int] = ()  # the parcels whose operands are not needed after the start
    late: Container[int] = ()  # those whose results are made only at the wait
    packing_bytes: int = 0  # during the start
    unpacking_bytes: int = 0  # during the wait


def native_staging(what: Exchange) -> Staging:
    kind, count = what.collective.kind, len(what.group)
    if kind in ("send", "recv"):
        return Staging(0)
    flat = set(what.flattened()) if kind != "all_to_all" else set()
    nbytes, copied, late, temporary_bytes = 0, set(flat), set(flat), 0
    for index, parcel in enumerate(what.parcels):
        cut, itemsize = parcel.send or parcel.receive, parcel.dtype.itemsize
        if cut is None:
            nbytes += parcel.nbytes * (index in flat)
        elif parcel.send and parcel.receive:
            for side, staged in ((parcel.send, copied), (parcel.receive, late)):
                if len(what.parcels) > 1 or not side.in_order:
                    nbytes += math.prod(side.view) * itemsize
                    staged.add(index)
        else:
            rows_bytes, padded = count * cut.width * itemsize, bool(parcel.send and cut.view[1] % count)
            rearranged = cut.view[0] > 1 or not cut.chunked or padded
            if index in flat:
                nbytes += rows_bytes + cut.width * itemsize
                temporary_bytes += rows_bytes * rearranged
            elif rearranged:
                nbytes += rows_bytes
                (copied if parcel.send else late).add(index)
    if kind == "reduce_scatter":
        return Staging(nbytes, copied, late, packing_bytes=temporary_bytes)
    return Staging(nbytes, copied, late, unpacking_bytes=temporary_bytes)


def pairwise_staging(what: Exchange) -> Staging:
    # Small results that travel as one message are copied out of it, while it is still alive.
    small = [parcel.nbytes for parcel in what.parcels if parcel.nbytes < PACK_BELOW_BYTES]
    unpacks = len(small) > 1 and what.collective.kind in ("all_reduce", "reduce_scatter")
    nbytes = sum(_pairwise_bytes(parcel, len(what.group)) for parcel in what.parcels)
    return Staging(nbytes, unpacking_bytes=sum(small) * unpacks)


def _pairwise_bytes(parcel: Parcel, count: int) -> int:
    total = 0
    for cut in filter(None, (parcel.send, parcel.receive)):
        whole_bytes = math.prod(cut.view) * parcel.dtype.itemsize
        small = whole_bytes < count * PACK_BELOW_BYTES
        if small and parcel.send is None:  # a gather packs its own piece too
            total += whole_bytes
        elif small or cut.view[0] > 1:
            total += whole_bytes * (count - 1) // count
    if parcel.send and not parcel.receive:  # each peer's term arrives in a buffer of its own
        total += max(0, count - 2) * parcel.nbytes
    return total
