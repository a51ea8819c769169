"""Keep a rank's compiled program beside Inductor's kernels, so that a later process can skip the passes.

The passes are a function of their request, so a program is filed under a hash of the whole request, with
its traced graph, and of shardfx's source. Tracing and guards are never skipped.
"""

from __future__ import annotations

import functools
import hashlib
import io
import logging
import operator
import os
import pickle
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import fx

from shardfx.compiler.ir.graph import body, info, outputs, placeholders
from shardfx.compiler.ir.sizes import varies
from shardfx.compiler.rules.custom import UserRule
from shardfx.compiler.rules.table import RULES
from shardfx.compiler.torch_private import OpOverload, inductor_cache_file
from shardfx.passes.request import CompileRequest

_LOG = logging.getLogger("shardfx.passes")


def cache_file(request: CompileRequest, *settings: object) -> Path | None:
    """Return the file for the result of `request` and `settings`, or None if it must be compiled each time.

    That is if sizes vary, since passes then record conditions on them, or if a third party's code is called.
    """
    graph = request.trace.graph
    targets = {node.target for node in body(graph)} - {operator.getitem}
    if any(getattr(target, "namespace", None) not in ("aten", "prims", "shardfx") for target in targets):
        return None
    if any(varies(info(node).type) for node in placeholders(graph)):
        return None
    user_rules = {str(op): rule.text for op, rule in RULES.items() if isinstance(rule, UserRule)}
    # The passes read nothing else of the trace.
    trace: Any = _trace_digest(graph), request.trace.outputs, request.trace.constraints
    key = replace(request, trace=trace), settings, user_rules, torch.get_default_dtype(), _source_digest()
    try:
        digest = _digest(key, _SetSortingPickler)
    except (AttributeError, TypeError, pickle.PicklingError):  # as for a local subclass of `Hardware`
        return None
    return inductor_cache_file(digest, request.device)


def load(file: Path) -> Any:
    """Return what was saved in `file`, or None if it, or one of its kernels, is missing or damaged."""
    try:
        saved = pickle.loads(file.read_bytes())
    except Exception as error:
        _LOG.debug("cannot load %s: %r", file, error)
        return None
    _LOG.debug("loaded %s in place of running the passes", file)
    return saved


def save(file: Path, value: object) -> None:
    """Write `file` if that is possible. Other processes see all of it or nothing."""
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=file.parent) as folder:
            with open(unfinished := Path(folder, file.name), "wb") as stream:
                _Pickler(stream).dump(value)
            unfinished.replace(file)
    except (OSError, AttributeError, TypeError, pickle.PicklingError) as error:
        _LOG.debug("cannot save %s: %r", file, error)


def _digest(value: object, pickler_class: type[pickle.Pickler] = pickle.Pickler) -> str:
    """Hash a value's pickle which, unlike its `repr`, leaves nothing out."""
    pickler = pickler_class(stream := io.BytesIO())
    pickler.fast = True  # or the bytes would depend on which equal parts are one object
    pickler.dump(value)
    return hashlib.sha256(stream.getbuffer()).hexdigest()


class _SetSortingPickler(pickle.Pickler):
    """The order of a set of strings differs between processes."""

    def persistent_id(self, value: Any) -> list[str] | None:
        return sorted(map(_digest, value)) if isinstance(value, set | frozenset) else None


def _trace_digest(graph: fx.Graph) -> str:
    """Unlike `GraphHash`, this counts strides and origins, and is equal across processes."""
    digest, describe_shared = hashlib.sha256(), functools.cache(repr)
    for node in placeholders(graph) + body(graph):
        kind, origin, *others = info(node)
        call = node.name, describe_shared(node.target), node.args, node.kwargs
        digest.update(f"{call} {describe_shared(kind)} {origin!r} {describe_shared(tuple(others))}".encode())
    digest.update(repr(outputs(graph)).encode())
    return digest.hexdigest()


@functools.cache
def _source_digest() -> str:
    digest, walk = hashlib.sha256(), os.walk(Path(__file__).parents[1], followlinks=True)
    for path in sorted(
        Path(folder, name) for folder, _, names in walk for name in names if name.endswith(".py")
    ):
        digest.update(path.read_bytes())
    return digest.hexdigest()


@dataclass(frozen=True)
class _Operand:
    number: int  # of a node, in its graph's order


class _Pickler(pickle.Pickler):
    """Also takes ops, and graphs, whose linked lists would overflow the stack."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, OpOverload):
            return _op_named, (str(value),)
        if not isinstance(value, fx.Graph):
            return NotImplemented
        operands: dict[fx.Node, Any] = {node: _Operand(number) for number, node in enumerate(value.nodes)}
        rows = []
        for node in value.nodes:
            args, kwargs = fx.map_arg((node.args, node.kwargs), operands.__getitem__)
            rows.append((node.op, node.target, node.name, args, kwargs, node.meta))
        return _graph_of, (rows,)


def _op_named(name: str) -> Any:
    return operator.attrgetter(name)(torch.ops)


def _graph_of(rows: list[Any]) -> fx.Graph:
    graph, nodes = fx.Graph(), list[fx.Node]()

    def resolve(value: Any) -> Any:
        return nodes[value.number] if type(value) is _Operand else value

    for op, target, name, args, kwargs, meta in rows:
        node = graph.create_node(op, target, *fx.node.map_aggregate((args, kwargs), resolve), name=name)
        node.meta.update(meta)
        nodes.append(node)
    return graph
