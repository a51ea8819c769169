"""Record code that a trace cannot follow as one op, which runs it on real tensors at every step.

That is an `autograd.Function` that launches a raw kernel or reads values, or a custom op that is not pure.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction, Function

from shardfx.compiler.capture.random_ops import draws_nothing, named_arguments
from shardfx.compiler.capture.symbolic import Symbols, hinted
from shardfx.compiler.capture.trials import (
    Sample,
    at_hints,
    form_of,
    order_of,
    resized,
    result_shapes,
    try_backward,
    try_draws,
    try_forward,
    try_op_draws,
)
from shardfx.compiler.errors import CompileError
from shardfx.compiler.ir.graph import TensorType
from shardfx.compiler.ir.operands import map_tensors, tensors_in, written_by
from shardfx.compiler.ir.rule import dim_names
from shardfx.compiler.ops.functions import Invocation, UnsuitableCall, backward_name, has_setup_context
from shardfx.compiler.ops.kernels import NAMESPACE, Backward, Draws, Forward, Kernel, Terms, op_of
from shardfx.compiler.rules.custom import FUNCTION_RULES, UserRule, terms_of
from shardfx.compiler.rules.table import RULES
from shardfx.compiler.rules.third_party import RULES_BY_NAME
from shardfx.compiler.state.code import is_users
from shardfx.compiler.torch_private import OpOverload, function_of_context

# Of a dim that a rule names, in a trial. The global batch may not fit on one device.
_LARGEST_NAMED_SIZE = 32


def _subclasses(kind: Any) -> list[Any]:
    return [subclass for child in kind.__subclasses__() for subclass in (child, *_subclasses(child))]


def failing_functions(error: BaseException) -> list[type]:
    """Return the innermost third-party Function that was running when `error` was raised, if one was."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        values = inspect.getargvalues(frame)
        first = values.locals.get(values.args[0]) if values.args else None
        if isinstance(first, BackwardCFunction):
            functions = [function_of_context(first)]
        elif frame.f_code.co_name == "forward" and values.args[:1] != ["self"]:
            functions = [
                function
                for function in filter(has_setup_context, _subclasses(Function))
                if getattr(inspect.unwrap(function.forward), "__code__", None) is frame.f_code
            ]
        else:
            continue
        if functions := [function for function in functions if is_users(function.__module__)]:
            return functions
    return []


def _call(
    kernel: Kernel, tensors: Sequence[Tensor], shapes: Sequence[Any], numbers: Any, device: torch.device
) -> list[Tensor]:
    seed = [torch.randint(2**62, (), device=device)] if kernel.draws.from_torch else []
    sizes = [size for shape in shapes for size in shape]
    results: list[Tensor] = op_of(kernel)([*tensors, *seed], sizes, *numbers)
    return results


def _orders(tensors: Sequence[Tensor]) -> tuple[tuple[int, ...] | None, ...]:
    return tuple(order_of(TensorType.of(tensor)) for tensor in tensors)


def op_draws(op: OpOverload, args: Any, kwargs: dict[str, Any], device: torch.device | None) -> Draws:
    """Find out whether a call of a custom op is random. `device` is None if this process does not have it."""
    arguments, is_tagged = named_arguments(op, args, kwargs), torch.Tag.nondeterministic_seeded in op.tags
    # Attention libraries do not tag their ops as random, but they all have this argument.
    if is_tagged or "dropout_p" in arguments:
        return Draws(from_torch=not draws_nothing(arguments))
    if device is None or str(op) in RULES_BY_NAME:
        return Draws()
    try:
        invocation, operands, numbers = Invocation.of(op, args, kwargs, device.type)
    except UnsuitableCall:
        return Draws()
    call, rule = (
        Sample(invocation, tuple(map(TensorType.of, operands)), tuple(numbers), device),
        RULES.get(op),
    )
    with contextlib.suppress(CompileError):  # the passes report a rule that does not fit
        if isinstance(rule, UserRule):
            call = _shrunk(call, terms_of(rule.text, invocation.optional_tensors))
    return try_op_draws(at_hints(call))


def is_custom(op: OpOverload) -> bool:
    return op.namespace not in ("aten", "prims", "shardfx", NAMESPACE)


def record_op(
    op: OpOverload, args: Any, kwargs: dict[str, Any], fake_result: Any, device: torch.device, draws: Draws
) -> Any:
    """Record a custom op as a functional one, and then a copy into each argument that it writes to."""
    invocation, operands, numbers = Invocation.of(op, args, kwargs, device.type)
    draws = draws if operands else draws._replace(from_torch=True)  # the seed then gives the device
    targets = set(map(id, written_by(op, args, kwargs)))
    written = tuple(at for at, tensor in enumerate(operands) if id(tensor) in targets)
    outputs = tensors_in(fake_result)
    returned = tuple(at for at in written if not any(output is operands[at] for output in outputs))
    fakes = [*outputs, *(operands[at] for at in returned)]
    rule, terms = RULES.get(op), None
    if isinstance(rule, UserRule) and not draws.from_torch:
        terms = terms_of(rule.text, invocation.optional_tensors, [True] * len(fakes))
    forms = tuple(form_of(TensorType.of(fake)) for fake in fakes)
    kernel = Kernel(invocation, _orders(operands), forms, written, returned, draws, terms)
    results = _call(kernel, operands, [fake.shape for fake in fakes], numbers, device)
    new = {
        id(fake): fake.copy_(result) if id(fake) in targets else result
        for fake, result in zip(fakes, results, strict=True)
    }
    return map_tensors(fake_result, lambda fake: new[id(fake)])


class _Application:
    """One `apply` of a Function in a trace."""

    def __init__(self, owner: OpaqueFunctions, function: type, args: Any, kwargs: Any) -> None:
        self._owner, device = owner, owner.device
        invocation, operands, numbers = Invocation.of(function, args, kwargs, device.type)
        if not operands:
            raise UnsuitableCall("this kernel takes no tensor. Pass it the tensor that it writes to.")
        self._types, self._arity = tuple(map(TensorType.of, operands)), len(args)
        indices = invocation.arguments(range(len(invocation.slots)))[0]
        self._positions = {indices[at]: at for at, arg in enumerate(args) if isinstance(arg, Tensor)}
        call = Sample(invocation, self._types, tuple(numbers), device)
        rule = FUNCTION_RULES.get(function)
        with owner.paused():
            small = _shrunk(call, terms_of(rule.text, invocation.optional_tensors)) if rule else call
            draws = try_draws(at_hints(small))
            if draws.from_torch:
                rule, small = None, call  # each shard would draw the same values
            self._sample, shapes = at_hints(small), result_shapes(small, owner.symbols)
            trial = self._trial = try_forward(self._sample)
        self._terms, handed = None, trial.kept
        if rule:
            own = terms_of(rule.text, invocation.optional_tensors, trial.outputs or [True])
            self._terms = own._replace(results=(*own.results, *(own.operands[at] for at in trial.returned)))
            shapes = _named_shapes(self._terms, self._types, shapes)
            if rule.summed:  # the gradients lack a dim, whose split then reaches backward only through these
                handed = tuple(sorted({*handed, *range(len(operands))} - {*trial.written}))
        forms = tuple(map(form_of, trial.results))
        self._kernel = Forward(
            invocation,
            _orders(operands),
            forms,
            trial.written,
            trial.returned,
            draws,
            self._terms,
            handed,
        )
        *results, context = _call(
            self._kernel, operands, [*shapes, [max(2, trial.private_bytes)]], numbers, device
        )
        values = [*operands, *results]
        for at, new in zip(trial.written, trial.new_values, strict=True):
            # Through `data`, because a raw write does not count as a new version for autograd.
            operands[at].data.copy_(results[new])
            if at in trial.dirty:
                results[new] = operands[at]
            if owner.is_state(operands[at]):  # backward may write to it again
                values[len(operands) + new] = operands[at]
        self._saved = [*(values[at] for at in handed), context]
        self._dirty = [operands[at] for at in trial.dirty]
        self._non_differentiable = [results[at] for at in trial.non_differentiable]
        remaining = iter(results)
        self._output = (
            results[0]
            if trial.outputs is None
            else tuple(next(remaining) if is_tensor else None for is_tensor in trial.outputs)
        )

    def take_output(self) -> Any:
        return vars(self).pop("_output")

    def set_up(self, context: Any) -> None:
        context.application = self
        context.set_materialize_grads(False)
        # Popped, since the context must refer to tensors only through autograd, which checkpointing hooks.
        context.save_for_backward(*vars(self).pop("_saved"))
        context.mark_dirty(*vars(self).pop("_dirty"))
        context.mark_non_differentiable(*vars(self).pop("_non_differentiable"))

    def backward(self, saved: Sequence[Tensor], grads: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
        forward, (*handed, context) = self._kernel, saved
        if torch.is_grad_enabled():
            raise CompileError(
                f"this differentiates the backward of {forward.name}, which cannot be traced. "
                "Use a plain PyTorch form of that function, or leave out create_graph=True."
            )
        given = {at: grad for at, grad in enumerate(grads) if grad is not None}
        with self._owner.paused():
            trial = try_backward(self._sample, tuple(given))
        operands, wanted = [*given.values(), *handed], tuple(trial.grads)
        written = [at for at, position in enumerate(given) if position in trial.written_grads]
        changed = [at for at, value in enumerate(forward.handed, len(given)) if value in trial.written_values]
        # Other writes only use dead memory as scratch space.
        returned = tuple(at for at in changed if self._owner.is_state(operands[at]))
        terms = self._terms
        if terms:
            values, tensor_outputs = terms.operands + terms.results, self._trial.outputs or [True]
            taken = [terms.results[sum(tensor_outputs[:at])] for at in given]
            taken += [values[at] for at in forward.handed]
            produced = [*(terms.operands[at] for at in wanted), *(taken[at] for at in returned)]
            terms = Terms(terms.text, tuple(taken), tuple(produced))
        types = [*trial.grads.values(), *(TensorType.of(operands[at]) for at in returned)]
        kernel = Backward(
            forward.invocation,
            _orders(operands),
            tuple(map(form_of, types)),
            (*written, *changed),
            returned,
            Draws(),
            terms,
            tuple(given),
            wanted,
        )
        shapes = [*(self._types[at].shape for at in wanted), *(operands[at].shape for at in returned)]
        results = _call(kernel, [*operands, context], shapes, (), context.device) if shapes else []
        for at, new in zip(returned, results[len(wanted) :], strict=True):
            operands[at].data.copy_(new)
        by_position = {self._positions[at]: result for at, result in zip(wanted, results, strict=False)}
        return tuple(map(by_position.get, range(self._arity)))


def _shrunk(call: Sample, terms: Terms) -> Sample:
    """Return the call with small sizes for the dims that its rule names, unless the kernel refuses those."""
    operands = []
    for term, kind in zip(terms.operands, call.operands, strict=True):
        named = zip(_names(terms, term, kind.shape), kind.shape, strict=True)
        shape = [min(hinted(size), _LARGEST_NAMED_SIZE) if name else size for name, size in named]
        operands.append(resized(kind, shape))
    try:
        try_draws(at_hints(small := call._replace(operands=tuple(operands))))
    except CompileError:
        return call
    return small


def _named_shapes(terms: Terms, operands: Sequence[TensorType], shapes: list[list[int]]) -> list[list[int]]:
    """Give the results' named dims the sizes that the operands have."""
    sizes = {
        name: size
        for term, kind in zip(terms.operands, operands, strict=True)
        for name, size in zip(_names(terms, term, kind.shape), kind.shape, strict=True)
        if name and hinted(size) != 1
    }
    return [
        [
            sizes.get(name, size) if name and hinted(size) != 1 else size
            for name, size in zip(_names(terms, term, shape), shape, strict=True)
        ]
        for term, shape in zip(terms.results, shapes, strict=True)
    ]


def _names(terms: Terms, term: str, shape: Sequence[int]) -> list[str | None]:
    try:
        return dim_names(term, hinted(tuple(shape)))
    except ValueError as error:
        raise CompileError(
            f"the rule {terms.text!r} does not fit this call: {error}. Correct its register_rule call."
        ) from None


class _MethodInTrace:
    """A static method that is `traced` in the thread that traces. Other threads get `original` itself."""

    def __init__(self, owner: OpaqueFunctions, original: Any, traced: Callable[..., Any]) -> None:
        self._owner, self._original, self._traced = owner, original, functools.wraps(original)(traced)

    def __get__(self, instance: object, kind: type) -> Any:
        return self._traced if threading.get_ident() == self._owner.thread else self._original


class OpaqueFunctions:
    """While it is `active`, applying one of `functions`, or one that has a rule, records a kernel op."""

    def __init__(
        self,
        functions: Collection[type],
        device: torch.device,
        symbols: Symbols | None,
        is_state: Callable[[Tensor], bool],
    ) -> None:
        """`is_state` tells the tensors whose values outlast the step."""
        self.device, self.symbols, self.is_state = device, symbols, is_state
        # A subclass inherits the replaced methods, so it needs replacements of its own.
        self._functions = {
            function for base in (*functions, *FUNCTION_RULES) for function in (base, *_subclasses(base))
        }
        self.thread: int | None = threading.get_ident()  # None while a trial runs the Function's own code

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        thread, self.thread = self.thread, None
        try:
            yield
        finally:
            self.thread = thread

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Give the third party's classes other methods in this thread, since `apply` has no hook."""
        replacements = {
            (function, name): _MethodInTrace(self, getattr(function, name), method)
            for function in self._functions
            for name, method in self._methods(function).items()
        }
        originals = {(function, name): vars(function).get(name) for function, name in replacements}
        try:
            for (function, name), method in replacements.items():
                setattr(function, name, method)
            yield
        finally:
            for (function, name), original in originals.items():
                if original is None:
                    delattr(function, name)
                else:
                    setattr(function, name, original)

    def _methods(self, function: type) -> dict[str, Callable[..., Any]]:
        pending: list[_Application] = []

        def forward(*args: Any, **kwargs: Any) -> Any:
            pending.append(_Application(self, function, args, kwargs))
            return pending[-1].take_output()

        def setup_context(context: Any, *unused: Any) -> None:
            pending.pop().set_up(context)

        def forward_with_context(context: Any, /, *args: Any, **kwargs: Any) -> Any:
            output = forward(*args, **kwargs)
            setup_context(context)
            return output

        def backward(context: Any, *grads: Tensor | None) -> Any:
            return context.application.backward(context.saved_tensors, grads)

        if has_setup_context(function):
            return {"forward": forward, "setup_context": setup_context, backward_name(function): backward}
        return {"forward": forward_with_context, backward_name(function): backward}
