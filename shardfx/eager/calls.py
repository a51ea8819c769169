"""A call of a model whose top module runs eagerly.

    check that all ranks make the call
    run the model's code            modules.py   compiles the modules that it calls, where it can
                                    weights.py   gathers the weights that it reads
                                    writes.py    keeps what it writes to them
    serve the shards that are not done yet       rounds.py

Backward is torch's own. It ends in one node for the whole call, which gives the parameters their gradients.
"""

from __future__ import annotations

import contextlib
import pickle
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardfx.compiler.capture import Call
from shardfx.compiler.capture.precision import precision
from shardfx.compiler.capture.run_model import run_model
from shardfx.compiler.errors import CompileError, RunError
from shardfx.compiler.ir.checksums import checksum
from shardfx.compiler.ir.graph import Port
from shardfx.compiler.ir.trace import WITH_BACKWARD, Mode
from shardfx.compiler.pytrees import flatten, unflatten
from shardfx.compiler.torch_private import (
    after_this_backward,
    collectives_begun,
    ends_recomputation,
    hidden_from_dynamo,
    running_autograd_number,
    version,
)
from shardfx.eager.modules import Modules
from shardfx.eager.weights import CallContext, Weights
from shardfx.eager.writes import refusal
from shardfx.frontend import Arguments
from shardfx.runtime.checkpoint.generators import global_generators
from shardfx.runtime.cluster.consistency import gather_bytes
from shardfx.runtime.model.gradients import as_gradient
from shardfx.runtime.model.members import copies_of_buffers
from shardfx.runtime.model.misuse import refuse_backward
from shardfx.runtime.model.replaced_parameters import mark_missing_gradients
from shardfx.runtime.model.tensor import laid_out_like, not_averaged
from shardfx.steps.autograd import guard_hooks, returned_parameters
from shardfx.steps.calls import Steps, refuse_own_gradient, refuse_seeded_recomputation

Gradients = dict[str, Tensor | None]


@dataclass(eq=False)
class _Call(CallContext):
    number: int = 0
    versions: dict[str, tuple[int, int]] = field(default_factory=dict)  # of the parameters, after forward
    needed: set[str] = field(default_factory=set)  # the weights whose changes autograd would not notice
    backward: contextlib.ExitStack | None = None  # while that runs
    # The parameters whose gradients the caller takes, if none go to `.grad`.
    returned: Sequence[str] | None = None
    gradients: Gradients | None = None  # for `value_and_grad`


class EagerCalls:
    def __init__(self, steps: Steps) -> None:
        self._steps, self._shards, self._world = steps, steps.shards, steps.shards.world
        self._weights = Weights(steps)
        self._rounds, self.modules = self._weights.rounds, Modules(steps, self._weights)
        self._calls = self._forwards = self._installs = 0  # those made, those running, and their needs
        self._uninstall = contextlib.ExitStack()
        self._buffer_types: dict[str, Any] = {}
        self._split_stacks: dict[Mode, set[str]] = {}
        self._empty_results: dict[Mode, Any] = {}
        self._has_run: set[Mode] = set()
        self._awaiting_backward: weakref.WeakSet[_Call] = weakref.WeakSet()

    def call(
        self,
        name: str,
        mode: Mode,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        parameters: Mapping[str, Tensor] | None = None,
    ) -> tuple[Any, Gradients]:
        """Return the call's result and, with other values as `parameters`, the shards of their gradients."""
        steps, shards, world = self._steps, self._shards, self._world
        may_be_alone = mode == "forward" and not torch.is_grad_enabled()
        read = steps.forward_read() if may_be_alone else None
        steps.follow_torch_compile()
        with self._weights.gathering(False), world.consistency_check(name, read) as check:
            given = steps.bind(check, mode, args, kwargs)
            shards.check_structure()
            steps.inputs.compare_values(check, given, wait=not self._calls)
            stored = {name: shards.local(name) for name in shards.parameters}
            stored = stored if parameters is None else shards.locals_of(parameters)
            check.payload = self.modules.stacks_to_split(steps.refusals[mode])
        if read is not None and read.is_alone:
            return steps.run_alone(read, args, kwargs), {}
        # Shards that ran one stack in different ways would have to take turns.
        if running_autograd_number() is None or mode not in self._split_stacks:
            self._split_stacks[mode] = {name for names in check.payloads for name in names}
        call = self._begin(mode, stored, returns_gradients=parameters is not None)
        padded = steps.inputs.padded(given)
        is_trial = parameters is not None or padded.is_empty
        with copies_of_buffers(shards.model) if is_trial else contextlib.nullcontext():
            with self._undoing_refusals_on_error(mode), self._forward(call):
                # A batch without samples needs only the structure of a result.
                if not (padded.is_empty and mode in self._empty_results):
                    result, loss = (
                        self._run(padded.call, None) if padded.is_empty else self._run(given, (args, kwargs))
                    )
                    self._empty_results[mode] = _map_tensors(result, _without_samples)
            if padded.is_empty:
                result, loss = (
                    _map_tensors(self._empty_results[mode], self._zeros),
                    torch.zeros((), device=world.device),
                )
            if mode == "train":
                with torch.enable_grad():
                    self._joined(call, loss).backward()
        steps.counter += parameters is None
        if mode == "autograd":
            return self._joined(call, result), {}
        result = _map_tensors(
            result, lambda tensors: [refuse_backward(tensor.detach()) for tensor in tensors]
        )
        return result, call.gradients or {}

    def _begin(self, mode: Mode, stored: Mapping[str, Tensor], returns_gradients: bool) -> _Call:
        """Return the call's context. If it has a backward, its token leads to the node that ends that."""
        steps, self._calls = self._steps, self._calls + 1
        if self._calls == 1:
            with self._world.abort_on_error("connecting the data shards"):
                self._weights.transfers.connect()
            self._buffer_types = self._current_buffer_types()
        if running_autograd_number() is None:
            self._rounds.reset()
            self._rounds.accumulates = not returns_gradients
            self.modules.begin_step()
        syncs = steps.syncs or returns_gradients
        call = _Call(stored, syncs, self._resume, split_stacks=self._split_stacks[mode], number=self._calls)
        if returns_gradients:
            call.gradients = {}
        else:
            steps.data_shards.before_forward((), mode in WITH_BACKWARD and steps.syncs)
        if mode in WITH_BACKWARD:
            trained = {
                name: parameter
                for name, parameter in self._shards.parameters.items()
                if parameter.requires_grad
            }
            if mode == "train" and not trained:
                raise CompileError(
                    "The loss depends on no trainable parameter. Unfreeze one, or call evaluate."
                )
            leaves: dict[Port, Tensor] = {
                Port("grad", name): parameter for name, parameter in trained.items()
            }
            guard_hooks(steps, leaves)
            leaves = ({} if returns_gradients else leaves) | {Port("input_grad", ""): self._new_leaf()}
            with torch.inference_mode(False), torch.enable_grad():
                call.token = _Parameters.apply(self, call, leaves, *leaves.values())  # type: ignore[no-untyped-call]
        return call

    def _run(self, call: Call, arguments: Arguments | None) -> Any:
        """Run the model on the caller's own `arguments`, unless their tensors have to be replaced."""
        world, compiler = self._world, self._steps.compiler
        moved = {
            name: world.upload(tensor)
            for name, tensor in call.tensors.items()
            if tensor.device != world.device
        }
        arguments = arguments if arguments and not moved else call.with_tensors(moved).arguments()
        collectives = collectives_begun(dist.group.WORLD)
        with (
            self.modules.warning_once(self._steps.refusals[call.mode]),
            self._random_streams(),
            torch.set_grad_enabled(call.mode in WITH_BACKWARD),
            precision(compiler.spec, world.device),
            self._weights.saving_references(),
        ):
            result = run_model(compiler.model, compiler.options.loss, call, arguments)
        if len(self._steps.peers.ranks) > 1 and collectives_begun(dist.group.WORLD) != collectives:
            raise RunError(
                f"The model calls torch.distributed among all {world.size} ranks, but mesh {compiler.mesh} "
                f"has {self._steps.inputs.count} data shards. Pass a group with one rank of each."
            )
        return result

    @contextlib.contextmanager
    def _undoing_refusals_on_error(self, mode: Mode) -> Iterator[None]:
        """Forget why tracing failed if the eager run fails too. The batch may be at fault, not the model."""
        refusals, compiler = dict(self.modules.refusals), self._steps.compiler
        try:
            yield
        except Exception as error:
            if not ends_recomputation(error):
                self.modules.refusals = refusals
                if not (mode in self._has_run or compiler.eager or compiler.pipelined):
                    self._steps.refusals.pop(mode, None)
            raise
        self._has_run.add(mode)

    @contextlib.contextmanager
    def _forward(self, call: _Call) -> Iterator[None]:
        """Around the model's code. If that fails on one rank, all raise."""
        interrupted = self._weights.call if self._installs else None
        self._forwards += 1
        before = self._versions() if self._awaiting_backward else {}
        try:
            with self._installed():
                self._weights.switch_to(call)
                try:
                    yield
                    call.needed = self._weights.writes.regathered | self._weights.writes.compiled
                    written = self._weights.take_writes()
                    if written and call.gradients is not None:
                        raise refusal(min(written), "under value_and_grad")
                except Exception as error:
                    if ends_recomputation(error):
                        self._end_forward(call, self._weights.take_writes())
                    else:
                        self._rounds.fail(error)
                    raise
                self._end_forward(call, written)
            # As in PyTorch, a forward may write to weights that an earlier one's backward does not read.
            for earlier in self._awaiting_backward:
                for name in before.keys() - earlier.needed:
                    if earlier.versions[name] == before[name]:
                        earlier.versions[name] = call.versions[name]
            if call.token is not None:
                self._awaiting_backward.add(call)
        finally:
            self._forwards -= 1
            self._shards.accept_writes(self._buffer_types)
            if interrupted:
                self._weights.switch_to(interrupted)

    def _end_forward(self, call: _Call, written: Mapping[str, Tensor]) -> None:
        # Eager code can write to any buffer unnoticed. So, as DDP does, broadcast all that kept their shape.
        types = self._current_buffer_types()
        resized = [name for name, kind in self._buffer_types.items() if types.get(name) != kind]
        checksums = {name: checksum(values) for name, values in written.items()}
        payloads = self._rounds.meet("the end of forward", [resized, checksums])
        resized = [name for names, _ in payloads for name in names]
        self._steps.data_shards.mark_diverged(self._buffer_types, unless=resized)
        self._rounds.end_pass()
        if differing := {name for _, other in payloads for name, _ in other.items() ^ payloads[0][1].items()}:
            raise refusal(min(differing), "differently on different ranks")
        for name in sorted(written):
            parameter = self._shards.parameters[name]
            parameter.data.copy_(laid_out_like(parameter, written[name], checked=False))
        call.versions = self._versions()

    def _resume(self, call: CallContext) -> None:
        """Prepare for the backward of `call`, in which checkpointing may run the model's code again."""
        assert isinstance(call, _Call)
        if self._forwards or call.backward:
            return
        if running_autograd_number() is None:
            raise RunError("A weight that autograd has saved can be read only during backward.")
        for name, now in self._versions().items():
            if now != call.versions[name]:
                raise RunError(
                    f"{name} was changed in place between a forward call and its backward. Change it, or "
                    "step the optimizer, after backward."
                )
        assert call.token is not None
        call.returned = returned_parameters(call.token.grad_fn) if call.gradients is None else None
        call.backward = stack = contextlib.ExitStack()
        stack.callback(setattr, call, "backward", None)
        stack.enter_context(self._installed())
        syncs = call.syncs and call.returned is None
        stack.callback(setattr, call, "syncs", call.syncs)
        call.syncs, self._rounds.accumulates = syncs, call.returned is None and call.gradients is None
        # A reentrant checkpoint's backward must not reach the node that ends this one.
        self._weights.switch_to(
            CallContext(call.stored, syncs, lambda _: None, self._new_leaf(), call.split_stacks)
        )

        def finish() -> None:
            """If only inputs' gradients were asked for, the last node has not run."""
            if call.backward is stack:
                self._finish(call)

        after_this_backward(finish)
        weakref.finalize(finish, stack.close)

    def _finish(self, call: _Call) -> tuple[Gradients, set[str]]:
        """End a backward. Return the gradients' shards, and the names of those that are this shard's own."""
        self._resume(call)
        self._awaiting_backward.discard(call)
        with call.backward or contextlib.nullcontext():
            gradients, unsynced, averaged = self._rounds.gradients(
                f"the end of the backward of call {call.number}"
            )
            if written := self._weights.take_writes():
                raise refusal(min(written), "during backward")
        self._shards.accept_writes(self._buffer_types)
        for name, shard in gradients.items():
            if shard is None and self._shards.regions[name] is not None:
                gradients[name] = torch.zeros_like(self._shards.local(name))
        if self._rounds.accumulates and call.syncs:
            self._steps.data_shards.mark_synced()
            self._steps.data_shards.settle()
        elif self._rounds.accumulates:
            self._steps.data_shards.leave_unsynced(name for name in gradients if name in unsynced)
        return gradients, unsynced - averaged

    def _joined(self, call: _Call, result: Any) -> Any:
        """Return `result` with a backward that takes part in the rounds, even if it has used no weight."""
        is_trained = any(parameter.requires_grad for parameter in self._shards.parameters.values())

        def join(tensors: list[Tensor]) -> list[Tensor]:
            chosen = [tensor for tensor in tensors if tensor.requires_grad]
            chosen = chosen or [tensor for tensor in tensors if is_trained and tensor.is_floating_point()]
            joined = _Results.apply(call, call.token, *chosen) if chosen else ()  # type: ignore[no-untyped-call]
            by_id = dict(zip(map(id, chosen), joined, strict=True))
            return [by_id.get(id(tensor), tensor) for tensor in tensors]

        return _map_tensors(result, join)

    @contextlib.contextmanager
    def _installed(self) -> Iterator[None]:
        """Redirect the modules' calls and weights while any forward or backward runs. They may overlap."""
        if not self._installs:
            self._uninstall.enter_context(self._weights.installed())
            self._uninstall.enter_context(self.modules.installed())
        self._installs += 1
        try:
            yield
        finally:
            self._installs -= 1
            if not self._installs:
                self._uninstall.close()

    @contextlib.contextmanager
    def _random_streams(self) -> Iterator[None]:
        """Have a data shard's ranks draw what the first of them does, and torch follow `seed`."""
        peers, seed, device = self._steps.peers, self._steps.seed, self._world.device
        generators = global_generators(device) if seed is not None or len(peers.ranks) > 1 else {}
        before = {name: generator.get_state() for name, generator in generators.items()}
        states = dict(before) if peers.member else {}
        if len(peers.ranks) > 1:
            first = gather_bytes(
                peers, "sharing random states", b"" if peers.member else pickle.dumps(before)
            )[0]
            states = pickle.loads(first) if peers.member else {}
        seeded = "torch" if device.type == "cpu" else "cuda"
        if seed is not None:
            own = torch.Generator(device).manual_seed(self._steps.seeded_key() % 2**63)
            states[seeded] = own.get_state()
        changed = [name for name in states if name in generators]
        try:
            for name in changed:
                generators[name].set_state(states[name])
            yield
        finally:
            has_drawn = seed is not None and not generators[seeded].get_state().equal(states[seeded])
            for name in changed:
                generators[name].set_state(before[name])
            if has_drawn:
                refuse_seeded_recomputation()

    def _zeros(self, tensors: list[Tensor]) -> list[Tensor]:
        return [torch.zeros_like(tensor, device=self._world.device) for tensor in tensors]

    def _new_leaf(self) -> Tensor:
        return torch.empty(0, device=self._world.device, requires_grad=True)

    def _versions(self) -> dict[str, tuple[int, int]]:
        shards = self._shards
        return {
            name: (version(parameter), version(shards.local(name)))
            for name, parameter in shards.parameters.items()
        }

    def _current_buffer_types(self) -> dict[str, Any]:
        return {name: (buffer.shape, buffer.dtype) for name, buffer in self._shards.model.named_buffers()}


def _without_samples(tensors: list[Tensor]) -> list[Tensor]:
    return [
        torch.empty((0, *tensor.shape[1:])[: tensor.dim()], dtype=tensor.dtype, device="meta")
        for tensor in tensors
    ]


def _map_tensors(value: Any, function: Any) -> Any:
    """Return a copy of `value` around `function(tensors)`, which gets each of its tensors once."""
    tree = flatten(value, "result", leaves := dict[str, Any]())
    tensors = {id(leaf): leaf for leaf in leaves.values() if isinstance(leaf, Tensor)}
    mapped = dict(zip(tensors, function(list(tensors.values())), strict=True))
    return unflatten(tree, {name: mapped.get(id(leaf), leaf) for name, leaf in leaves.items()})


class _Parameters(torch.autograd.Function):
    """The last node of a call's backward, since all that read a weight depend on its token."""

    @staticmethod
    def forward(
        ctx: Any, calls: EagerCalls, call: _Call, leaves: Mapping[Port, Tensor], *tensors: Tensor
    ) -> Tensor:
        ctx.calls, ctx.call, ctx.steps, ctx.leaves = calls, weakref.ref(call), calls._steps, list(leaves)
        ctx.set_materialize_grads(False)
        return tensors[-1].new_empty(0)

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, _: Tensor | None) -> tuple[Tensor | None, ...]:
        call, shards = ctx.call(), ctx.steps.shards
        own, unsynced = ctx.calls._finish(call)
        mark_missing_gradients()
        shards.world.reads.expect_update(always=call.gradients is None)
        gradients: Gradients = {}
        if call.gradients is not None:
            call.gradients = own
        elif call.returned is None:
            gradients = {name: as_gradient(shards, name, shard) for name, shard in own.items()}
        for name in filter(own.__contains__, call.returned or ()):
            if name not in unsynced or not shards.parameters[name].sharding.replicated:
                refuse_own_gradient(name)
            gradients[name] = not_averaged(own[name])
        return None, None, None, *(gradients.get(port.name) for port in ctx.leaves)


class _Results(torch.autograd.Function):
    """The first node of a call's backward."""

    @staticmethod
    def forward(ctx: Any, call: _Call, token: Tensor, *results: Tensor) -> tuple[Tensor, ...]:
        ctx.call = call
        ctx.set_materialize_grads(False)
        return tuple(result.detach() for result in results)

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.call.resume(ctx.call)
        return None, None, *grads
