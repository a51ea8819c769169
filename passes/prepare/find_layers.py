"""Find the model's layers: the repeated modules by which buckets, overlap and compiled blocks are cut.

Leaves a `layer` on every node inside one. A layer is the outermost module that is numbered or has a sibling
of the same structure, unless it is itself only a stack of equal layers.

    model.layers.3.mlp.up  =>  model.layers.3          Sequential(embed, Sequential(a, b))  =>  0, 1.0, 1.1
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field

from torch import fx

from shardfx.compiler.ir.graph import body, info, update

# A module is a stack if layers inside it have this fraction of its nodes.
_STACK_FRACTION = 0.9


def find_layers(graph: fx.Graph) -> None:
    nodes = body(graph)
    stacks = Counter(info(node).origin.modules for node in nodes)
    layers = plan_layers({stack[-1]: count for stack, count in stacks.items() if stack})
    layer_of: dict[tuple[str, ...], str] = {}
    for node in nodes:
        origin = info(node).origin
        if origin.modules not in layer_of:
            layer_of[origin.modules] = origin.within(layers) or ""
        update(node, layer=layer_of[origin.modules])


def plan_layers(node_counts: Mapping[str, int]) -> set[str]:
    """The layers, given how many nodes each module has outside its children."""
    root = _Module("")
    for name, count in node_counts.items():
        module = root
        for segment in name.split("."):
            module = module.children.setdefault(segment, _Module(f"{module.name}.{segment}".lstrip(".")))
            module.node_count += count
    return {layer.name for layer in root.layers()}


@dataclass
class _Module:
    name: str
    node_count: int = 0
    children: dict[str, _Module] = field(default_factory=dict)

    @functools.cached_property
    def structure(self) -> Hashable:
        return frozenset((key, child.structure) for key, child in self.children.items())

    def layers(self) -> Iterator[_Module]:
        twins = Counter(child.structure for child in self.children.values())
        for key, child in self.children.items():
            repeats = key.isdigit() or (child.children and (twins[child.structure] > 1 or key[-1:].isdigit()))
            inner = list(child.layers())
            yield from [child] if repeats and not child.is_stack_of(inner) else inner

    def is_stack_of(self, inner: list[_Module]) -> bool:
        kinds = [layer.structure for layer in inner if layer.children]
        held = sum(layer.node_count for layer in inner)
        return len(set(kinds)) < len(kinds) and held >= _STACK_FRACTION * self.node_count
