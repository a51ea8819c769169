"""Guard what a trace reads from the values that are too large for the walk to open.

Small ones are watched in full. For the rest, one more trace runs with a recording proxy in their place, and
only the items that it asked for are watched. So a data set that the loss can reach but never reads is free.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from shardfx.compiler.guards.numbers import Substitution
from shardfx.compiler.state.contents import DeepSnapshot, TooLarge, is_same
from shardfx.compiler.state.python_state import State, prefixes
from shardfx.compiler.state.summaries import Substitute, is_array, is_scalar

# In items. Up to the first, values are watched without asking whether they are read: about 0.3 ms a call.
# Above the second, tracing again is about as quick as comparing.
_CHEAP, _TRACE_INSTEAD = 10_000, 5_000_000
_ITEMS_A_WATCH = 100  # what a watch costs, apart from its items
_ATTEMPTS = 4  # traces with proxies, after which all that are left count as read
_LIBRARY_ITEMS = 512  # larger globals of installed code are registries and caches

# Traces with this loss, and tells if the result equals that of the trace which is being guarded.
SameTrace = Callable[[Any], bool]


@dataclass
class _Log:
    """What a trace did with one value."""

    items: list[Callable[[], Any]] = field(default_factory=list)  # each repeats one read of an item
    full: bool = False  # it used the value in any other way


class _Recorder(Substitute):
    """Forwards every use to a value, and logs it."""

    __slots__ = ("_log", "_value")

    def __init__(self, value: Any, log: _Log) -> None:
        self._value, self._log = value, log

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """For `isinstance`. The tracer itself would mistake it for a tensor or a function."""
        return _Recorder if isinstance(self._value, Tensor) or callable(self._value) else type(self._value)

    def __getattr__(self, name: str) -> Any:
        if name == "get" and type(self._value) is dict:
            return functools.partial(self._item, dict.get)
        if name in getattr(self._value, "__dict__", ()):
            return self._item(getattr, name)
        self._log.full = True
        return getattr(self._value, name)

    def _item(self, function: Callable[..., Any], *arguments: Any) -> Any:
        read, was_full = functools.partial(function, self._value, *arguments), self._log.full
        self._log.full = True  # which stays if the read raises
        item = read()
        # A class's own methods may read anything, and a slice of a list is a new list each time.
        is_plain = (
            function is getattr or type(self._value) in (list, tuple, dict, deque) or is_array(self._value)
        )
        if (
            is_plain
            and not any(isinstance(argument, Tensor) for argument in arguments)
            and is_same(read(), item)
        ):
            self._log.items.append(read)
            self._log.full = was_full
        return item

    def __getitem__(self, key: Any) -> Any:
        return self._item(operator.getitem, key)

    def __contains__(self, key: Any) -> Any:
        return self._item(operator.contains, key)

    def __len__(self) -> Any:
        return self._item(len)

    def _read_in_full(self) -> Any:
        self._log.full = True
        return self._value

    # Without these, Python would answer by itself, or read item by item. Any other use raises.
    def __iter__(self) -> Any:
        return iter(self._read_in_full())

    def __bool__(self) -> bool:
        return bool(self._read_in_full())

    def __eq__(self, other: object) -> Any:
        return self._read_in_full() == other

    def __ne__(self, other: object) -> Any:
        return self._read_in_full() != other

    def __hash__(self) -> int:
        return hash(self._read_in_full())

    def __repr__(self) -> str:
        return repr(self._read_in_full())


def _record(state: State, paths: Iterable[str], same_trace: SameTrace, by_item: bool) -> dict[str, _Log]:
    """Return what the trace does with the values at `paths`, for those that a proxy can replace."""
    logs: dict[str, _Log] = {}

    def substitute(path: str) -> _Recorder:
        logs[path] = _Log()
        return _Recorder(state.values[path], logs[path])

    aliases = {id(state.values[path]) for path in paths if not is_scalar(state.values[path])}
    paths = [
        *dict.fromkeys([*paths, *(path for path, value in state.values.items() if id(value) in aliases)])
    ]
    for attempts_left in reversed(range(_ATTEMPTS)):
        if not (substituted := list((substitution := Substitution(state, paths, substitute)).substitutes)):
            break
        is_faithful = False
        # Code that takes no proxy may raise anything, though it works with the real values.
        with contextlib.suppress(Exception), substitution.substituted() as loss:
            is_faithful = same_trace(loss)
        used = [path for path in substituted if logs[path].full or (logs[path].items and not by_item)]
        # Without `by_item` one value may lie inside another, whose use hides what happens to it.
        if is_faithful and (by_item or not used):
            break
        # C code refuses a proxy without touching it. Then the values that the code names are suspect.
        suspects = used or [path for path in substituted if state.unnamed_root(path) is None]
        for path in suspects if suspects and attempts_left else substituted:
            logs[path].full = True
        paths = [path for path in substituted if not logs[path].full]
    return logs


def _logs_of(state: State, logs: Mapping[str, _Log], paths: Collection[str]) -> dict[str, _Log]:
    """Merge the logs of all paths to the same value. A value is left out unless each of them has one."""
    by_value = {id(state.values[path]): _Log() for path in paths if not is_scalar(state.values[path])}
    for path, value in state.values.items():
        if (merged := by_value.get(id(value))) is None:
            continue
        if path in logs:
            merged.items += logs[path].items
            merged.full |= logs[path].full
        else:
            del by_value[id(value)]
    scalars = {path: logs[path] for path in paths if path in logs and is_scalar(state.values[path])}
    return scalars | {
        path: by_value[id(state.values[path])] for path in paths if id(state.values[path]) in by_value
    }


def never_read(state: State, paths: Collection[str], same_trace: SameTrace) -> set[str]:
    """Return those of `paths` that the trace was not seen to use."""
    present = [path for path in paths if path in state.walk.places]
    logs = _logs_of(state, _record(state, present, same_trace, by_item=False), present)
    return {path for path in paths if path not in logs or not (logs[path].full or logs[path].items)}


def watch_unopened(
    state: State, same_trace: SameTrace, ignored: Collection[str], always_record: bool
) -> list[tuple[str, DeepSnapshot]] | None:
    """Return watches, each with its path, or None if tracing at each call would be quicker."""
    small, large = {}, []
    for path, is_library_global in state.walk.unopened.items():
        if any(map(ignored.__contains__, prefixes(path))):
            continue
        try:
            small[path] = _snapshot(state.values[path], _LIBRARY_ITEMS if is_library_global else _CHEAP)
        except TooLarge:
            large += [path] * (not is_library_global)
    own = [path for path in small if not state.walk.unopened[path]]
    is_cheap = sum(small[path].size + _ITEMS_A_WATCH for path in own) <= _CHEAP
    doubtful = large if is_cheap and not always_record else large + own
    logs = _logs_of(state, _record(state, doubtful, same_trace, by_item=True), doubtful)
    watches = []
    try:
        for path in (*small, *large):
            if (log := logs.get(path)) and not log.full:
                watches += [(path, DeepSnapshot(read, _TRACE_INSTEAD)) for read in log.items]
            elif path in small:
                watches.append((path, small[path]))
            elif log or not _is_behind_unnamed_attribute(state, path):
                watches.append((path, _snapshot(state.values[path], _TRACE_INSTEAD)))
    except TooLarge:
        return None
    return watches


def _is_behind_unnamed_attribute(state: State, path: str) -> bool:
    """Whether `path` passes an attribute that no code names. Keys do not count: code often computes those."""
    places = (state.walk.places[prefix] for prefix in prefixes(path) if prefix in state.walk.unnamed)
    return any(place.table is not place.owner for place in places)


def _snapshot(value: Any, limit: int) -> DeepSnapshot:
    return DeepSnapshot(lambda: value, limit)
