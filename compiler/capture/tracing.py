"""Trace one call of a model, and leave the model as it was."""

from __future__ import annotations

import contextlib
import functools
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from shardfx.compiler.capture.call import Call, Loss
from shardfx.compiler.capture.errors import PlacedError, refusal, untraceable
from shardfx.compiler.capture.functionalize import finish
from shardfx.compiler.capture.interrupts import deferring_interrupts
from shardfx.compiler.capture.kernels import failing_functions
from shardfx.compiler.capture.repeatable import activations, check_repeatable
from shardfx.compiler.capture.run_model import ModelRun
from shardfx.compiler.capture.same_path import SamePath
from shardfx.compiler.capture.trials import try_op_draws
from shardfx.compiler.capture.value_reads.assertions import Checked
from shardfx.compiler.capture.value_reads.layerdrop import LayerDrop, trace_with_skips
from shardfx.compiler.capture.value_reads.one_sided import Assumption, trace_one_side
from shardfx.compiler.errors import CompileError, SpecError
from shardfx.compiler.ir.graph import Port, info, outputs, phase, placeholders
from shardfx.compiler.ir.mesh import Mesh
from shardfx.compiler.ir.sizes import NO_SIZES, Bindings, HostInt
from shardfx.compiler.ir.trace import WITH_BACKWARD, WITH_LOSS, Trace
from shardfx.compiler.ops.functions import UnsuitableCall
from shardfx.compiler.pytrees import Tree, flatten, unflatten
from shardfx.compiler.spec import Spec
from shardfx.compiler.state.effects import Snapshot
from shardfx.compiler.state.python_state import State
from shardfx.compiler.torch_private import MODULE_CONVERSION, ignoring_torch_compile, unobserved

_CONVERTS = (
    "this moves or casts a module inside the step. Remove it: shardfx puts the model on its device, and any "
    "other module belongs there before the first call."
)
_WRITES_LEAF = "this changes an input or a parameter in place. Change a clone() of it."
_UNTRACEABLE = (
    "If the model runs in plain PyTorch, write this line with torch ops alone, "
    "or wrap it in a torch.library.custom_op that has a fake implementation."
)
_MODEL_CALL = "The inputs go to the model as they are. To take others, such as labels, pass loss= to compile."
_LOSS_CALL = (
    "The loss is called as loss(model, *args, **kwargs), and runs the model itself: "
    "loss=lambda model, x, y: criterion(model(x), y)."
)


@dataclass(frozen=True)
class OutputSpec:
    """Puts real tensors where the traced result had fake ones."""

    tree: Tree
    others: dict[str, object]
    numbers: dict[str, int]

    def __call__(self, tensors: Sequence[Tensor], sizes: Bindings = NO_SIZES) -> Any:
        others = {
            name: value.value(sizes) if isinstance(value, HostInt) else value
            for name, value in self.others.items()
        }
        result = unflatten(self.tree, others | {name: tensors[at] for name, at in self.numbers.items()})
        return result.passed() if isinstance(result, Checked) else result


def _take_apart(result: Any) -> tuple[list[Tensor], OutputSpec]:
    leaves: dict[str, object] = {}
    tree = flatten(result, "result", leaves)
    tensors = {id(leaf): leaf for leaf in leaves.values() if isinstance(leaf, Tensor)}
    order = {key: at for at, key in enumerate(tensors)}
    numbers = {name: order[id(leaf)] for name, leaf in leaves.items() if id(leaf) in order}
    others = {name: leaf for name, leaf in leaves.items() if name not in numbers}
    return list(tensors.values()), OutputSpec(tree, others, numbers)


def _trace(step: ModelRun, state: State, twice: bool, path: SamePath | None) -> Trace:
    recorder = step.recorder
    step.swap_in()
    before = state.now()
    snapshot, draws = Snapshot(before), before.draws(twice)
    outcome = step.run(step.call.mode in WITH_BACKWARD, path)
    results, rebuild = _take_apart(outcome.result)
    # As outputs, collectives run even on a rank that ignores their results. The others wait for it.
    results += outcome.exchanged
    outputs = {Port("result", str(at)): tensor for at, tensor in enumerate(results)}
    outputs |= outcome.grads
    outputs |= {Port("buffer", name): value for name, value in step.changed_buffers().items()}
    nodes = {port: recorder.node(tensor) for port, tensor in outputs.items()}
    read = None if recorder.known.sources is None else tuple(recorder.known.sources.values())
    writes = snapshot.writes(
        activations(step, nodes), lambda tensor: recorder.known.value_of(tensor, recorder.node(tensor))
    )
    check_repeatable(step, before, draws, outcome, nodes, lambda result: _take_apart(result)[0], twice)
    graph = finish(recorder, list(nodes.values()))
    if step.call.mode == "autograd":
        _refuse_writes_in_backward(graph, list(outputs))
    if recorder.symbols:
        rebuild = replace(rebuild, others=recorder.symbols.read_leaves(rebuild.others))
    constants = {}
    for node in placeholders(graph):
        port = info(node).port
        if port is not None and port.kind in ("constant", "key") and not node.users:
            graph.erase_node(node)
        elif port is not None and port.kind == "constant":
            constants[port.name] = recorder.constants[port.name]
    trace = Trace(graph, tuple(outputs), constants, tuple(step.constraints.sites), rebuild)
    return replace(trace, read=read, grads_read=tuple(step.grads_read), writes=writes)


def _refuse_writes_in_backward(graph: fx.Graph, ports: Sequence[Port]) -> None:
    for port, node in zip(ports, outputs(graph), strict=True):
        if port.kind in ("result", "buffer") and phase(node) == "backward":
            raise refusal(
                info(node).origin,
                f"the backward pass changes the {port.kind} {port.name}, but with autograd=True forward has "
                "already returned it. If checkpointing repeats this layer, use the spec's `recompute` "
                "statement instead.",
            )


@deferring_interrupts()
def capture(
    model: nn.Module,
    call: Call,
    *,
    loss: Loss | None,
    spec: Spec,
    mesh: Mesh,
    device: torch.device,
    twice: bool = True,
    one_sided: bool = True,
) -> Trace:
    """Trace `call` for `device`. No value of a parameter, buffer or input is read.

    With `twice`, the forward pass is always traced again, which finds code that reads a clock. With
    `one_sided`, a branch of which only one side can be traced becomes an assertion.
    """

    opaque: dict[type, PlacedError] = {}  # the Functions that cannot be traced, and why

    def trace(assumption: Assumption, call: Call, drop: LayerDrop, twice: bool) -> Trace:
        """Try again for each Function that turns out to need an op of its own."""
        while True:
            path = SamePath() if call.varying else None
            try:
                return attempt(assumption, call, drop, twice, path)
            except PlacedError as error:
                if isinstance(error.reason, UnsuitableCall) and opaque:
                    raise opaque.popitem()[1] from None
                functions = failing_functions(error.__context__ or error)
                # One that fails only for sizes that vary is better traced for each size.
                if opaque.keys() >= set(functions) or (path and path.is_in_second_pass):
                    raise
                opaque.update(dict.fromkeys(functions, error))
                assumption.needed = False

    def attempt(
        assumption: Assumption, call: Call, drop: LayerDrop, twice: bool, path: SamePath | None
    ) -> Trace:
        if path:
            fixed, undecided = replace(call, varying={}), LayerDrop(drop.runs_on, drop.outcomes, drop.literal)
            with _running(model, fixed, loss, spec, mesh, device, undecided, assumption) as (step, _):
                step.opaque_functions = opaque
                step.swap_in()
                step.run(backward=False, watch=path)
        with _running(model, call, loss, spec, mesh, device, drop, assumption) as (step, state):
            step.opaque_functions = opaque
            return _trace(step, state, twice, path)

    def trace_assuming(assumption: Assumption) -> Trace:
        return trace_with_skips(functools.partial(trace, assumption), call, twice)

    def trace_all() -> Trace:
        return trace_one_side(trace_assuming) if one_sided else trace_assuming(Assumption(False))

    try:
        with unobserved(), ignoring_torch_compile(model):
            trials = try_op_draws.cache_info().misses
            # What a custom op does to Python state in its trial is not the model's doing, so trace again.
            try:
                traced = trace_all()
            except PlacedError:
                if try_op_draws.cache_info().misses == trials:
                    raise
                return trace_all()
            return trace_all() if traced.writes and try_op_draws.cache_info().misses != trials else traced
    except PlacedError as error:
        # A traceback shows the class, which should be the one that the docs name.
        raise untraceable(str(error)) from error.__cause__


@contextlib.contextmanager
def _running(
    model: nn.Module,
    call: Call,
    loss: Loss | None,
    spec: Spec,
    mesh: Mesh,
    device: torch.device,
    drop: LayerDrop,
    assumption: Assumption,
) -> Iterator[tuple[ModelRun, State]]:
    """Give errors their place in the user's code, and afterwards put the model back as it was."""
    original = Snapshot(State(model, loss, call.others))
    rewind = original.state.save_generators() if call.per_rank else None
    try:
        with torch.inference_mode(False):
            step = ModelRun(model, call, loss, spec, mesh, device, drop, assumption)
            try:
                yield step, original.state
            except (PlacedError, SpecError):
                raise
            except CompileError as error:
                message = _CONVERTS if _converts_a_module(error) else error
                raise refusal(step.origins.of_error(error), message) from None
            except Exception as error:
                origin = step.origins.of_error(error)
                if _converts_a_module(error):
                    raise refusal(origin, _CONVERTS) from error
                if "leaf Variable that requires grad" in str(error):
                    raise refusal(origin, _WRITES_LEAF) from error
                advice = _UNTRACEABLE
                if isinstance(error, TypeError) and not origin.file:
                    advice = _LOSS_CALL if loss is not None and call.mode in WITH_LOSS else _MODEL_CALL
                raise refusal(origin, f"tracing raised {type(error).__name__}. {error}\n{advice}") from error
            finally:
                step.close()
    except PlacedError:
        if rewind:  # the code may now run eagerly, and must find its counters and generators as they were
            original.restore(everything=True)
            rewind()
        raise
    finally:
        original.restore()


def _converts_a_module(error: Exception) -> bool:
    return any(frame.f_code is MODULE_CONVERSION for frame, _ in traceback.walk_tb(error.__traceback__))
