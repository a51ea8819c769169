"""A graph as a listing, one line a node, and the notation that all reports share."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import fx

from shardfx.compiler.ir.collectives import Collective
from shardfx.compiler.ir.dtypes import dtype_text
from shardfx.compiler.ir.graph import TensorType, body, info, op_name
from shardfx.compiler.ir.layout import REPLICATED, Layout, Shape, Split
from shardfx.compiler.ir.mesh import HALF, MICROBATCH
from shardfx.compiler.ir.sizes import at_hints


def listing(graph: fx.Graph) -> str:
    """For example `mm: f32[8, 64] (dp, _) = mm(x, t)  # layers.0.up_proj, model.py:12`."""
    lines, section, local = [], "", is_local(graph)
    for node in graph.nodes:
        if node.op == "output":
            lines.append(f"return {_argument(node.args[0])}")
            continue
        if node.op != "placeholder" and _section(node) != section:
            section = _section(node)
            lines += ["", f"# {section}"]
        kind, place = value_text(node, local), place_text(node)
        lines.append(f"{node.name}{kind and ': ' + kind} = {_expression(node)}{place and '  # ' + place}")
    return "\n".join(lines) + "\n"


def is_local(graph: fx.Graph) -> bool:
    """Whether the graph's shapes are one rank's. Where no rank communicates, they are also global."""
    return any(info(node).exchange for node in body(graph))


def value_text(node: fx.Node, local: bool) -> str:
    """The node's dtype and shape, and its layout unless it is replicated."""
    node_info = info(node)
    if isinstance(node_info.type, tuple):
        return f"({', '.join(_type_text(kind) if kind else 'None' for kind in node_info.type)})"
    if node_info.type is None:
        return ""
    if node_info.layout == REPLICATED:
        return _type_text(node_info.type)
    return f"{_type_text(node_info.type)} {_layout_text(node_info.layout, node_info.type.shape, local)}"


def line_text(node: fx.Node) -> str:
    origin = info(node).origin
    return f"{os.path.basename(origin.file)}:{origin.line}" if origin.file else ""


def place_text(node: fx.Node) -> str:
    return ", ".join(filter(None, (info(node).origin.module, line_text(node))))


def collective_text(collective: Collective) -> str:
    if collective.peer is not None:
        direction = "to" if collective.kind == "send" else "from"
        return f"{collective.kind} {direction} {collective.axes[0]}={collective.peer}"
    reduction = "" if collective.reduction == "sum" else f" ({collective.reduction})"
    return f"{collective.kind}{reduction} over {', '.join(collective.axes)}"


def bytes_text(count: float) -> str:
    return _scaled(count, 1024, ("B", "KiB", "MiB", "GiB", "TiB"))


def flops_text(count: float) -> str:
    return _scaled(count, 1000, ("FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP", "PFLOP"))


def seconds_text(seconds: float) -> str:
    return _scaled(seconds * 1e6, 1000, ("us", "ms", "s"))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('ch') else 's'}"


def numberless(name: str, count: int = 0) -> str:
    """The pattern for a name in any block: `layers.*.mlp` for `layers.3.mlp`. `count` limits the stars."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name, count=count)


def _scaled(value: float, step: int, units: Sequence[str]) -> str:
    power = 0
    while value >= 999.5 and power < len(units) - 1:
        value, power = value / step, power + 1
    return f"{value:.3g} {units[power]}" if value < 999.5 else f"{value:,.0f} {units[power]}"


def _type_text(kind: TensorType) -> str:
    dtype = re.sub("(?<=f)loat|(?<=i)nt", "", dtype_text(kind.dtype))
    return f"{dtype}[{', '.join(map(str, kind.shape))}]"


def _layout_text(layout: Layout, shape: Shape, local: bool) -> str:
    if local:
        # A shard's shape does not tell the unsplit factors of its dims, so only the axes are shown.
        dims = [
            [axis for split in layout.of_dim(dim) for axis in split.axes if axis not in (MICROBATCH, HALF)]
            for dim in range(len(shape))
        ]
        splits = tuple((dim, Split(tuple(axes), (1,), 1)) for dim, axes in enumerate(dims) if axes)
        layout, shape = replace(layout, splits=splits), (1,) * len(shape)
    return layout.text(shape).removeprefix("() ")


def _section(node: fx.Node) -> str:
    node_info = info(node)
    if node_info.section:
        return f"action {node_info.section}"
    return node_info.phase + (f" of stage {node_info.stage}" if node_info.stage else "")


def _expression(node: fx.Node) -> str:
    node_info = info(node)
    port = f"{node_info.port.kind} {node_info.port.name}" if node_info.port else ""
    if node.op == "placeholder":
        return port
    arguments = [
        *map(_argument, node.args),
        *(f"{key}={_argument(value)}" for key, value in node.kwargs.items()),
    ]
    notes = [
        port and f"as {port}",
        "" if node_info.half is None else f"in half {node_info.half}",
        "" if node_info.overwrites is None else f"into {node.args[node_info.overwrites]}",
        node_info.offloaded and f"offloaded as {node_info.offloaded}",
        collective_text(node_info.collective) if node_info.collective else "",
        f"sending {bytes_text(at_hints(node_info.exchange).sent_bytes)}"
        if node_info.exchange and node.args
        else "",
    ]
    return " ".join([f"{op_name(node)}({', '.join(arguments)})", *filter(None, notes)])


def _argument(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_argument, value))}]"
    return str(value) if isinstance(value, fx.Node | torch.device) else repr(value)
