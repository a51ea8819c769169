"""The ops whose arithmetic no formula counts, so that a plan can name them."""

from __future__ import annotations

from torch import fx
from torch.utils.flop_counter import flop_registry

from shardfx.compiler.cost.op_cost import flops, is_compute
from shardfx.compiler.ir.graph import Origin, body, info, op_name
from shardfx.compiler.torch_private import OpOverload

# Any other op of torch's that has a rule and no formula is bound by its memory traffic, which plans count.
_MUCH_ARITHMETIC = ("_trilinear", "_cdist_", "_euclidean_dist", "_fft_")


def of_unknown_cost(graph: fx.Graph) -> list[Origin]:
    """Return the origins of those ops in one rank's graph."""
    return [info(node).origin for node in body(graph) if _is_unknown(node)]


def _is_unknown(node: fx.Node) -> bool:
    op, assignment = node.target, info(node).assignment
    if not isinstance(op, OpOverload) or op.overloadpacket in flop_registry or not is_compute(node):
        return False
    foreign = op.namespace not in ("aten", "shardfx") or (assignment is not None and not assignment.has_rule)
    return (foreign or op_name(node).startswith(_MUCH_ARITHMETIC)) and not flops(node)
