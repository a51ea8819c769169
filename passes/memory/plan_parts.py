"""Measure what each layer holds on one rank, when it holds that, and what recomputing it would take."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, fx

from shardfx.compiler.cost.hardware import Hardware
from shardfx.compiler.cost.op_cost import compute_seconds, exchange_seconds, flops
from shardfx.compiler.ir.graph import (
    Origin,
    body,
    info,
    is_getitem,
    phase,
    placeholders,
    section,
    tensor_type,
)
from shardfx.compiler.ir.program import CallBlock, Program
from shardfx.compiler.ir.queries import parameter_behind
from shardfx.passes.memory.insert_copies import Timeline
from shardfx.passes.memory.mark_offloaded import aliases_of, saved_for_backward, weights_of


@dataclass
class Part:
    """A layer, or a parameter outside all layers. What the spec offloads already is not counted."""

    is_layer: bool
    modules: set[str] = field(default_factory=set)  # that use the parameter
    parameter_bytes: int = 0
    gradient_bytes: int = 0
    # For one microbatch. The lists are for recomputing nothing, all but the matmuls, and everything.
    forward_seconds: float = 0.0
    kept_bytes: list[int] = field(default_factory=lambda: [0])
    recompute_seconds: list[float] = field(default_factory=lambda: [0.0])


class Lifetimes(NamedTuple):
    """How many times each of a part's tensors is on the device, during each instruction of a program."""

    activations: Tensor
    gradient: Tensor
    # The same if they are offloaded.
    moving_activations: Tensor
    moving_gradient: Tensor
    moving_parameter: Tensor


def measure_parts(program: Program, hardware: Hardware, recomputed: Collection[str]) -> dict[str, Part]:
    """Return a program's parts by name. `recomputed` are the modules that the spec recomputes already."""
    graph, parts = program.graph, dict[str, Part]()
    for node in body(graph):
        if (layer := info(node).layer) and phase(node) == "forward" and 0 in section(node).microbatches:
            parts.setdefault(layer, Part(True)).forward_seconds += compute_seconds(node, hardware)
    layers, trained = set(parts), {port.name for port in program.outputs if port.kind == "grad"}
    for node in placeholders(graph):
        if (name := parameter_behind(node)) and not info(node).offloaded:
            part = parts.setdefault(Origin(modules=(name,)).within(layers) or name, Part(False))
            part.modules.update(info(user).origin.module for user in node.users)
            part.parameter_bytes += tensor_type(node).nbytes
            part.gradient_bytes += tensor_type(node).nbytes * (name in trained)

    aliases, weights, saved = aliases_of(graph), weights_of(graph), defaultdict(set)
    bases = {node: base for base, nodes in aliases.items() for node in nodes}
    reading_layers = Counter[fx.Node]()
    for base, readers in saved_for_backward(aliases, weights):
        if 0 in section(base).microbatches:
            for layer in {info(reader).layer for reader in readers}:
                saved[layer].add(base)
                reading_layers[base] += 1
    for layer in layers:
        part, is_recomputed = parts[layer], Origin(modules=(layer,)).within(recomputed)
        part.kept_bytes, part.recompute_seconds = [], []
        for level in range(1 if is_recomputed else 3):
            kept, again = _recomputing(saved[layer], layer if level else None, level == 1, bases, weights)
            # What many layers read, such as a mask, stays whatever one of them does.
            own = (node for node in kept if reading_layers[node] <= 2 and not info(node).offloaded)
            part.kept_bytes.append(sum(tensor_type(node).nbytes for node in own))
            part.recompute_seconds.append(sum(_seconds(node, hardware) for node in again))
    return parts


def _recomputing(
    saved: set[fx.Node],
    layer: str | None,
    keeps_matmuls: bool,
    bases: Mapping[fx.Node, fx.Node],
    weights: set[fx.Node],
) -> tuple[list[fx.Node], list[fx.Node]]:
    """Return what would be kept, and what would run again, to have `saved` in backward."""
    kept, again, seen, stack = [], [], set(saved), list(saved)
    while stack:
        node = stack.pop()
        is_matmul = flops(node.all_input_nodes[0] if is_getitem(node) else node)
        if node in bases and (info(node).layer != layer or (keeps_matmuls and is_matmul)):
            kept.append(node)
            continue
        again.append(node)
        inputs = {bases.get(value, value) for value in node.all_input_nodes} - seen
        seen |= inputs
        stack += (value for value in inputs if value.op != "placeholder" and value not in weights)
    return kept, sorted(again)


def _seconds(node: fx.Node, hardware: Hardware) -> float:
    exchange = info(node).exchange
    return exchange_seconds(exchange, hardware) if exchange else compute_seconds(node, hardware)


def lifetimes(program: Program, parts: Mapping[str, Part]) -> dict[str, Lifetimes]:
    timeline, layers = Timeline(program, None), {name for name, part in parts.items() if part.is_layer}
    users = defaultdict(list)
    for name, part in parts.items():
        if not part.is_layer:
            for module in part.modules:
                users[module].append(name)
    places = defaultdict(list)
    for place, call in enumerate(program.code):
        if isinstance(call, CallBlock) and call.action.kind in ("F", "B", "W"):
            layer, modules = call.origins[0].within(layers), {origin.module for origin in call.origins}
            for name in {layer} if layer else {name for module in modules for name in users[module]}:
                places[name].append(place)
    return {name: _lifetimes(program, timeline, places[name]) for name in parts}


def _lifetimes(program: Program, timeline: Timeline, places: list[int]) -> Lifetimes:
    counts = Lifetimes(*torch.zeros(5, len(program.code), dtype=torch.float64, device="cpu"))
    # Casts of weights and of gradients run a layer away from the compute that they serve.
    places = [place for place in places if timeline.work[place + 1] > timeline.work[place]] or places
    forward_ends, backward_starts = dict[int, int](), dict[int, int]()
    for place in places:
        action = program.code[place].action
        counts.moving_parameter[timeline.before(place) : place + 1] = 1
        if action.kind == "F":
            forward_ends[action.microbatch] = place + 1
        else:
            backward_starts.setdefault(action.microbatch, place)
            counts.moving_gradient[place : timeline.after(place + 1)] = 1
    for microbatch, end in backward_starts.items():
        start = forward_ends.get(microbatch, end)
        counts.gradient[end:] = 1
        counts.activations[start:end] += 1
        counts.moving_activations[start:end] += 1
        if timeline.work[leaves := timeline.after(start)] < timeline.work[returns := timeline.before(end)]:
            counts.moving_activations[leaves:returns] -= 1
    return counts
