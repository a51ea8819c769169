"""Keeps the collectives of data shards in one order, though nobody knows what their code will do next.

Every collective between data shards starts in a *round*: a consistency check in which each rank says where it
is, which weights it wants and which gradients it has. All ranks then start the same collectives, whether they
need them or not. A rank that has finished stays in the rounds until the others have.

The shard with the most work left goes first, so that the others fall into step with it:

    shard 0:  vision.0  vision.1  text.0  text.1
    shard 1:  (serves)  (serves)  text.0  text.1

A stack's program has collectives of its own, and takes one round for all of them. The shards that do not run
it then serve its agenda, as they would a whole model's.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from shardfx.compiler.errors import RunError
from shardfx.compiler.ir.program import Program
from shardfx.compiler.ir.sizes import NO_SIZES
from shardfx.compiler.torch_private import running_autograd_number
from shardfx.eager.parts import is_within
from shardfx.eager.transfers import Transfer, Transfers
from shardfx.runtime.cluster.consistency import ExpectedValues, require_equal
from shardfx.runtime.execute.forward_backward import NOTHING
from shardfx.runtime.model.gradients import count_hooks, keep_for_hooks
from shardfx.steps.agenda import Agenda, Agreement
from shardfx.steps.calls import Steps

ROUND = "running eager modules"
BUCKET_BYTES = 4 * 2**20  # gradients wait for the next round until there are this many
_AT_ONCE = 2**30  # as the work that is left, for a round that no other shard should hold up
_PEERS_DIFFER = (
    "Tensor-parallel ranks and the stages of a pipeline each run the eager code, which must compute the same "
    "on all. Look for a random generator other than torch's, Python's and numpy's global ones, or for a "
    "branch on the rank."
)
_SHARDS_DIFFER = (
    "Every rank's loss must use the same forward calls, and every data shard must make the model's own "
    "torch.distributed calls and call every SyncBatchNorm."
)


class _Request(NamedTuple):
    place: str
    remaining: int | None  # an estimate of the units that are still to come, or None to wait for all ranks
    gathers: Sequence[int] = ()  # units
    reductions: Sequence[int] = ()  # parameters
    groups: Any = None  # the process groups that a program needs
    agenda: tuple[str, bool, bool] | None = None  # of a stack's program: its digest, `syncs` and `reduces`
    payload: Any = None

    @property
    def turn(self) -> tuple[str, bool, bool]:
        """Requests with equal turns are granted together. One place can have several kinds of request."""
        return self.place, self.remaining is None, self.agenda is None


class _Use(NamedTuple):
    """One use of a unit's weights in a forward or a backward."""

    in_backward: bool
    unit: int
    earlier_uses: int


class Rounds:
    """`units` lists the parameters that are gathered together."""

    def __init__(self, steps: Steps, transfers: Transfers, units: Sequence[Sequence[str]]) -> None:
        self._steps, self._shards, self._world = steps, steps.shards, steps.shards.world
        self._transfers, self._units, self._names = transfers, units, list(self._shards.storage)
        self._numbers = {name: number for number, name in enumerate(self._names)}
        self._is_split = [any(transfers.to_local[name] for name in unit) for unit in units]
        self.stored: Mapping[str, Tensor] = {}  # the shards to gather from
        self.accumulates = True  # whether gradients go to `.grad`
        self._gathers: dict[int, Transfer] = {}
        self._reductions: list[Transfer] = []
        self._pending: dict[str, Tensor] = {}  # gradients that no round has taken yet
        self._totals: dict[str, Tensor] = {}
        self._averaged, self._unsynced = set[str](), set[str]()
        self._path: dict[_Use, bool] = {}  # of this pass, each with whether a round gathered the unit
        self._uses: Counter[tuple[bool, int]] = Counter()
        # For each use, from the last pass that had it: the units to prefetch, and how many uses were left.
        self._history: dict[_Use, tuple[list[int], int]] = {}

    def gather(self, unit: int) -> dict[str, Tensor]:
        """Return a unit's local weights, and start to gather those that followed it in the last step."""
        if not self._is_split[unit]:
            return self._start_gather(unit).wait()
        ahead, remaining = self._record_use(unit, is_gathered=True)
        wanted = [*dict.fromkeys([unit, *ahead])]
        self._drop_gathers(keep=wanted)
        self._take_part(_Request(f"the gather of {self._units[unit][0]}", remaining, wanted))
        with self._world.abort_on_error(ROUND):
            return self._gathers.pop(unit).wait()

    def agree(self, place: str, stack: str, agenda: Agenda) -> Agreement:
        """Wait until the program of `stack` may run, and return what the data shards have agreed on."""
        units = [at for at, unit in enumerate(self._units) if is_within(unit[0], stack)]
        units = units if running_autograd_number() is None else units[::-1]
        forecasts = [self._record_use(unit, is_gathered=False) for unit in units] or [([], _AT_ONCE)]
        (_, remaining), (ahead, _) = forecasts[0], forecasts[-1]
        self._drop_gathers(keep=ahead)
        own = _Request(place, remaining, ahead, agenda=(agenda.digest, agenda.syncs, agenda.reduces))
        return self._agreement(own, self._take_part(own), agenda)

    def add_reduced(self, agreement: Agreement, terms: Mapping[str, Tensor]) -> None:
        """Take shards of gradients that a stack's program has reduced, or has left as `no_sync` asks."""
        unsynced = set(agreement.unsynced)
        for name in agreement.gradients:
            (self._unsynced if name in unsynced else self._averaged).add(name)
            if name in terms:
                self._add_total(name, terms[name])

    def reduce(self, unit: int, gradients: Mapping[str, Tensor], syncs: bool) -> None:
        """Take this rank's gradients of a unit's local weights."""
        for name, gradient in gradients.items():
            is_unsynced = not syncs and name in self._transfers.replicated
            if is_unsynced or not self._transfers.to_stored[name]:
                (self._unsynced if is_unsynced else self._averaged).add(name)
                self._add_total(name, gradient.clone())
            else:
                self._pending[name] = self._pending[name] + gradient if name in self._pending else gradient
        # By their full sizes, which are the same on all ranks.
        parameters = [self._shards.parameters[name] for name in self._pending]
        if sum(parameter.numel() * parameter.element_size() for parameter in parameters) >= BUCKET_BYTES:
            self._take_part(_Request(f"the gradient of {self._units[unit][0]}", unit))

    def join_peers(self, place: str, values: Mapping[str, str]) -> None:
        """Check that the ranks of this data shard are all at `place`, before they communicate."""
        if len(self._steps.inputs.sharers) > 1:
            self._take_part(_Request(place, _AT_ONCE), values)

    def connect(self, program: Program) -> None:
        self._take_part(_Request("connecting", _AT_ONCE, groups=[program.groups, program.links]))

    def meet(self, place: str, payload: Any = None) -> list[Any]:
        """Serve the other ranks until all are at `place`, and return their payloads."""
        requests = self._take_part(_Request(place, None, payload=payload))
        places = {rank: {"waiting at": request.place} for rank, request in enumerate(requests)}
        with self._failing_together():
            require_equal("wait for different things", _SHARDS_DIFFER, places)
        return [request.payload for request in requests]

    def fail(self, error: Exception) -> None:
        """Have the other ranks' next round raise too, unless `error` comes from a round."""
        if not hasattr(error, "is_on_all_ranks"):
            with self._world.consistency_check(ROUND):
                raise error

    def end_pass(self) -> None:
        """Remember the order in which this forward or backward used the weights."""
        prefetch, path = self._steps.compiler.spec.prefetch, list(self._path)
        for at, use in enumerate(path):
            ahead = path[at + 1 : at + 1 + (prefetch.backward if use.in_backward else prefetch.forward)]
            self._history[use] = [later.unit for later in ahead if self._path[later]], len(path) - at
        self._path.clear()
        self._uses.clear()
        self._drop_gathers()

    def gradients(self, place: str) -> tuple[dict[str, Tensor | None], set[str], set[str]]:
        """Finish a backward. Return the gradients' shards, and which have unaveraged and averaged terms.

        A shard is None on another stage, and where only other data shards have an unaveraged gradient.
        """
        own = [self._numbered(self._averaged - self._pending.keys()), self._numbered(self._unsynced)]
        hooks = count_hooks(self._shards)
        payloads = self.meet(place, [*own, hooks])
        averaged, unsynced = (
            {self._names[at] for payload in payloads for at in payload[part]} for part in (0, 1)
        )
        self._finish_reductions()
        averaged |= self._averaged
        gradients = {
            name: self._totals.get(name) for name in self._names if name in averaged or name in unsynced
        }
        if any(payload[2] != hooks for payload in payloads):
            keep_for_hooks(self._shards, gradients)
        self.reset()
        return gradients, unsynced, averaged

    def reset(self) -> None:
        """Forget all gradients, as those of a backward that has failed."""
        self._finish_reductions()
        self.end_pass()
        self._pending, self._totals, self._averaged, self._unsynced = {}, {}, set(), set()

    @contextlib.contextmanager
    def _failing_together(self) -> Iterator[None]:
        try:
            yield
        except RunError as error:
            error.is_on_all_ranks = True  # type: ignore[attr-defined]
            raise

    def _record_use(self, unit: int, is_gathered: bool) -> tuple[list[int], int]:
        """Return the units to prefetch, and an estimate of the uses that are left in this pass."""
        in_backward = running_autograd_number() is not None
        use = _Use(in_backward, unit, self._uses[in_backward, unit])
        self._path[use] = is_gathered
        self._uses[in_backward, unit] += 1
        return self._history.get(use) or ([], unit if in_backward else len(self._units) - unit)

    def _take_part(self, own: _Request, values: Mapping[str, str] | None = None) -> list[_Request]:
        """Go through rounds until it is this rank's turn, and return the last round's requests."""
        wanted, peers = own.gathers, self._steps.inputs.sharers
        same = {"next": own.place, **(values or {})}
        required = ExpectedValues("of one data shard took different paths", _PEERS_DIFFER, same, among=peers)
        while True:
            missing = [unit for unit in wanted if unit not in self._gathers]
            own = own._replace(gathers=missing, reductions=self._numbered(self._pending))
            with self._failing_together(), self._world.consistency_check(ROUND) as check:
                check.required.append(required)
                check.payload = own
            requests = [own] if check.unanimous else [_Request(*payload) for payload in check.payloads]
            most = max(
                (request.remaining for request in requests if request.remaining is not None), default=None
            )
            first = [request for request in requests if request.remaining == most]
            # A request with an agenda has the round to itself.
            stack = next((request for request in first if request.agenda), None)
            turns = {stack.turn} if stack else {request.turn for request in first}
            with self._world.abort_on_error(ROUND):
                self._serve([request for request in requests if request.turn in turns], wanted)
            if own.turn in turns:
                return requests
            if stack:
                agreement = self._agreement(stack, requests, None)
                with self._world.abort_on_error(ROUND):
                    terms = self._steps.data_shards.run(
                        None, NOTHING, [], NO_SIZES, agreement, self.stored.__getitem__
                    )
                self.add_reduced(agreement, terms)

    def _agreement(self, stack: _Request, requests: Sequence[_Request], own: Agenda | None) -> Agreement:
        """Merge the agendas of the ranks that are where `stack` is. The others have an empty one."""
        assert stack.agenda
        empty = Agenda((), (), syncs=stack.agenda[1], reduces=stack.agenda[2])
        digests = [
            request.agenda[0] if request.agenda and request.turn == stack.turn else empty.digest
            for request in requests
        ]
        with self._failing_together():
            return self._steps.data_shards.agree(own or empty, digests if len(requests) > 1 else None)

    def _serve(self, requests: Sequence[_Request], wanted: Sequence[int]) -> None:
        if groups := [request.groups for request in requests if request.groups]:
            self._steps.connect(groups)
        for unit in dict.fromkeys(unit for request in requests for unit in request.gathers):
            transfer = self._start_gather(unit)
            if unit not in wanted or self._gathers.setdefault(unit, transfer) is not transfer:
                transfer.wait()
        if names := [
            self._names[at] for at in sorted({at for request in requests for at in request.reductions})
        ]:
            earlier, self._reductions = self._reductions, []
            for transfer in earlier:
                if transfer.advance():
                    self._reductions.append(transfer)
                else:
                    self._add_totals(transfer)
            self._reductions.append(self._start_reduction(names))

    def _start_gather(self, unit: int) -> Transfer:
        here = (name for name in self._units[unit] if self._shards.regions[name] is not None)
        return self._transfers.gather({name: self.stored[name] for name in here})

    def _start_reduction(self, names: Sequence[str]) -> Transfer:
        self._averaged.update(names)
        terms = {name: self._pending.pop(name, None) for name in names}
        terms = {name: term for name, term in terms.items() if self._shards.regions[name] is not None}
        # What `no_sync` has left in `.grad` is averaged along with these, unless a stack has scattered it.
        whole = [name for name in terms if self.accumulates and name in self._transfers.replicated]
        for name, earlier in self._steps.data_shards.take_unsynced(whole).items():
            terms[name] = earlier.clone() if (term := terms[name]) is None else earlier + term
            earlier.zero_()
        return self._transfers.reduce(terms)

    def _finish_reductions(self) -> None:
        with self._world.abort_on_error(ROUND):
            while self._reductions:
                self._add_totals(self._reductions.pop(0))

    def _add_totals(self, transfer: Transfer) -> None:
        for name, term in transfer.wait().items():
            self._add_total(name, term)

    def _add_total(self, name: str, term: Tensor) -> None:
        if self._shards.regions[name] is not None:
            term = term.to(self._shards.device_of(name), self._shards.storage[name].dtype)
            self._totals[name] = self._totals[name] + term if name in self._totals else term

    def _drop_gathers(self, keep: Sequence[int] = ()) -> None:
        for unit in [unit for unit in self._gathers if unit not in keep]:
            self._gathers.pop(unit).wait()

    def _numbered(self, names: Iterable[str]) -> list[int]:
        return sorted(map(self._numbers.__getitem__, names))
