"""Ops that only CUDA has kernels for. A trace for the CPU has smaller ops in their place."""

from __future__ import annotations

from dataclasses import replace

from torch import fx

from shardfx.compiler.ir.rule import Rule
from shardfx.compiler.rules.builders import alike, aten, compacting
from shardfx.compiler.rules.norms import layer_norm
from shardfx.compiler.rules.table import expansion, rule
from shardfx.compiler.torch_private import decomposition

CELLS = (
    aten._thnn_fused_lstm_cell.default,
    aten._thnn_fused_lstm_cell_backward_impl.default,
    aten._thnn_fused_gru_cell.default,
    aten._thnn_fused_gru_cell_backward.default,
)
RMS_NORMS = (aten._fused_rms_norm.default, aten._fused_rms_norm_backward.default)


@rule(*CELLS)
def recurrent_cell(node: fx.Node) -> Rule:
    """Biases have no dim for the rows, so their gradients are sums over them."""
    return alike(node, ["row", None])


@rule(*RMS_NORMS)
def rms_norm(node: fx.Node) -> Rule:
    backward = node.target is aten._fused_rms_norm_backward.default
    return replace(layer_norm(node), local=compacting("rstd") if backward else None)


for _op in RMS_NORMS:
    expansion(_op)(decomposition(_op))
