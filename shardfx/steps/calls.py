"""The owner of a model's calls. It agrees on each call with the other ranks, finds its step, and runs it.

A call that hits the cache takes one round of messages between the hosts:

    bind the arguments, and snapshot the Python state
    propose the steps whose guards pass       <- the consistency check
    run the step that all peers offered

After a miss on any rank, a second check encloses trace, guards and compile. In the per-rank view only the
data shard that missed does those, and the others wait.
"""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn, get_args

import torch

from shardfx.compiler.capture import Call
from shardfx.compiler.capture.precision import parameter_dtype, precision
from shardfx.compiler.errors import CompileError, RunError
from shardfx.compiler.ir.graph import Port
from shardfx.compiler.ir.program import Program
from shardfx.compiler.ir.trace import WITH_BACKWARD, Mode
from shardfx.compiler.ops.random import call_key, draw_key
from shardfx.compiler.torch_private import caller_asks_for_inductor, running_autograd_number
from shardfx.frontend import Arguments, Compiler
from shardfx.runtime.cluster.consistency import ConsistencyCheck, ExpectedValues, consistency_check
from shardfx.runtime.execute.cuda_graphs import AddressNumbers
from shardfx.runtime.execute.forward_backward import NOTHING
from shardfx.runtime.model.gradients import accumulate, count_hooks, keep_for_hooks
from shardfx.runtime.model.reading_methods import ForwardRead
from shardfx.runtime.model.shards import Shards
from shardfx.runtime.transport.failures import SAME_CALLS
from shardfx.steps.agenda import Agenda
from shardfx.steps.audits import Audits
from shardfx.steps.cache import Choice, StepCache
from shardfx.steps.data_shards import DataShards
from shardfx.steps.guards import GuardManager
from shardfx.steps.inputs import Inputs, Padded, require_values
from shardfx.steps.run import Run
from shardfx.steps.step import Executable


class _Proposal(NamedTuple):
    """What a rank tells the others before it runs."""

    steps: Sequence[Any]  # that it can run. Peers must find one in common
    agenda: str = ""  # the digest of what the first of those exchanges with other data shards
    key: int | None = None  # for random ops
    sizes: Sequence[int] = ()  # of its inputs, if the others' steps depend on them
    audit_wait: int = 0
    used: Sequence[int] = ()  # in backward: the results that have gradients
    skips: bool = False  # whether the key decides which layers run, and so the agenda
    is_watched: bool = False  # in backward: whether autograd must see the parameters' gradients
    hooks: int = 0  # in backward: the number of the parameters' hooks from `register_hook`
    addresses: int = 0  # for CUDA graphs: a number for where its parameters are


class RunsEagerly(Exception):
    """Raised on all ranks for a call that `shardfx/eager/` must make instead."""


class Steps:
    """Random ops take their keys from `seed` and `counter`, or without a seed from torch's generator."""

    def __init__(self, compiler: Compiler, shards: Shards, local_inputs: bool, seed: int | None) -> None:
        self.compiler, self.shards, self._world = compiler, shards, shards.world
        self.inputs = Inputs(compiler, local_inputs, shards.world)
        self._peer_sets = self.inputs.shards if self.inputs.per_rank else (shards.world.control.ranks,)
        self.peers = shards.world.host_group(self._peer_sets)
        self.guards = GuardManager(shards, compiler.options.loss, self.peers.ranks)
        self.cache = StepCache(compiler, shards, self.guards, self.peers)
        self.data_shards = DataShards(shards, compiler.spec, self._peer_sets)
        self.audits: defaultdict[Mode, Audits] = defaultdict(Audits)
        self.seed, self.counter = seed, 0
        self._address_numbers = AddressNumbers()
        self.syncs = True  # false inside `no_sync`
        # The modes in which the top module runs eagerly, each with its refusal, or "" if the spec asks.
        self.refusals: dict[Mode, str] = {}
        if compiler.eager or compiler.pipelined:
            self.refusals = dict.fromkeys(get_args(Mode), compiler.pipelined[1] if compiler.pipelined else "")
        if self.inputs.per_rank:
            shards.world.serve_reads(has_shards=False)

    def compile_example(self, example: Arguments) -> None:
        """Compile for a call now. Its values do not count, and need not agree between ranks."""
        if self.refusals:
            return
        with self._world.consistency_check("compile") as check:
            given = self.compiler.bind(self.compiler.options.example_mode(self.shards.model), *example)
            self.inputs.compare_shapes(check, given)
            call_state = self.guards.call_state(given)
            check.required.append(call_state.expected)
            check.payload = self.inputs.sizes(given)
        padded = (
            self.inputs.joined(given, check.payloads) if self.inputs.are_joined else self.inputs.padded(given)
        )
        with contextlib.suppress(RunsEagerly):
            with self._compiling(given.mode) as check:
                step, _ = self.cache.find_or_compile(call_state, padded.call, padded.lengths)
                check.payload = _groups(step.executable.program)
            self.connect(check.payloads)

    def forward(
        self,
        name: str,
        mode: Mode,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        parameters: Mapping[str, torch.Tensor] | None = None,
    ) -> Run:
        """Return the call `name`, ready to run. With other values as `parameters`, it changes no state."""
        run = self._prepare(name, mode, args, kwargs, parameters)
        assert run is not None
        return run

    def infer(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Return the model's output without gradients, in the per-rank view. A rank may call this alone."""
        if run := self._prepare(name, "forward", args, kwargs, read=(read := self.forward_read())):
            return run.rebuild(run.forward()[0])
        return self.run_alone(read, args, kwargs)

    def forward_read(self) -> ForwardRead:
        dtype_of = functools.partial(parameter_dtype, self.compiler.spec)
        return ForwardRead(self._world, self.shards.parameters, dtype_of)

    def run_alone(self, read: ForwardRead, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        with precision(self.compiler.spec, self._world.device):
            return read.run_alone(self.shards.model, args, kwargs)

    def _prepare(
        self,
        name: str,
        mode: Mode,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        parameters: Mapping[str, torch.Tensor] | None = None,
        read: ForwardRead | None = None,
    ) -> Run | None:
        """Return None if only this rank makes the call, which it may with a `read`."""
        if mode in self.refusals:
            raise RunsEagerly
        self.follow_torch_compile()
        audits, own_key = self.audits[mode], functools.cache(self.key)
        syncs = self.syncs or parameters is not None  # whose gradients are returned, and not accumulated
        with self._world.consistency_check(name, read) as check:
            given = self.bind(check, mode, args, kwargs)
            parameters = None if parameters is None else self.shards.locals_of(parameters)
            call_state = self.guards.call_state(given)
            check.required.append(call_state.expected)
            self.inputs.compare_values(check, given, wait=not audits.calls)
            if audits.is_due:
                self.guards.read_device_constants()
            padded = None if self.inputs.are_joined else self.inputs.padded(given)
            valid = self.cache.valid(call_state, padded and padded.lengths)
            valid = {label: step for label, step in valid.items() if step.executable.is_connected}
            key = own_key() if any(step.is_random for step in valid.values()) else None
            choice = padded and self.cache.choose(valid, (), padded.lengths)
            agenda = (
                self._agenda(choice, padded, key, syncs, parameters is None) if choice and padded else None
            )
            latest = max(valid.values(), key=lambda step: step.last_use, default=None)
            wait = 0
            if latest and audits.is_due:
                with self._world.compiling():
                    wait = audits.run(latest.guard)
            sizes = self.inputs.sizes(given) if self.inputs.are_joined else ()
            digest, skips = agenda.digest if agenda else "", bool(choice and choice.step.trace.skips)
            addresses = self._addresses(parameters) if self.compiler.options.backend.replayed else 0
            self._propose(
                check, _Proposal(list(valid), digest, key, sizes, wait, skips=skips, addresses=addresses)
            )
        if read is not None and read.is_alone:
            return None
        proposals = _proposals(check)
        padded = padded or self.inputs.joined(given, [proposal.sizes for proposal in proposals])
        key = proposals[self.peers.ranks[0]].key
        if not (choice and check.unanimous):
            choice = self.cache.choose(
                valid, (proposals[rank].steps for rank in self.peers.ranks), padded.lengths
            )
            agenda = None
        digests = None if check.unanimous else [proposal.agenda for proposal in proposals]
        if not choice or not self._is_settled(check, proposals):
            with self._compiling(mode) as check:
                choice = choice or self.cache.find_or_compile(call_state, padded.call, padded.lengths)
                key = self._first_peers(own_key()) if choice.step.is_random else None
                agenda = self._agenda(choice, padded, key, syncs, parameters is None)
                check.payload = [agenda.digest, _groups(choice.step.executable.program)]
            self.connect([groups for _, groups in check.payloads])
            digests = [digest for digest, _ in check.payloads]
        agreement = self.data_shards.agree(
            agenda or self._agenda(choice, padded, key, syncs, parameters is None), digests
        )
        if choice.step.is_random:
            own_key()  # so that generators which were seeded alike stay alike
        audits.count_call(max(proposal.audit_wait for proposal in proposals))
        choice.step.guard.finish()
        if parameters is None:
            self.counter += 1
            self.data_shards.before_forward(agreement.buffers, mode in WITH_BACKWARD and self.syncs)
        return Run(
            name,
            choice.step,
            choice.sizes,
            given,
            padded,
            key,
            agreement,
            syncs,
            parameters,
            self.shards,
            self.data_shards,
            self.guards.buffers,
            tuple([proposal.addresses for proposal in proposals]),
        )

    def backward(
        self,
        run: Run,
        number: int,
        grads: Mapping[int, torch.Tensor],
        returned: Sequence[str] | None,
        is_watched: bool,
    ) -> dict[Port, torch.Tensor | None]:
        """Run the backward of the call `number`, given its results' gradients. Return the others by port.

        `returned` is None if parameters' gradients go to `.grad`. Otherwise it names those that the caller
        takes, which are this data shard's own, as `autograd.grad` gives them under DDP. Unless any rank
        `is_watched`, a gradient whose parameter has a `.grad` is added to it here, and is not returned.
        """
        step, used, accumulates = run.step, frozenset(grads), returned is None
        syncs = run.syncs and accumulates

        def agenda_of(executable: Executable | None) -> Agenda:
            half = run.backward_half(executable) if executable else NOTHING
            gradients = run.touched(executable.gradients if executable and half.code else ())
            return self.data_shards.agenda(half, run.sizes, syncs, gradients, reduces=accumulates)

        with self._world.consistency_check("backward") as check:
            if torch.is_grad_enabled():
                raise RunError(
                    "A sharded model's backward cannot be differentiated, as create_graph=True asks. Put "
                    "the penalty in shardfx.compile(..., loss=function), and call forward_backward."
                    + " Or keep the loop, and add `eager **` to the spec."
                    * self.inputs.per_rank
                )
            run.check_unchanged()
            self.shards.lone_copies.compare(check)
            advice = "Every rank's loss must use the same forward calls, if only as `0 * output.sum()`."
            values = {"call": f"number {number}", "into .grad": str(accumulates)}
            check.required.append(ExpectedValues("ran backward through different calls", advice, values))
            # GPU kernels may round differently on each rank.
            named = {f"the gradient of result {at}": grad for at, grad in grads.items() if grad.is_cpu}
            advice = "Give them the same labels and, if the loss draws random numbers, the same seed."
            message = "that have the same samples computed different losses"
            self._world.compare_values(check, message, advice, self.inputs.sharers, named)
            executable = run.executable if used == run.executable.request.used else None
            agenda = agenda_of(executable)
            steps = [sorted(used)] if executable else []
            hooks = count_hooks(self.shards) if is_watched else 0
            self._propose(
                check, _Proposal(steps, agenda.digest, used=sorted(used), is_watched=is_watched, hooks=hooks)
            )
        proposals = _proposals(check)
        digests = None if check.unanimous else [proposal.agenda for proposal in proposals]
        if not all(proposal.steps for proposal in proposals) or not self._is_settled(check, proposals):
            used = used.union(*(proposals[rank].used for rank in self.peers.ranks))
            with self._world.consistency_check("compiling") as check:
                executable = self.cache.executable_for(step, used, run.sizes) if used else None
                agenda = agenda_of(executable)
                check.payload = [agenda.digest, _groups((executable or run.executable).program)]
            self.connect([groups for _, groups in check.payloads])
            digests = [digest for digest, _ in check.payloads]
        agreement = self.data_shards.agree(agenda, digests)
        # The ranks must take the same way, or the lineages of their gradients would differ.
        in_place = not any(proposal.is_watched for proposal in proposals)
        gradients = run.backward(executable, grads, agreement, in_place)
        parameters = self.shards.parameters
        added = [name for name in agreement.gradients if in_place and parameters[name].grad is not None]
        accumulate(self.shards, {name: gradients.pop(Port("grad", name)) for name in added})
        if any(proposal.hooks != hooks for proposal in proposals):
            keep_for_hooks(self.shards, agreement.gradients)
        for name in returned or ():
            if name not in agreement.unsynced or not self.shards.parameters[name].sharding.replicated:
                refuse_own_gradient(name)
        return gradients

    @contextlib.contextmanager
    def _compiling(self, mode: Mode) -> Iterator[ConsistencyCheck]:
        """Enclose a compile. If any data shard's trace is refused, all run this mode eagerly from now on."""
        with self._world.consistency_check("compiling") as check:
            try:
                yield check
            except CompileError as error:
                if not (error.is_untraceable and self.compiler.allows_eager):
                    raise
                check.payload = str(error)
        if refusal := next((payload for payload in check.payloads if isinstance(payload, str)), None):
            self.refusals[mode] = refusal
            raise RunsEagerly

    def follow_torch_compile(self) -> None:
        """Switch to the Inductor backend once the model is called under `torch.compile`."""
        options = self.compiler.options
        if not options.backend.fused and caller_asks_for_inductor():
            self.compiler.options = replace(options, backend=replace(options.backend, fused=True))
            self.cache.clear()

    def bind(
        self, check: ConsistencyCheck, mode: Mode, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Call:
        if latest := self.cache.latest.get(mode):
            check.ahead_of = latest.executable.first_communication
        settings = {"the mode": mode, "inside no_sync": str(not self.syncs)}
        check.required.append(ExpectedValues("made different calls", SAME_CALLS, settings))
        call = self.compiler.bind(mode, args, kwargs)
        self.shards.check(check)
        require_values(call)
        self.inputs.compare_shapes(check, call)
        return call

    def _propose(self, check: ConsistencyCheck, proposal: _Proposal) -> None:
        """If the ranks' proposals are as expected, the check does not have to gather them."""
        check.payload = proposal
        everywhere = (
            proposal.sizes,
            proposal.audit_wait,
            proposal.is_watched,
            proposal.hooks,
            proposal.addresses,
        )
        check.expected = [
            ((proposal.steps, proposal.key, proposal.used), self.peers.ranks),
            (proposal.agenda, self.data_shards.counterparts),
            ((bool(proposal.steps), *everywhere), ()),
        ]

    def _is_settled(self, check: ConsistencyCheck, proposals: Sequence[_Proposal]) -> bool:
        """Whether every data shard runs the step that its agenda was for."""
        if check.unanimous or len(self._peer_sets) == 1:
            return True
        assumed = [(proposal.steps[:1], proposal.key if proposal.skips else None) for proposal in proposals]
        return all(
            proposals[rank].steps and assumed[rank] == assumed[peers[0]]
            for peers in self._peer_sets
            for rank in peers
        )

    def _agenda(
        self, choice: Choice, padded: Padded, key: int | None, syncs: bool, accumulates: bool
    ) -> Agenda:
        step, reduces = choice.step, accumulates and choice.step.mode == "train"
        if padded.is_empty:
            return self.data_shards.agenda(NOTHING, choice.sizes, syncs, (), reduces=reduces)
        untouched = step.untouched(key)
        gradients = (
            tuple(name for name in step.written["grad"] if Port("grad", name) not in untouched)
            if untouched
            else step.written["grad"]
        )
        return self.data_shards.agenda(
            step.executable.forward, choice.sizes, syncs, gradients, step.written["buffer"], reduces=reduces
        )

    def _addresses(self, parameters: Mapping[str, torch.Tensor] | None) -> int:
        shards = map(self.shards.local, self.shards.parameters) if parameters is None else parameters.values()
        return self._address_numbers.of(shards)

    def key(self) -> int:
        if self.seed is None:
            return draw_key(self._world.device)
        refuse_seeded_recomputation()
        return self.seeded_key()

    def seeded_key(self) -> int:
        assert self.seed is not None
        return int(call_key(self.seed, self.counter, self.inputs.index if self.inputs.per_rank else 0))

    def _first_peers(self, key: int) -> int:
        with consistency_check(self.peers, "compiling") as check:
            check.payload = key
        return int(check.payloads[0])

    def connect(self, by_rank: Sequence[Any]) -> None:
        """Make the process groups that any rank's program needs."""
        groups, links = ({tuple(entry) for payload in by_rank for entry in payload[part]} for part in (0, 1))
        pipeline = self.compiler.spec.pipeline
        with self._world.abort_on_error("preparing the compiled step"):
            self._world.connect(
                self.compiler.mesh, sorted(groups), sorted(links), pipeline.axis if pipeline else None
            )


def refuse_seeded_recomputation() -> None:
    """Raise during a backward, since the counter has moved on from the call that is being repeated."""
    if running_autograd_number() is not None:
        raise RunError(
            "The model draws random numbers in a call during backward, as under torch.utils.checkpoint. With "
            "seed=, those differ from forward's. Leave out seed=, or checkpoint inside the model."
        )


def refuse_own_gradient(name: str) -> NoReturn:
    raise RunError(
        f"torch.autograd.grad asks for this rank's own gradient of {name}, but under this spec only its "
        "average over the ranks is computed. Call backward() and read .grad for that average, or use a spec "
        "without fsdp that splits only the batch."
    )


def _groups(program: Program) -> list[Any]:
    return [program.groups, program.links]


def _proposals(check: ConsistencyCheck) -> list[_Proposal]:
    if check.unanimous:
        return [check.payload] * len(check.payloads)
    return [_Proposal(*payload) for payload in check.payloads]
