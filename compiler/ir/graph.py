"""What is known about each node of an FX graph, typed, and the ways to read and rebuild such graphs."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch
from torch import fx

from shardfx.compiler.ir.effects import effect_of
from shardfx.compiler.ir.layout import REPLICATED, Layout, Shape
from shardfx.compiler.ir.schedule import Section
from shardfx.compiler.torch_private import set_arguments

if TYPE_CHECKING:
    from shardfx.compiler.ir.collectives import Collective, Exchange, Role
    from shardfx.compiler.ir.rule import Assignment

Phase = Literal["forward", "backward"]
_KEY = "shardfx"


@dataclass(frozen=True)
class TensorType:
    shape: Shape
    dtype: torch.dtype
    stride: Shape | None = None  # as traced; unknown for values that passes made

    @staticmethod
    def of(tensor: torch.Tensor) -> TensorType:
        return TensorType(tuple(tensor.shape), tensor.dtype, tuple(tensor.stride()))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Origin:
    """The place in the user's model that a node comes from. A backward node has its forward op's."""

    phase: Phase = "forward"
    modules: tuple[str, ...] = ()  # the modules being called, outermost first, without the root
    op: str = ""
    file: str = ""
    line: int = 0
    position: int = 0  # grows with each forward op
    fused: tuple[Origin, ...] = ()  # for a `FusedKernel`: the origins of its `ops`

    @property
    def module(self) -> str:
        return self.modules[-1] if self.modules else ""

    @property
    def block(self) -> str:
        """The outermost numbered module around the node, like `layers.3`, or "" outside any."""
        for module in self.modules:
            segments = module.split(".")
            for index, segment in enumerate(segments):
                if segment.isdigit():
                    return ".".join(segments[: index + 1])
        return ""

    def within(self, modules: Collection[str]) -> str | None:
        """The outermost of `modules` that the node is in. A container counts, though it is never called."""
        for module in self.modules:
            segments = module.split(".")
            for count in range(1, len(segments) + 1):
                if (name := ".".join(segments[:count])) in modules:
                    return name
        return None

    def __str__(self) -> str:
        place = f" ({self.file}:{self.line})" if self.file else ""
        return f"{self.op} in {self.module or 'the top module'}{place}"


@dataclass(frozen=True)
class Port:
    """A value that enters or leaves a graph.

    Entering: `param` and `buffer` (by their first name in the model), `input` (by its name in the call),
    `constant` (a key of `Trace.constants`) and `key` (for random ops). Leaving: `result` (numbered from
    "0"), `grad` (by its parameter's name) and `buffer` (the new value). Where the loss is outside the graph,
    a `result_grad` enters for each result that it uses, and an `input_grad` leaves for an input with one.
    `given` is an input once more, on the host if the caller has it there.
    """

    kind: Literal[
        "param", "buffer", "input", "given", "constant", "key", "result", "grad", "result_grad", "input_grad"
    ]
    name: str


class Info(NamedTuple):
    """What is known of a node. Capture fills in the first three; passes add the rest."""

    # A tuple for an op with several results, which `operator.getitem` nodes take apart. Shapes are
    # global until the graph is localized, and one rank's afterwards.
    type: TensorType | tuple[TensorType | None, ...] | None
    origin: Origin
    port: Port | None = None  # on placeholders and `emit` nodes
    # When the node runs, if not when its origin did: backward may compute a forward op again.
    moved_to: Phase | None = None
    layer: str = ""  # the repeated module that it belongs to, like `layers.3`
    layout: Layout = REPLICATED
    assignment: Assignment | None = None  # how an op is split
    stage: int = 0
    microbatch: int | None = None  # under `exact=false`, which copies the model for each
    half: int | None = None  # where the work is cut in two, so that its collectives overlap
    tile: int = 0  # of a large head's rows, counted from 1
    section: Section | None = None  # once the graph follows a schedule
    role: Role = "activation"  # on a reshard: what it moves
    collective: Collective | None = None  # on communication nodes, the same for all ranks of a stage
    exchange: Exchange | None = None  # on `start` nodes of a localized graph
    # In a localized graph: the index in `args` of a dead operand whose memory the result may take.
    overwrites: int | None = None
    # It takes or gives rows whose number is known only at run time. Types have the number to expect.
    ragged: bool = False
    # If the value may wait in host memory: a name that it has in common with all that share its memory.
    offloaded: str = ""

    @property
    def phase(self) -> Phase:
        return self.moved_to or self.origin.phase

    def beside(self, kind: TensorType | tuple[TensorType | None, ...] | None, **fields: Any) -> Info:
        """Return the `Info` of a new node that runs in the same place and at the same time as this one."""
        place = Info(
            kind,
            self.origin,
            None,
            self.moved_to,
            self.layer,
            stage=self.stage,
            microbatch=self.microbatch,
            half=self.half,
            section=self.section,
        )
        return place.but(**fields)

    def but(self, **changes: Any) -> Info:
        """Return a copy with `changes`. It is faster than `_replace`, which visits every field."""
        values = list(self)
        for name, value in changes.items():
            values[_INFO_INDEX[name]] = value
        return tuple.__new__(Info, values)


_INFO_INDEX = {name: index for index, name in enumerate(Info._fields)}


def info(node: fx.Node) -> Info:
    node_info: Info = node.meta[_KEY]
    return node_info


def set_info(node: fx.Node, node_info: Info) -> fx.Node:
    node.meta[_KEY] = node_info
    return node


def update(node: fx.Node, **changes: Any) -> fx.Node:
    return set_info(node, info(node).but(**changes))


def tensor_type(node: fx.Node) -> TensorType:
    node_type = info(node).type
    assert isinstance(node_type, TensorType), f"{node} is not a tensor"
    return node_type


def shape(node: fx.Node) -> Shape:
    return tensor_type(node).shape


def result_types(node: fx.Node) -> tuple[TensorType | None, ...]:
    node_type = info(node).type
    return node_type if isinstance(node_type, tuple) else () if node_type is None else (node_type,)


def phase(node: fx.Node) -> Phase:
    return info(node).phase


def section(node: fx.Node) -> Section:
    node_section = info(node).section
    assert node_section, f"{node} is not scheduled"
    return node_section


def is_getitem(node: fx.Node) -> bool:
    return node.target is operator.getitem


def operands(node: fx.Node) -> list[fx.Node]:
    """The nodes among `args` and `kwargs`, in order, with repeats. Rules number operands this way."""
    nodes: list[fx.Node] = []
    fx.map_arg((node.args, node.kwargs), nodes.append)
    return nodes


@functools.cache
def argument_names(op: Any) -> tuple[str, ...]:
    return tuple(formal.name for formal in op._schema.arguments)


def argument(node: fx.Node, name: str) -> Any:
    """An op's argument by its name in the schema, or its default."""
    index = argument_names(node.target).index(name)
    if index < len(node.args):
        return node.args[index]
    if name in node.kwargs:
        return node.kwargs[name]
    return node.target._schema.arguments[index].default_value  # type: ignore[union-attr]


def op_name(node: fx.Node) -> str:
    """`mm` for `aten.mm.default`, and the function's name for any other target."""
    name: str = getattr(node.target, "__name__", node.op)
    return name.split(".")[0]


def call(
    graph: fx.Graph,
    target: Callable[..., Any],
    args: Sequence[Any],
    node_info: Info,
    kwargs: Mapping[str, Any] | None = None,
) -> fx.Node:
    """Add a call at the graph's insertion point."""
    node = graph.create_node("call_function", target, name=target.__name__.split(".")[0])
    # Set afterwards, because `create_node` spends most of its time searching them for symbolic sizes.
    set_arguments(node, tuple(args), dict(kwargs or {}))
    return set_info(node, node_info)


def body(graph: fx.Graph) -> list[fx.Node]:
    """The graph's calls, in order."""
    return [node for node in graph.nodes if node.op == "call_function"]


def placeholders(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if node.op == "placeholder"]


def outputs(graph: fx.Graph) -> list[fx.Node]:
    return list(graph.output_node().args[0])  # type: ignore[arg-type]


def remove_dead(graph: fx.Graph) -> None:
    """Erase the calls that nothing uses. A write counts only through its result, so it may go too."""
    for node in reversed(body(graph)):
        if not node.users and effect_of(node.target) != "communicates":
            graph.erase_node(node)
