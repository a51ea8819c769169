"""Find every place that a step's Python code can read: attributes, items, globals, closures and hooks.

The walk reads tables and runs none of the user's code. It enters a class or a Python module only by the names
in the bytecode seen so far. It enters an object by all its attributes, but less deeply by unnamed ones.
"""

from __future__ import annotations

import builtins
import contextvars
import functools
import itertools
import logging
import operator
import os
import random
import sys
import threading
import types
import weakref
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from shardfx.compiler.ir.tensor_classes import class_of
from shardfx.compiler.pytrees import SCALARS, attributes
from shardfx.compiler.state import code
from shardfx.compiler.state.places import IMPLICIT, Location, Places, Scope
from shardfx.compiler.state.summaries import (
    ABSENT,
    LARGEST_ARRAY_BYTES,
    Identity,
    Outline,
    Substitute,
    array_summary,
    has_buffer,
    is_array,
    is_cache,
    is_scalar,
    keys_summary,
    tensor_summary,
)
from shardfx.compiler.torch_private import (
    GLOBAL_MODULE_HOOKS,
    FakeTensor,
    is_profiling_hook,
    module_hooks,
    module_tables,
)

LOSS = "the loss"  # its path
# The items that are followed in the containers below one module or variable, in all. A container that has
# more is left unopened, for `reads.py`. An attribute that no code names divides what is left.
_WIDTH, _UNNAMED = 4096, 16
_LIBRARY_WIDTH = 8  # for the globals of installed code
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}
_WRAPPED = ("fn", "hook", "__wrapped__")  # the attributes in which wrappers keep their function
# The parts of Python's own wrappers.
_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    functools.cached_property: ("func",),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
}


def _cell_value(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT


def _layout(value: object) -> tuple[type, int, int]:
    return type(value), id(vars(value)), len(vars(value))


def _module_layouts(modules: Sequence[nn.Module]) -> Hashable:
    """Summarize the modules' classes, members and hooks. One call for all is faster than one for each."""
    fields = list(map(vars, modules))
    tables = list(itertools.chain(*map(module_tables, fields), *map(module_hooks, fields)))
    dicts, keys = fields + tables, itertools.chain.from_iterable(filter(None, tables))
    return *map(type, modules), *map(id, dicts), *map(len, dicts), *keys


def _generator_state(value: Any) -> Callable[[], Any] | None:
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return value.getstate
    numpy = sys.modules.get("numpy.random")
    if numpy and isinstance(value, numpy.RandomState):
        return lambda: value.get_state()
    if numpy and isinstance(value, numpy.Generator):
        return lambda: value.bit_generator.state
    return None


class Walk(Places):
    """One walk of the state. Its tables are keyed by paths, like `layers.0.eps` or `beta (of loss)`."""

    def __init__(self, model: nn.Module, loss: object, inputs: Mapping[str, object]) -> None:
        super().__init__()
        self.summaries: dict[str, Hashable] = {}
        self._all_modules: list[nn.Module] = []
        # If one of these returns something new, the walk is outdated.
        self.structure_guards: list[Callable[[], Hashable]] = [partial(_module_layouts, self._all_modules)]
        self.value_guards: dict[str, Callable[[], Hashable]] = {}  # read again, since they change in place
        self.unopened: dict[str, bool] = {}  # too large or deep to follow, and whether each is `in_library`
        self.entangled: set[str] = set()  # the tensors that have other paths, or attributes
        # A module has a dozen, which share a path and a scope.
        self.containers: list[tuple[list[Any], str, Scope]] = []
        self.generators: dict[str, Callable[[], Any]] = {}
        self.codes: dict[types.CodeType, str] = {}  # with the module that each was found through
        self._classes: set[type] = set()
        self.modules = {id(module): name for name, module in model.named_modules()}
        self._first = {key: name or "the model" for key, name in self.modules.items()}

        self._learn(IMPLICIT)
        top = Scope("", False, _WIDTH)
        self._hooks(None, "torch", GLOBAL_MODULE_HOOKS, top)
        self.structure_guards += [partial(tuple, table) for table in GLOBAL_MODULE_HOOKS.values()]
        for name, module in model.named_modules():
            self.summaries[name or "the model"] = self._module(
                module, name and f"{name}.", Scope(name, True, _WIDTH)
            )
        self._drain()
        # A library's models use so many names that all of a trainer would seem to be read.
        # The script's own stay, because the loss may call the same functions, which are not walked again.
        own = (code_object for code_object in self.codes if not code.is_installed(code_object.co_filename))
        self._names &= {*IMPLICIT, *itertools.chain.from_iterable(map(code.names_in, own))}
        self._add(LOSS, None, None, None, lambda: loss, top)
        for name in sorted(inputs):
            self._entry(f"input {name}", inputs, inputs, name, Scope("", True, _WIDTH))
        self._drain()
        while self._deferred:
            self.unnamed.update(self._deferred)
            for path, scope in self._deferred.items():
                self._queue.append((path, scope._replace(width=scope.width // _UNNAMED)))
            self._deferred.clear()
            self._drain()
        self._waiting.clear()

    def _drain(self) -> None:
        while self._queue:
            path, scope = self._queue.popleft()
            self.summaries[path] = self._visit(self.values[path], path, scope)

    def _visit(self, value: Any, path: str, scope: Scope) -> Hashable:
        if is_scalar(value):
            return repr(value)
        if issubclass(type(value), Substitute):
            return Identity(id(value), value)
        if not scope.width and callable(value) and not isinstance(value, nn.Module | types.MethodType):
            return Identity(id(value), value)
        if isinstance(value, type):
            self._class(value, scope, constructed=True)
            return Identity(id(value), value)
        if not isinstance(value, tuple | types.MethodType):
            first = self._first.setdefault(id(value), path)
            if first != path:
                self.entangled |= {first, path}
                return Outline(first, "the same object")
        if isinstance(value, Tensor):
            return self._tensor(value, path, scope)
        if isinstance(value, types.ModuleType):
            return self._python_module(value, scope)
        if isinstance(value, types.FunctionType):
            return self._function(value, path, scope)
        if isinstance(value, logging.Logger) or str(type(value).__module__).startswith("shardfx."):
            return Identity(id(value), value)
        if isinstance(value, nn.Module):
            return self._module(value, f"{path}.", Scope(scope.module, True, _WIDTH))
        if isinstance(value, dict | types.MappingProxyType | list | tuple | deque | set | frozenset):
            return self._container(value, path, scope)
        return self._object(value, path, scope)

    def _value_guard(self, path: str, read: Callable[[], Hashable]) -> Hashable:
        self.value_guards[path] = read
        return read()

    def _tensor(self, tensor: Tensor, path: str, scope: Scope) -> Hashable:
        def attribute(key: str) -> None:
            self.entangled.add(path)
            self._entry(f"{path}.{key}", tensor, vars(tensor), key, scope)

        if not isinstance(tensor, FakeTensor):
            self._class(class_of(tensor) or Tensor, scope)
            for key in itertools.filterfalse(IMPLICIT.__contains__, vars(tensor)):
                self._if_named(key, partial(attribute, key))
        return tensor_summary(tensor)

    def _module(self, module: nn.Module, prefix: str, scope: Scope) -> Hashable:
        fields = vars(module)
        self._all_modules.append(module)
        self._class(type(module), scope)
        containers: list[Any] = [fields]
        self.containers.append((containers, prefix[:-1], scope))
        for key, value in fields.items():
            if key not in _BOOKKEEPING:
                self._entry(prefix + key, module, fields, key, scope, sure=False)
            elif isinstance(value, dict | set):
                containers.append(value)
        for table in module_tables(fields):
            for key, member in table.items():
                if self.modules.get(id(member)) == prefix + key:
                    # The walk of the model summarizes it.
                    self.places[prefix + key] = Location(module, table, key, partial(table.get, key), scope)
                    self.values[prefix + key] = member
                else:
                    self._entry(prefix + key, module, table, key, scope)
        self._hooks(
            module, prefix[:-1] or "the model", {key: fields[key] for key in GLOBAL_MODULE_HOOKS}, scope
        )
        return Outline(type(module).__name__, (type(module), *map(tuple, module_tables(fields))))

    def _hooks(self, owner: Any, path: str, tables: Mapping[str, dict[int, Any]], scope: Scope) -> None:
        # By position, because a hook that is removed and added again has a new key.
        for name, table in tables.items():
            keys = [key for key, hook in table.items() if owner is not None or not is_profiling_hook(hook)]
            for index, key in enumerate(keys):
                self._entry(f"{path}.{name.strip('_')}.{index}", owner, table, key, scope)

    def _class(self, kind: type, scope: Scope, constructed: bool = False) -> None:
        if kind in self._classes and not constructed:
            return
        scope = Scope(scope.module, False, _WIDTH)
        for base in kind.__mro__:
            members, users = vars(base), code.is_users(base.__module__)
            name = f"{base.__name__}."
            if constructed and users and "__init__" in members and name + "__init__" not in self.places:
                self._entry(name + "__init__", base, members, "__init__", scope)
            if base not in self._classes:
                self._classes.add(base)
                if users:
                    self.structure_guards.append(partial(len, members))
                for key in members if users else members.keys() & {"forward"}:
                    self._if_named(key, partial(self._entry, name + key, base, members, key, scope))

    def _python_module(self, module: types.ModuleType, scope: Scope) -> Hashable:
        members, scope = vars(module), Scope(scope.module, False, _WIDTH)
        name = members.get("__name__")
        if not code.is_users(name):
            keys = {"os": ["environ"], "torch": ["nn"], "torch.nn": ["functional"]}.get(str(name), [])
            keys = list(members) if module is nn.functional else keys
        elif code.is_installed(members.get("__file__")):
            keys = [key for key, value in members.items() if is_scalar(value)]
        else:
            self.structure_guards.append(partial(len, members))
            keys = list(members)
        for key in keys:
            self._if_named(key, partial(self._entry, f"{name}.{key}", module, members, key, scope))
        return Identity(id(module), module)

    def _function(self, function: types.FunctionType, path: str, scope: Scope) -> Hashable:
        body, variables, scope = function.__code__, function.__globals__, Scope(scope.module, False, _WIDTH)
        users = code.is_users(variables.get("__name__"))
        suffix = f" (of {function.__qualname__})"
        # torch's decorators and wrappers hold the user's functions in cells too.
        for name, cell in zip(body.co_freevars, function.__closure__ or (), strict=True):
            if users or callable(_cell_value(cell)):
                self._add(name + suffix, function, cell, name, partial(_cell_value, cell), scope)
        if users or function.__name__ == "forward":
            self._learn(code.names_in(body))
        if users:
            self.codes.setdefault(body, scope.module)
            for name in vars(function):
                entry = partial(self._entry, f"{path}.{name}", function, vars(function), name, scope)
                self._if_named(name, entry)
            if code.is_installed(variables.get("__file__")):
                self._library_variables(function, suffix, scope)
            else:
                self._script_variables(function, suffix, scope)
        return Outline(function.__qualname__, body)

    def _script_variables(self, function: types.FunctionType, suffix: str, scope: Scope) -> None:
        variables, (loaded, imported) = function.__globals__, code.variables(function.__code__)
        self.structure_guards += [partial(getattr, function, "__code__"), partial(len, vars(function))]
        for name in loaded:
            if name in variables or not hasattr(builtins, name):
                self._entry(name + suffix, function, variables, name, scope)
        for name in imported:
            self._add(name + suffix, None, None, name, partial(sys.modules.get, name), scope)
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self._add(name + suffix, function, None, name, partial(getattr, function, name), scope)

    def _library_variables(self, function: types.FunctionType, suffix: str, scope: Scope) -> None:
        """Visit the globals that a library's function uses.

        Calls are followed only within the same file and back into the user's code, or the walk would cover
        the whole library.
        """
        variables = function.__globals__
        for name in filter(variables.__contains__, code.names_in(function.__code__)):
            value, width = variables[name], _LIBRARY_WIDTH
            if callable(value):
                home = getattr(value, "__globals__", None) if type(value) is types.FunctionType else None
                width *= home is not None and (
                    home is variables or not code.is_installed(home.get("__file__"))
                )
            self._entry(
                name + suffix, function, variables, name, scope._replace(width=width, in_library=True)
            )

    def _container(self, container: Any, path: str, scope: Scope) -> Hashable:
        kind, size = type(container), len(container)
        self._class(kind, scope)
        # A dict that holds less than it lists gets its values from its fields, or imports them when read.
        is_indirect = isinstance(container, dict) and dict.__len__(container) < size
        if is_indirect and hasattr(container, "__dict__"):
            self._fields(container, path, scope)
        if is_indirect or size > scope.width:
            self.unopened[path] = scope.in_library
            return self._value_guard(path, lambda: Outline(f"{len(container)} items", id(container)))
        if isinstance(container, dict | list | deque | set):
            self.containers.append(([container], path, scope))
        if isinstance(container, set | frozenset):
            return self._value_guard(path, lambda: Outline(kind.__name__, frozenset(keys_summary(container))))
        items = container.values() if isinstance(container, Mapping) else container
        branches = size - sum(map(SCALARS.__contains__, map(type, items)))
        inner = scope._replace(width=(scope.width - size) // max(branches, 1))
        if isinstance(container, dict | types.MappingProxyType):
            self.structure_guards.append(partial(keys_summary, container))
            for index, key in enumerate(container):
                name = f"{path}.{key if is_scalar(key) else index}"
                self._entry(name, container, container, key, inner, sure=not isinstance(key, str))
            details: Hashable = keys_summary(container)
        else:
            self.structure_guards.append(partial(len, container))
            for index in range(size):
                read = partial(operator.getitem, container, index)
                self._add(f"{path}.{index}", container, container, index, read, inner)
            details = None
        if (
            code.is_users(kind.__module__)
            and hasattr(container, "__dict__")
            and vars(container) is not container
        ):
            self._fields(container, path, scope)
        return Outline(f"a {kind.__name__} of {size}", (kind, details))

    def _object(self, value: Any, path: str, scope: Scope) -> Hashable:
        kind = type(value)
        if parts := next((parts for base, parts in _PARTS.items() if isinstance(value, base)), None):
            for name in parts:
                self._add(
                    f"{path}.{name.strip('_')}", value, None, name, partial(getattr, value, name), scope
                )
        elif is_array(value):
            self.containers.append(([value], path, scope))
            if value.nbytes > LARGEST_ARRAY_BYTES:
                self.unopened[path] = scope.in_library
            return self._value_guard(path, partial(array_summary, value))
        elif isinstance(value, itertools.count | bytearray):
            return self._value_guard(path, partial(repr, value))
        elif has_buffer(value):
            self.unopened[path] = scope.in_library
            return Identity(id(value), value)
        elif state := _generator_state(value):
            self.generators[path] = state
        elif value is os.environ:
            self.unopened[path] = False
        elif isinstance(value, contextvars.ContextVar | weakref.ref):
            read = value if isinstance(value, weakref.ref) else partial(value.get, ABSENT)
            self._add(f"{path}.value", value, None, None, read, scope)
        elif is_cache(value):
            self._entry(f"{path}.function", value, vars(value), "__wrapped__", scope)
            self.unnamed.add(path)
            return self._value_guard(path, lambda: Outline("a cache", value.cache_info()[1:]))
        elif not (scope.width and self._fields(value, path, scope)):
            if not scope.width and attributes(value):
                self.unopened[path] = scope.in_library
            return Identity(id(value), value)
        return Outline(kind.__name__, kind)

    def _fields(self, value: Any, path: str, scope: Scope) -> bool:
        """Add an object's attributes. False if it has none that Python can see."""
        self._class(type(value), scope)
        slots = [
            key
            for base in type(value).__mro__
            if "__slots__" in vars(base)
            for key, member in vars(base).items()
            if isinstance(member, types.MemberDescriptorType)
        ]
        for key in slots:
            self._add(
                f"{path}.{key}", value, None, key, partial(getattr, value, key, ABSENT), scope, sure=False
            )
        if not type(value).__dictoffset__ and not isinstance(value, threading.local):
            return bool(slots)
        fields = vars(value)
        self.structure_guards.append(partial(_layout, value))
        self.containers.append(([fields], path, scope))
        is_collection = isinstance(value, UserDict | UserList | ChainMap)
        for key in list(fields):
            self._entry(f"{path}.{key}", value, fields, key, scope, sure=is_collection or key in _WRAPPED)
        return (
            bool(fields) or code.is_users(type(value).__module__) or isinstance(value, types.SimpleNamespace)
        )
