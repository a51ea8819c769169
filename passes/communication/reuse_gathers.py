"""Drop a gather of a weight that has only just been gathered.

Needs a scheduled graph. The weight that forward uses last is the first that backward needs, and prefetching
would fetch it a second time while the first copy is still alive. The same holds for a far smaller weight just
before it, such as the final norm's.

    w1 = all_gather(w); y = mm(x, w1); ...; w2 = all_gather(w); dx = mm(dy, w2)   =>   ...; dx = mm(dy, w1)
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable

from torch import fx

from shardfx.compiler.ir import markers
from shardfx.compiler.ir.graph import body, info, remove_dead, section, tensor_type
from shardfx.compiler.ir.queries import collective_of
from shardfx.passes.communication.bucket import is_negligible

# Other weights of up to 1 / this of its size may come in between, like a bias or a norm's.
_SMALL_DIVISOR = 16


def reuse_gathers(graph: fx.Graph) -> None:
    gathered = Counter[tuple[str, ...]]()  # bytes so far, by parameter
    total = 0
    latest: dict[Hashable, tuple[fx.Node, int]] = {}  # each gather, and the other weights' bytes up to it
    kept: list[fx.Node] = []
    dropped = False
    for node in body(graph):
        if node.target is not markers.communicate or collective_of(node).role != "weight":
            continue
        params, kind, when = collective_of(node).params, tensor_type(node), section(node)
        key = params, info(node).layout, kind.dtype, when.task, when.microbatches
        others = total - gathered[params]
        earlier, others_then = latest.get(key, (None, 0))
        if earlier and (
            (others - others_then) * _SMALL_DIVISOR <= kind.nbytes
            or (earlier in kept[-2:] and is_negligible(kind.nbytes, tensor_type(kept[-1]).nbytes))
        ):
            node.replace_all_uses_with(earlier)
            dropped = True
        else:
            latest[key] = node, others
            kept.append(node)
        gathered[params] += kind.nbytes
        total += kind.nbytes
    if dropped:
        remove_dead(graph)
