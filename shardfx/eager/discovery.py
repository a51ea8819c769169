"""Finds out from an example which modules will be compiled, by running the unsharded model in one process."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from shardfx.compiler.capture import Call
from shardfx.compiler.capture.on_host import OnHost
from shardfx.compiler.capture.precision import precision
from shardfx.compiler.capture.run_model import run_model
from shardfx.compiler.errors import CompileError, ShardfxError
from shardfx.compiler.state.effects import Snapshot
from shardfx.compiler.state.python_state import State
from shardfx.compiler.torch_private import call_unredirected, redirect_calls, unobserved
from shardfx.eager.parts import PartCompiler, compilable_modules, parameter_bytes, size_and_trainable
from shardfx.frontend import Arguments, Compiler
from shardfx.passes.pipeline.assign_stages import Stages
from shardfx.runtime.model.members import copies_of_buffers

_Result = TypeVar("_Result")


class Part(NamedTuple):
    compiler: PartCompiler
    example: Arguments


class _Enough(BaseException):
    """Ends the model's run. Its own handlers do not catch this."""


def traceable_parts(whole: Compiler, call: Call, reason: str, only_largest: bool) -> list[Part]:
    """Return the outermost modules that can be traced, each with its first arguments, the largest first.

    `reason` is why the model cannot be. Under a pipeline, the first part is the one to cut.
    """
    model, parts, refused = whole.model, dict[str, Part](), set[str]()
    if any(tensor.is_meta for tensor in (*model.parameters(), *call.tensors.values())):
        raise CompileError(
            f"Finding the modules that can be traced takes a run of the example, so neither it nor the model "
            f"may be on the meta device.\n{reason}".strip()
        )
    sizes = {name: parameter_bytes(module) for name, module in model.named_modules()}
    depth = 0  # of the calls inside a part

    def visit(name: str, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal depth
        is_inside = bool(depth)
        depth += 1
        try:
            if not is_inside and name not in parts and name not in refused:
                try_part(name, (args, kwargs))
            if is_inside or name in parts:
                return call_unredirected(module, args, kwargs)
        finally:
            depth -= 1
        return call_unredirected(module, args, kwargs)

    def try_part(name: str, example: Arguments) -> None:
        compiler = PartCompiler(whole, name, is_pipelined=False)
        try:
            with unobserved():
                compiler.trace(compiler.bind_example(example))
        except CompileError as error:
            if not error.is_untraceable or whole.options.strict:
                raise
            refused.add(name)
            return
        parts[name] = Part(compiler, example)
        if only_largest and 2 * sizes[name] > sizes[""]:
            raise _Enough

    redirects: dict[nn.Module, Callable[..., Any]] = {
        module: functools.partial(visit, name, module) for name, module in compilable_modules(whole).items()
    }
    snapshot = Snapshot(State(model, whole.options.loss, call.others))
    rewind = snapshot.state.save_generators()
    try:
        with (
            contextlib.suppress(_Enough),
            torch.random.fork_rng(devices=[]),
            copies_of_buffers(model),
            redirect_calls({module: _Opaque(function) for module, function in redirects.items()}),
            torch.no_grad(),
            precision(whole.spec, torch.device("cpu")),
            OnHost(),
        ):
            run_model(model, whole.options.loss, call)
    except ShardfxError:
        raise
    except Exception as error:
        raise CompileError(f"The example fails in eager PyTorch. {type(error).__name__}: {error}") from error
    finally:
        snapshot.restore(everything=True)
        rewind()
    ordered = sorted(parts.values(), key=lambda part: size_and_trainable(part.compiler.model), reverse=True)
    if ordered and whole.spec.pipeline:
        ordered[0] = ordered[0]._replace(compiler=PartCompiler(whole, ordered[0].compiler.name, True))
    return ordered


def whole_or_parts(
    whole: Compiler, attempt: Callable[[], _Result], otherwise: Callable[[str], _Result]
) -> _Result:
    """Return `attempt()` or, if the model has eager modules, `otherwise(reason)`."""
    reason = ""
    if not whole.eager:
        try:
            return attempt()
        except CompileError as error:
            if not (error.is_untraceable and whole.allows_eager):
                raise
            reason = str(error)
    return otherwise(reason)


def decide_stages(whole: Compiler, call: Call) -> None:
    """Under a pipeline, cut the model or its largest compiled module. All stages store other weights."""

    def cut_largest(reason: str) -> None:
        part, example = largest_part(whole, call, reason)
        try:
            part.decide_stages(part.bind_example(example))
        except ShardfxError as error:
            cause = f"The model has eager modules, so the pipeline can cut only {part.path}.\n{reason}"
            error.args = (f"{error}\n{cause}".strip(),)
            raise
        assert part.stages
        stages = {part.first_names[name]: stage for name, stage in part.stages.params.items()}
        whole.stages, whole.pipelined = Stages(part.stages.cuts, stages), (part.name, reason)

    if whole.spec.pipeline:
        whole_or_parts(whole, lambda: whole.decide_stages(call), cut_largest)


def largest_part(whole: Compiler, call: Call, reason: str) -> Part:
    if parts := traceable_parts(whole, call, reason, only_largest=True):
        return parts[0]
    raise CompileError(f"This needs a compiled module, but all of the model runs eagerly.\n{reason}".strip())


class _Opaque:
    """Calls a function, whose variables the guards' walk of the model does not enter."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)
