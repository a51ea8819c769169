"""A digest of how each sharded tensor was computed, by which ranks notice a write that differs between them.

Elementwise ops run on the shards without communication, so nothing stops one rank from running another op
than its peers, or the same op with another number. Each op therefore hashes its name, its scalar arguments
and its operands' lineages into the lineage of what it writes. Ranks compare the lineages of the parameters
before using them. A temporary that one rank computes for a log reaches no parameter, so it is never compared.
"""

from __future__ import annotations

import functools
import itertools
import operator
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardfx.compiler.ir.checksums import Fingerprint
from shardfx.compiler.ir.operands import tensors_in
from shardfx.compiler.torch_private import OpOverload, schema, version

# Ops whose result does not depend on the values of their first argument, so that they repair it.
_OVERWRITING = {"copy_", "fill_", "zero_", "normal_", "uniform_", "_foreach_copy_", "_foreach_zero_"}
_NUMBERS = (int, float, complex, str, torch.dtype)
_MAX_DEVICE_VALUES = 8


class Lineage:
    """The history of one tensor's memory, which its aliases share."""

    # Whether a reduction or a gather over the ranks went into the values.
    from_all_ranks = False
    # Plain GPU tensors that went into the values and are not in `digest`: the host cannot read them yet.
    device_values: tuple[DeviceValue, ...] = ()
    # Whether this is a parameter's memory.
    of_parameter = False
    # Counts the writes, since the digest repeats when a tensor is overwritten twice, as by two loads.
    writes = 0
    # The op that wrote last, with its numbers, for an error.
    last_write = ""
    # After `parameter.data = x`: an alias of x, and the fingerprint that it had then.
    assigned: tuple[Tensor, Fingerprint] | None = None
    # Set by `versions.py`, so that another rank can ask for the values: the `Versions` that tracks this
    # memory with a weak reference to the shard, and the ops that computed it from another tensor.
    home: Any = None
    recipe: Any = None
    # Set by `lone_copies.py`: a digest and the full values on the host, valid while that digest is current.
    kept: tuple[int, Tensor] | None = None
    # Also set there: an alias of the shard, from which other ranks are served after the script has freed it.
    alias: Tensor | None = None

    def __init__(self, digest: int) -> None:
        self.digest = digest

    @property
    def root(self) -> Lineage:
        return self

    def restart(self, fresh: Lineage) -> None:
        """Forget the history, because all ranks have just got consistent values."""
        self.digest, self.last_write, self.device_values, self.assigned = fresh.digest, "", (), None
        self.writes += 1

    def mix(self, number: int) -> None:
        self.digest = hash((self.digest, number))

    def __deepcopy__(self, memo: dict[int, Any]) -> Lineage:
        return Lineage(self.digest)

    def __str__(self) -> str:
        return f"history {self.digest % 2**32:08x}" + (self.last_write and f", ending in {self.last_write}")


class ViewLineage(Lineage):
    """The lineage of a view: that of its base, and which part of the base it shows."""

    def __init__(self, base: Lineage, part: int) -> None:
        self._root = base.root
        self._part: int = hash((base._part, part)) if isinstance(base, ViewLineage) else part

    root = property(operator.attrgetter("_root"))
    digest = property(lambda self: hash((self._root.digest, self._part)))
    from_all_ranks = property(operator.attrgetter("_root.from_all_ranks"))
    device_values = property(operator.attrgetter("_root.device_values"))


class DeviceValue(Fingerprint):
    """The fingerprint of a plain operand."""

    is_compared = False


class HasLineage:
    """The base of `ShardedTensor`."""

    lineage: Lineage


def inherit(target: HasLineage, source: Tensor) -> None:
    """Record that `target` has the values of `source`, a full tensor that the ranks have not compared."""
    if isinstance(source, HasLineage):
        call = _Call("copy", [source])
        call.write(target.lineage, call.digest, call.marked)
    elif source.is_cpu:
        target.lineage.digest = Fingerprint(source).value()
    elif source.is_cuda:
        target.lineage.device_values = (DeviceValue(source),)


def record(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
    """Update the lineages of what `op` has just written and returned."""
    name, written_arguments, is_view, reads_first, is_foreach = _traits(op)
    if is_view:
        _record_view(name, args, kwargs, result)
        return
    written = [args[index] if index < len(args) else kwargs.get(key) for index, key in written_arguments]
    targets: list[Any] = written or [result]
    if not reads_first:
        # A write through a view keeps the rest of the base.
        reads_first = any(
            type(getattr(tensor, "lineage", None)) is ViewLineage for tensor in tensors_in(args[0])
        )
    operands = [*args[0 if reads_first else 1 :], *kwargs.values()]
    if is_foreach:
        lists = [operand for operand in operands if isinstance(operand, list) and operand]
        shared = _Call(name, [operand for operand in operands if not isinstance(operand, list)])
        _record_foreach(shared, lists, [tensors for tensors in targets if tensors])
        return
    if len(targets) > 1 or not isinstance(targets[0], HasLineage):
        targets = [tensor for tensor in tensors_in(targets) if isinstance(tensor, HasLineage)]
    if targets:
        call = _Call(name, operands)
        for target in targets:
            call.write(target.lineage.root, call.digest, call.marked)


class _Call:
    """What one call of an op passes on to the lineages that it writes. Optimizers make thousands a step."""

    __slots__ = ("description", "device_values", "digest", "marked")

    def __init__(self, name: str, operands: Iterable[Any]) -> None:
        digests, numbers = [], []
        self.marked: list[Lineage] = []  # the operands that pass on more than a digest
        self.device_values: list[DeviceValue] = []
        for operand in operands:
            if isinstance(operand, HasLineage):
                lineage = operand.lineage
                digests.append(lineage.digest)
                if lineage.from_all_ranks or lineage.device_values:
                    self.marked.append(lineage)
            elif isinstance(operand, _NUMBERS):
                numbers.append(repr(operand))
            elif isinstance(operand, list | tuple):
                inner = _Call("", operand)
                digests.append(inner.digest)
                self.marked += inner.marked
            elif isinstance(operand, Tensor) and operand.is_cuda and _is_plain_scalar(operand):
                self.device_values += _device_value(operand)
            elif text := _number_text(operand):
                numbers.append(text)
        self.description = f"{name}({', '.join(numbers)})"
        self.digest: int = hash((zlib.crc32(self.description.encode()), *digests))

    def write(self, lineage: Lineage, digest: int, marked: Sequence[Lineage]) -> None:
        if marked or self.device_values or lineage.device_values or lineage.from_all_ranks:
            values = [*self.device_values, *(value for source in marked for value in source.device_values)]
            waiting = dict.fromkeys(value for value in values if not value.is_compared)
            lineage.device_values = tuple(waiting)[-_MAX_DEVICE_VALUES:]
            lineage.from_all_ranks = any(source.from_all_ranks for source in marked)
        lineage.digest, lineage.last_write = digest, self.description
        lineage.writes += 1


def _record_foreach(shared: _Call, lists: list[list[Any]], targets: list[list[Any]]) -> None:
    """Record a foreach op, whose result at each index depends only on `shared` and that index of `lists`."""
    columns, marked_lists = [], []
    for operands in lists:
        try:
            columns.append(list(map(_DIGEST, operands)))
            is_marked = any(itertools.chain(map(_MARKS[0], operands), map(_MARKS[1], operands)))
        except AttributeError:  # numbers, plain tensors or a mixture
            columns.append(_digests_of(operands))
            is_marked = any(issubclass(kind, HasLineage) for kind in set(map(type, operands)))
        marked_lists += [operands] * is_marked
    count = len(targets[0]) if targets else 0
    digests = list(map(hash, zip([shared.digest] * count, *columns, strict=False)))
    marks = [shared.marked] * count
    for operands in marked_lists:
        marks = [
            [*marked, operand.lineage] if isinstance(operand, HasLineage) else marked
            for marked, operand in zip(marks, operands, strict=False)
        ]
    for tensors in targets:
        for tensor, digest, marked in zip(tensors, digests, marks, strict=False):
            if isinstance(tensor, HasLineage):
                shared.write(tensor.lineage.root, digest, marked)


_DIGEST, _IS_CPU = operator.attrgetter("lineage.digest"), operator.attrgetter("is_cpu")
_MARKS = operator.attrgetter("lineage.from_all_ranks"), operator.attrgetter("lineage.device_values")


def _record_view(name: str, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
    if not isinstance(source := args[0], HasLineage):
        return
    base = source.lineage
    part = _Call(name, [*args[1:], *kwargs.values()]).digest
    for index, view in enumerate(tensors_in(result)):
        if isinstance(view, HasLineage):
            is_alias = name in ("detach", "detach_", "alias")
            view.lineage = base if is_alias else ViewLineage(base, hash((part, index)))


@functools.cache
def _traits(op: OpOverload) -> tuple[str, list[tuple[int, str]], bool, bool, bool]:
    """Return `name, written_arguments, is_view, reads_first, is_foreach` for `record`."""
    name = op.overloadpacket.__name__
    written_arguments = [
        (index, formal.name)
        for index, formal in enumerate(schema(op).arguments)
        if formal.alias_info is not None and formal.alias_info.is_write
    ]
    is_view = op.is_view or (torch.Tag.inplace_view in op.tags and not name.startswith("resize"))
    takes_only_the_shape = name.endswith("_like") or name.startswith("new_")
    is_foreach = name.startswith(("_foreach_", "_fused_", "_amp_foreach_"))
    is_foreach = is_foreach and str(schema(op).arguments[0].type) == "List[Tensor]"
    if name.startswith("_amp_foreach_"):
        written_arguments = written_arguments[:1]
    return name, written_arguments, is_view, name not in _OVERWRITING and not takes_only_the_shape, is_foreach


def _is_plain_scalar(tensor: Tensor) -> bool:
    """Whether `tensor` is a plain, real 0-d tensor. The op itself compares larger plain operands."""
    return not (tensor.dim() or isinstance(tensor, DTensor) or torch.compiler.is_compiling())


def _number_text(operand: Any) -> str:
    """Return a scalar operand as text, and nothing for what may differ between ranks, such as a device."""
    if isinstance(operand, Tensor):
        return repr(operand.item()) if operand.is_cpu and _is_plain_scalar(operand) else ""
    return repr(operand) if isinstance(operand, _NUMBERS) else ""


def _digests_of(operands: list[Any]) -> list[int]:
    # A fused optimizer passes each parameter's step count like this.
    are_on_host = set(map(type, operands)) == {Tensor} and all(map(_IS_CPU, operands))
    if are_on_host and not any(map(Tensor.dim, operands)) and not torch.compiler.is_compiling():
        return list(map(zlib.crc32, map(str.encode, map(repr, map(Tensor.item, operands)))))
    return [
        operand.lineage.digest
        if isinstance(operand, HasLineage)
        else zlib.crc32(_number_text(operand).encode())
        for operand in operands
    ]


def _device_value(scalar: Tensor) -> list[DeviceValue]:
    if torch.cuda.is_current_stream_capturing():
        return []
    # A loop over the parameters passes one scalar to many ops.
    if not (
        _latest and _latest[0] is scalar and _latest[1] == version(scalar) and not _latest[2].is_compared
    ):
        _latest[:] = scalar, version(scalar), DeviceValue(scalar)
    return [_latest[2]]


_latest: list[Any] = []
