"""What a function's bytecode says about the variables and attributes that it may read."""

from __future__ import annotations

import dis
import functools
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from types import CodeType

_FOUNDATIONS = frozenset({"torch", "triton", "numpy", "shardfx", *sys.stdlib_module_names})
_INSTALLED = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))
_STORES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF")


@functools.cache
def is_users(module_name: object) -> bool:
    """Whether code of this Python module may hold settings of a model. That of transformers may."""
    return str(module_name).partition(".")[0] not in _FOUNDATIONS


def is_installed(file: object) -> bool:
    return str(file).startswith(_INSTALLED)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


@functools.lru_cache(maxsize=8192)
def names_in(code: CodeType) -> tuple[str, ...]:
    """Return every name in `code` that may be a global, an attribute or a key."""
    codes = list(_nested(code))
    constants = [constant for inner in codes for constant in inner.co_consts]
    constants += [item for constant in constants if isinstance(constant, tuple) for item in constant]
    strings = [constant for constant in constants if isinstance(constant, str) and constant.isidentifier()]
    return _once([*(name for inner in codes for name in inner.co_names), *strings])


@functools.lru_cache(maxsize=8192)
def variables(code: CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the globals that `code` uses, and the Python modules that it imports."""
    steps = [step for inner in _nested(code) for step in dis.get_instructions(inner)]
    used = _once(step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL"))
    return used, _once(step.argval for step in steps if step.opname == "IMPORT_NAME")


def _once(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(names))


def likeliest_line(codes: Iterable[CodeType], name: str) -> tuple[CodeType, int] | None:
    """The first line that assigns to `name`, or else that names it. A script's comes before a library's."""
    mentions = [
        ((step.opname not in _STORES, is_installed(code.co_filename)), code, step.positions.lineno)
        for code in codes
        if name in names_in(code) or name in code.co_freevars
        for inner in _nested(code)
        for step in dis.get_instructions(inner)
        if isinstance(step.argval, str) and step.argval == name and step.positions and step.positions.lineno
    ]
    return min(mentions, key=lambda mention: mention[0])[1:] if mentions else None
