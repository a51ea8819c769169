"""Decides at each call of a module whether its program runs, or its own code.

A module is tried from the outside in. If its trace is refused, its own code runs from then on, and each of
the modules that this code calls is tried in turn. Data shards decide on their own, except that a stack which
one of them must run layer by layer is run so by all, from the next call of the model on.
"""

from __future__ import annotations

import contextlib
import functools
import re
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized
from torch.utils.flop_counter import flop_registry

from shardfx.compiler.errors import CompileError, first_few, warn
from shardfx.compiler.torch_private import (
    GLOBAL_MODULE_HOOKS,
    TorchDispatchMode,
    call_unredirected,
    hidden_from_dynamo,
    is_profiling_hook,
    module_hooks,
    module_tables,
    parametrizations_are_cached,
    redirect_calls,
)
from shardfx.eager.compiled import CompiledModule, CompiledStack, forward_flops
from shardfx.eager.parts import (
    PartCompiler,
    compilable_modules,
    parameter_bytes,
    size_and_trainable,
    weight_units,
)
from shardfx.eager.weights import Weights
from shardfx.plans import Plan
from shardfx.steps.calls import Steps
from shardfx.steps.step import Step

aten = torch.ops.aten
_TWINS_KEPT = 32
_UNSTEADY = (
    "{name} needs a new trace at almost every call, because its arguments or its attributes keep changing."
)


class Modules:
    def __init__(self, steps: Steps, weights: Weights) -> None:
        self._steps, self._weights, compiler = steps, weights, steps.compiler
        self._options, storage = compiler.options, steps.shards.storage
        # Weights that one stage stores can be used by the pipeline's program, and by eager code.
        staged = {id(steps.shards.parameters[name]) for name, stored in storage.items() if stored.owner}
        stacks = {name for name, is_unit in weight_units(compiler.model).items() if not is_unit}
        # Under a pipeline, one data shard's stages could not serve another's stack.
        left_out = stacks if compiler.spec.pipeline else stacks & {""}
        modules = {
            name: module
            for name, module in compilable_modules(compiler).items()
            if name not in left_out and staged.isdisjoint(map(id, module.parameters()))
        }
        self._stacks = {name: module for name, module in modules.items() if name in stacks}
        self._pipelined = compiler.pipelined[0] if compiler.pipelined else None
        if self._pipelined is not None:
            modules[self._pipelined] = compiler.model.get_submodule(self._pipelined)
        self._modules = modules
        self.redirects = {module: _Redirect(self, name, module, weights) for name, module in modules.items()}
        self._compiled: dict[str, CompiledModule] = {}
        self._twins: defaultdict[str, deque[Step]] = defaultdict(lambda: deque(maxlen=_TWINS_KEPT))
        self.refusals: dict[str, str] = {}  # by module; the reason is empty if it is not worth a warning
        self._counter: _FlopCounter | None = None
        self._has_warned = False

    def installed(self) -> contextlib.AbstractContextManager[None]:
        return redirect_calls(self.redirects)

    def stacks_to_split(self, reason: str) -> list[str]:
        """Return the stacks that this rank cannot compile. `reason` is why the whole model was refused."""
        return [
            name
            for name, module in self._stacks.items()
            if name in self.refusals
            or self.redirects[module].has_inner_hooks()
            or (re.search(rf": in {re.escape(name)}[.:]", reason) and not any(module_hooks(vars(module))))
        ]

    def begin_step(self) -> None:
        """Apply what must not change between a forward and its recomputation."""
        if self._options is not self._steps.compiler.options:  # it has another backend now
            self._options, self._compiled = self._steps.compiler.options, {}
            self._twins.clear()
        for name, compiled in list(self._compiled.items()):
            compiled.begin_step()
            if compiled.is_unsteady and name != self._pipelined and not self._options.strict:
                self._refuse(name, _UNSTEADY.format(name=compiled.compiler.path))

    @property
    def plan(self) -> Plan | None:
        """The plan of the largest compiled module."""
        modules = [compiled for compiled in self._compiled.values() if compiled.cache.latest]
        largest = max(modules, key=lambda compiled: size_and_trainable(compiled.compiler.model), default=None)
        return list(largest.cache.latest.values())[-1].executable.plan if largest else None

    @contextlib.contextmanager
    def warning_once(self, reason: str) -> Iterator[None]:
        """Around a forward: say which code was refused, and what share of the FLOPs runs eagerly."""
        if self._has_warned or not (reason or any(self.refusals.values())):
            yield
            return
        self._counter = counter = _FlopCounter(self._weights)
        try:
            with counter:
                yield
        finally:
            self._counter = None
        self._has_warned = True
        # One for each line, with the innermost module that it was refused in.
        reasons = {
            text.partition(": in ")[0]: text for text in filter(None, (reason, *self.refusals.values()))
        }
        share = counter.eager / max(1, counter.eager + counter.compiled)
        warn(
            "This model cannot be traced in one piece, so some of its code runs eagerly, with its parameters "
            f"still sharded. {share:.1%} of the forward pass's FLOPs are not compiled.\n"
            + "\n".join(first_few(list(reasons.values()), 3))
            + "\nTo refuse such a model instead, pass strict=True to shardfx.compile."
        )

    def call(self, redirect: _Redirect, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        name, module = redirect.name, redirect.module
        if (
            not self._weights.gathers_on_access
            or name in self.refusals
            or name in self._weights.call.split_stacks
            or (name != self._pipelined and redirect.has_inner_hooks())
            or redirect.has_other_weights()
        ):
            return call_unredirected(module, args, kwargs)
        if not any(module_hooks(vars(module))):
            return self._try_compiled(
                name, args, kwargs, functools.partial(call_unredirected, module, args, kwargs)
            )
        own_forward = module.forward

        @functools.wraps(own_forward)
        def forward(*args: Any, **kwargs: Any) -> Any:
            with _attributes(module, {"forward": before, **redirect.no_hooks}):
                return self._try_compiled(name, args, kwargs, lambda: own_forward(*args, **kwargs))

        before = vars(module).get("forward")
        with _attributes(module, {"forward": forward}):
            return call_unredirected(module, args, kwargs)

    def _try_compiled(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], eagerly: Any) -> Any:
        with self._weights.gathering(False):
            compiled, call, choice = self._compiled.get(name) or self._add(name), None, None
            try:
                call = compiled.bind(args, kwargs)
                # An empty input, as for an expert without tokens, is not worth a program.
                choice = compiled.choose(call) if all(map(torch.numel, call.tensors.values())) else None
            except CompileError as error:
                if self._options.strict or not (error.is_untraceable or call is None):
                    raise
                self._refuse(name, str(error).removeprefix("in the top module: "))
            if choice and not compiled.can_run(choice):
                self._refuse(name, "")
            elif call and choice:
                if self._counter:
                    self._counter.compiled += forward_flops(choice.step)
                return compiled.run(call, choice)
        return eagerly()

    def _add(self, name: str) -> CompiledModule:
        kind, storage = (
            (CompiledStack, None) if name in self._stacks else (CompiledModule, self._weights.transfers.local)
        )
        originals = self._modules[name], self._steps.shards.parameters
        compiler = PartCompiler(self._steps.compiler, name, name == self._pipelined, storage, originals)
        self._compiled[name] = kind(self._steps, self._weights, compiler, self._twins[compiler.family])
        return self._compiled[name]

    def _refuse(self, name: str, reason: str) -> None:
        self.refusals[name] = reason
        self._compiled.pop(name, None)


class _Redirect:
    """Takes the calls of one module."""

    def __init__(self, modules: Modules, name: str, module: nn.Module, weights: Weights) -> None:
        self._modules, self.name, self.module = modules, name, module
        self._inner = [vars(descendant) for descendant in module.modules() if descendant is not module]
        self.no_hooks: dict[str, Any] = {key: type(vars(module)[key])() for key in GLOBAL_MODULE_HOOKS}
        self._tables, self._writes = weights.tables_of(module), weights.writes
        self._parameters = {name for table in self._tables for name in table.first_names}
        self._children = [
            (module_tables(vars(parent))[2], key, child)
            for parent in module.modules()
            for key, child in parent.named_children()
            if parameter_bytes(child)
        ]

    def has_other_weights(self) -> bool:
        """Whether the caller has written weights, or swapped them as `functional_call` does."""
        return (
            self._writes.has_written(self._parameters)
            or any(table.is_changed() for table in self._tables)
            or any(children.get(key) is not child for children, key, child in self._children)
            or (parametrizations_are_cached() and any(map(is_parametrized, self.module.modules())))
        )

    def has_inner_hooks(self) -> bool:
        """Hooks always run eagerly, since their purpose is often a side effect."""
        global_hooks = (hook for table in GLOBAL_MODULE_HOOKS.values() for hook in table.values())
        return not all(map(is_profiling_hook, global_hooks)) or any(map(any, map(module_hooks, self._inner)))

    @hidden_from_dynamo
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._modules.call(self, args, kwargs)


@contextlib.contextmanager
def _attributes(module: nn.Module, values: Mapping[str, Any]) -> Iterator[None]:
    """Set a module's attributes for a while. None removes one."""
    fields = vars(module)

    def assign(values: Mapping[str, Any]) -> None:
        for key, value in values.items():
            if value is None:
                fields.pop(key, None)
            else:
                fields[key] = value

    before = {key: fields.get(key) for key in values}
    assign(values)
    try:
        yield
    finally:
        assign(before)


class _FlopCounter(TorchDispatchMode):
    """Counts the FLOPs of eager code. torch's own counter would change which ops run."""

    supports_higher_order_operators = True

    def __init__(self, weights: Weights) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._weights, self.eager, self.compiled = weights, 0, 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, op = func(*args, **kwargs or {}), getattr(func, "overloadpacket", None)
        if op is aten._scaled_dot_product_flash_attention_for_cpu:
            op = aten._scaled_dot_product_flash_attention
        if op in flop_registry and self._weights.gathers_on_access:
            self.eager += flop_registry[op](*args, **kwargs or {}, out_val=result)
        return result
