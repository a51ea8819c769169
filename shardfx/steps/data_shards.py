"""Run a data shard's program beside those of the others, with DDP's meaning.

Where all have the same agenda, the program just runs. This adds what no program can know by itself: serving
other shards' collectives, `no_sync`, and the broadcast of the first shard's buffers. In the global view there
is one program for all ranks, and none of that applies.
"""

from __future__ import annotations

import functools
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardfx.compiler.errors import RunError
from shardfx.compiler.ir.collectives import Collective, Exchange, TensorSpec
from shardfx.compiler.ir.graph import Port
from shardfx.compiler.ir.mesh import Axes
from shardfx.compiler.ir.program import Start
from shardfx.compiler.ir.sizes import Bindings, varies
from shardfx.compiler.spec import Spec
from shardfx.compiler.torch_private import after_this_backward, running_autograd_number, running_backward_id
from shardfx.runtime.execute.channel import Channel
from shardfx.runtime.execute.executor import Executor
from shardfx.runtime.execute.forward_backward import Half
from shardfx.runtime.model.gradients import (
    count_write,
    forget_histories,
    is_unsharded_gradient,
    local_gradient,
)
from shardfx.runtime.model.members import buffers_of
from shardfx.runtime.model.optimizers import BEFORE_NEXT_STEP
from shardfx.runtime.model.shards import Shards, write_buffer
from shardfx.steps.accumulation import AccumulatingReduction
from shardfx.steps.agenda import Agenda, AgendaItem, Agreement, merge, take_turns, union
from shardfx.steps.parameter_exchanges import ParameterExchanges

_REMEMBERED_AGREEMENTS = 256


class _Starts(NamedTuple):
    """The collectives of some code that are between data shards."""

    places: tuple[int, ...]  # in the code
    items: tuple[AgendaItem, ...]
    replicated: Mapping[int, AgendaItem]  # by the id of its exchange: each all-reduce that `no_sync` can skip
    addable: frozenset[str]  # the parameters on the device whose whole gradient is in one collective


class DataShards:
    def __init__(self, shards: Shards, spec: Spec, peer_sets: Sequence[Sequence[int]]) -> None:
        self._shards, self._mesh, self._world, self._peer_sets = shards, shards.mesh, shards.world, peer_sets
        split = (axis for axis in spec.data_axes if self._mesh.size(axis) > 1)
        self._axes = self._mesh.ordered(split) if len(peer_sets) > 1 else ()
        self._pipeline = (
            spec.pipeline.axis if spec.pipeline and self._mesh.size(spec.pipeline.axis) > 1 else None
        )
        self._overlap = bool(spec.overlap and spec.overlap.on)
        self.counterparts = self._mesh.group(self._axes, self._world.rank)  # one rank of each data shard
        self._exchanges = ParameterExchanges(shards, self._axes)
        self._starts: weakref.WeakKeyDictionary[Half, _Starts] = weakref.WeakKeyDictionary()
        self._agreements: dict[tuple[str, ...], Agreement] = {}
        # These are the same on all counterparts.
        self._unsynced: dict[str, None] = {}  # parameters whose `.grad` has terms of this shard alone
        self._diverged: dict[str, None] = {}  # buffers written since they were last broadcast
        self._broadcasts, self._has_skipped = True, False
        self._synced_backward_id: int | None = None  # of the latest backward that averaged `.grad`
        shards.settle = self.settle
        if self._axes and buffers_of(shards.model):
            self._world.over(self._mesh, self._axes)

    def agenda(
        self,
        half: Half,
        sizes: Bindings,
        syncs: bool,
        gradients: tuple[str, ...],
        buffers: tuple[str, ...] = (),
        *,
        reduces: bool,
    ) -> Agenda:
        """Return this rank's agenda for `half`. `reduces` says whether it computes gradients for `.grad`."""
        if not self._axes:
            return Agenda((), gradients)
        starts = self._starts_of(half, sizes)
        if syncs:
            return Agenda(starts.items, gradients, (), buffers, syncs, reduces)
        items = tuple(item for _, item in self._kept(starts, syncs))
        return Agenda(
            items,
            gradients,
            union(item.params for item in starts.replicated.values()),
            buffers,
            syncs,
            reduces,
        )

    def agree(self, agenda: Agenda, digests: Sequence[str] | None) -> Agreement:
        """Merge the data shards' agendas into what this rank must do. All ranks call this together.

        `digests` has the digest of every rank's agenda, or is None if they are known to agree.
        """
        if not agenda.syncs and not self._has_skipped:
            self._has_skipped = True
            self._connect((name, self._replica_axes(name)) for name in self._shards.storage)
        if not (self._axes and digests and self._differ(digests)):
            return Agreement(agenda.gradients, agenda.unsynced, agenda.buffers, agenda.syncs, agenda.reduces)
        if (key := tuple(digests)) not in self._agreements:
            with self._world.consistency_check("merging the data shards' collectives") as check:
                check.payload = agenda if digests.index(agenda.digest) == self._world.rank else None
            agendas = [Agenda.from_json(check.payloads[digests.index(digest)]) for digest in digests]
            with self._world.consistency_check("merging the data shards' collectives"):
                agreement = self._merge(agendas, digests)
            reductions = (item for other in agendas for item in other.items if item.kind != "all_gather")
            self._connect((name, item.unreduced) for item in reductions for name in item.params)
            if len(self._agreements) >= _REMEMBERED_AGREEMENTS:
                self._agreements.clear()
            self._agreements[key] = agreement
        return self._agreements[key]

    def before_forward(self, written: Iterable[str], is_synced_training: bool) -> None:
        """As DDP does, take the first shard's buffers if the forward before this one was such a step's."""
        if self._broadcasts:
            self._broadcast_buffers()
        self._broadcasts = is_synced_training
        self.mark_diverged(written)

    def mark_diverged(self, buffers: Iterable[str], unless: Iterable[str] = ()) -> None:
        """Have the next broadcast cover `buffers`, but none of `unless`."""
        if self._axes and not self._shards.keeps_own_buffers:
            self._diverged |= dict.fromkeys(buffers)
        for name in unless:
            self._diverged.pop(name, None)

    def leave_unsynced(self, names: Iterable[str]) -> None:
        """Note that these parameters' `.grad` is getting terms of this shard alone.

        If the same backward also covers a call outside `no_sync`, it ends by averaging them, as under DDP.
        That call cannot do it, because autograd writes `.grad` only once it has the terms of all calls.
        """
        unsynced, backward_id = dict.fromkeys(names), running_backward_id()
        self._unsynced |= unsynced
        BEFORE_NEXT_STEP[self._world.number] = self

        def settle_if_synced() -> None:
            if self._synced_backward_id == backward_id:
                self._unsynced |= unsynced
                self.settle()

        if unsynced and backward_id is not None:
            after_this_backward(settle_if_synced)

    def mark_synced(self) -> None:
        """Note that the running backward covers a call outside `no_sync`."""
        self._synced_backward_id = running_backward_id()

    def settle(self, buffers: bool = False) -> None:
        """Average what `no_sync` has left in `.grad`. With `buffers`, take the first shard's of those too."""
        if buffers:
            self._broadcast_buffers()
        if self._unsynced:
            with self._world.abort_on_error("averaging the gradients of no_sync"):
                partial: defaultdict[Axes, dict[str, Tensor | None]] = defaultdict(dict)
                gradients = self.take_unsynced(names := list(self._unsynced))
                for name in names:  # also those that this rank has set to None
                    partial[self._replica_axes(name)][name] = gradients.get(name)
                means = self._finish_sums(partial)
                for name, gradient in gradients.items():
                    gradient.copy_(means[name])
                count_write(self._shards, gradients)

    def settle_before_step(self) -> None:
        if self._unsynced and running_autograd_number() is not None:
            raise RunError(
                "An optimizer stepped inside a backward under no_sync, where gradients are not averaged. "
                "Step only in a backward outside no_sync."
            )
        self.settle()

    def run(
        self,
        executor: Executor | None,
        half: Half,
        values: list[Any],
        sizes: Bindings,
        agreement: Agreement,
        shard_of: Callable[[str], Tensor],
        in_place: bool = False,
    ) -> dict[str, Tensor]:
        """Run `half`, and return the terms of this rank's gradients that are not in its outputs.

        With `in_place`, a gradient may be added to `.grad` at once. That output is then `.grad`'s own shard.
        A rank that only serves needs no `executor`. `shard_of` returns its shard of a parameter.
        """
        run_code = executor.run if executor else lambda *_: None
        if averages := agreement.syncs and agreement.reduces:
            self.mark_synced()
        has_gradients = bool(self._unsynced) and averages
        if not (agreement.is_merged or agreement.unsynced or has_gradients):
            run_code(half.code, values, sizes)
            return {}
        starts, channels = self._starts_of(half, sizes), dict[int, AccumulatingReduction]()
        if executor and (not agreement.syncs or (has_gradients and not agreement.is_merged)):
            earlier = self.take_unsynced if agreement.syncs else self._gradients_of
            addable = starts.addable.intersection(agreement.gradients if in_place else ())
            for key, item in starts.replicated.items():
                channels[key] = AccumulatingReduction(
                    executor.channels_for(sizes)[key],
                    functools.partial(self._exchanges.pieces, item),
                    earlier(item.params),
                    agreement.syncs,
                    addable.issuperset(item.params),
                )
        buckets = {channel.params: channel.bucket for channel in channels.values() if channel.totals}
        if not agreement.syncs:
            self.leave_unsynced(agreement.unsynced if agreement.reduces else ())
        # By the axes that each still has to be summed over.
        partial: defaultdict[Axes, dict[str, Tensor | None]] = defaultdict(dict)
        for item in agreement.served_by_any:
            partial[item.unreduced] |= dict.fromkeys(item.params)
        borrowed = {name: self._borrow(name, shard_of(name)) for name in agreement.borrowed}
        places, done = [place for place, _ in self._kept(starts, agreement.syncs)], 0
        for index, items in sorted(agreement.served.items()):
            # A stage that first waited for a transfer would hold up the shard whose turn it is.
            place = (
                len(half.code)
                if index == len(places)
                else places[index]
                if index or not self._pipeline
                else 0
            )
            run_code(half.code[done:place], values, sizes, channels, buckets)
            done = place
            for item in items:
                self._serve(item, lambda name: borrowed.get(name, shard_of(name)), partial[item.unreduced])
        run_code(half.code[done:], values, sizes, channels, buckets)
        for name, total in (entry for channel in channels.values() for entry in channel.totals.items()):
            if (result := values[number := half.outputs[Port("grad", name)]]).data_ptr() != total.data_ptr():
                total.copy_(result)
            values[number] = total
        if has_gradients:
            self.settle()  # those that no all-reduce of this half has taken along
        totals = self._finish_sums(partial)
        for name in agreement.returned:
            assert self._pipeline
            item = AgendaItem(
                "all_reduce", (self._pipeline,), (name,), (str(self._shards.storage[name].dtype),)
            )
            (total,) = self._exchanges.reduce(item, [totals.pop(name, None)])
            totals |= {} if self._shards.regions[name] is None else {name: total}
        return totals

    def _starts_of(self, half: Half, sizes: Bindings) -> _Starts:
        if half in self._starts:
            return self._starts[half]
        starts = {
            place: start
            for place, start in enumerate(half.code)
            if isinstance(start, Start) and not set(self._axes).isdisjoint(start.exchange.collective.axes)
        }
        items = [self._exchanges.describe(start, sizes) for start in starts.values()]
        replicated = {
            id(start.exchange): item
            for start, item in zip(starts.values(), items, strict=True)
            if item.kind == "all_reduce"
            and not item.unreduced
            and all(self._shards.regions[name] is not None for name in item.params)
            and {item.axes} == set(map(self._replica_axes, item.params))
        }
        reductions = Counter(name for item in items if item.kind != "all_gather" for name in item.params)
        storage = self._shards.storage
        addable = (name for name, count in reductions.items() if count == 1 and not storage[name].offloaded)
        described = _Starts(tuple(starts), tuple(items), replicated, frozenset(addable))
        if not any(
            varies(start.exchange.tensor_specs)
            for start in starts.values()
            if not start.exchange.collective.ragged
        ):
            self._starts[half] = described
        return described

    def _kept(self, starts: _Starts, syncs: bool) -> list[tuple[int, AgendaItem]]:
        skipped = () if syncs else set(starts.replicated.values())
        return [
            (place, item)
            for place, item in zip(starts.places, starts.items, strict=True)
            if item not in skipped
        ]

    def _replica_axes(self, name: str, among: Iterable[str] | None = None) -> Axes:
        """The data axes, or those of `among`, along which ranks store the same part of a parameter."""
        copied = self._shards.parameters[name].sharding.copied_over
        return tuple(axis for axis in (self._axes if among is None else among) if axis in copied)

    def _differ(self, digests: Sequence[str]) -> bool:
        return len({tuple(digests[rank] for rank in peers) for peers in self._peer_sets}) > 1

    def _merge(self, agendas: Sequence[Agenda], digests: Sequence[str]) -> Agreement:
        # A shard's stages act as one, so two shards are alike only if all their ranks are.
        kinds = {rank: tuple(digests[peer] for peer in peers) for peers in self._peer_sets for rank in peers}
        by_kind = {kinds[rank]: agendas[rank] for rank in self.counterparts}
        own, different = list(by_kind).index(kinds[self._world.rank]), list(by_kind.values())
        sequences = [agenda.items for agenda in different]
        merged = take_turns(sequences) if self._pipeline else merge(sequences, self._overlap)
        served: defaultdict[int, list[AgendaItem]] = defaultdict(list)
        index = 0
        for item, owners in merged:
            if own in owners:
                index += 1
            else:
                served[index].append(item)

        def elsewhere(gathers: bool) -> tuple[str, ...]:
            return union(
                (name for name in item.params if self._shards.storage[name].region(self._mesh, rank) is None)
                for rank, agenda in enumerate(agendas if self._pipeline else ())
                for item in agenda.items
                if (item.kind == "all_gather") == gathers
            )

        return Agreement(
            union(agenda.gradients for agenda in different),
            union(agenda.unsynced for agenda in different),
            union(agenda.buffers for agenda in different),
            different[0].syncs,
            different[0].reduces,
            True,
            served,
            tuple(
                item for item, owners in merged if len(owners) < len(different) and item.kind != "all_gather"
            ),
            elsewhere(gathers=True),
            elsewhere(gathers=False),
        )

    def _connect(self, sums: Iterable[tuple[str, Axes]]) -> None:
        """Make the groups that `_finish_sums` needs for these gradients. All ranks call this together."""
        with self._world.abort_on_error("connecting the data shards"):
            for axes in sorted({self._sum_axes(name, unreduced) for name, unreduced in sums} - {()}):
                self._world.over(self._mesh, axes)

    def _borrow(self, name: str, shard: Tensor) -> Tensor:
        """Return this rank's shard of a parameter, from the stage that stores it. All stages call this."""
        stored, at = self._shards.storage[name], self._shards.grid.coordinates
        assert stored.owner
        if self._shards.regions[name] is None:
            shard = shard.new_empty(stored.layout(self._mesh).local_shape(stored.shape, self._mesh, at))
        self._shards.grid.broadcast(stored.owner[:1], f"lending {name}", shard, root=stored.owner[1])
        return shard

    def _serve(
        self, item: AgendaItem, shard_of: Callable[[str], Tensor], partial: dict[str, Tensor | None]
    ) -> None:
        if item.kind == "all_gather":
            self._exchanges.gather(item, list(map(shard_of, item.params)))
            return
        for name, term in zip(item.params, self._exchanges.reduce(item, ()), strict=True):
            partial[name] = term if (before := partial[name]) is None else before.add_(term)

    def _sum_axes(self, name: str, unreduced: Axes) -> Axes:
        """Return `unreduced`, and the axes within a data shard along which the parameter is replicated.

        Along the latter, only the first replica contributes to the sum.
        """
        inner = (axis for axis in self._mesh.axes if axis not in self._axes and self._mesh.size(axis) > 1)
        return self._mesh.ordered((*unreduced, *self._replica_axes(name, inner)))

    def _finish_sums(self, partial: Mapping[Axes, Mapping[str, Tensor | None]]) -> dict[str, Tensor]:
        """Reduce gradients over the axes that they are partial sums over."""
        totals: dict[str, Tensor] = {}
        buckets: defaultdict[tuple[Axes, Axes, str], dict[str, Tensor | None]] = defaultdict(dict)
        for unreduced, terms in partial.items():
            for name, term in terms.items():
                dtype = str(self._shards.storage[name].dtype)
                buckets[unreduced, self._sum_axes(name, unreduced), dtype][name] = term
        for (unreduced, axes, dtype), own in buckets.items():
            sums: Sequence[Tensor | None] = list(own.values())
            if axes:
                counts = not any(
                    self._shards.grid.coordinates[axis] for axis in axes if axis not in unreduced
                )
                item = AgendaItem("all_reduce", axes, tuple(own), (dtype,) * len(own))
                sums = self._exchanges.reduce(item, sums if counts else ())
            for name, total in zip(own, sums, strict=True):
                if total is not None:
                    totals[name] = totals[name].add_(total) if name in totals else total
        return totals

    def take_unsynced(self, names: Iterable[str]) -> dict[str, Tensor]:
        """Return the shards of these `.grad`s that have not been averaged, and forget that they have not."""
        taken = [name for name in names if self._unsynced.pop(name, True) is None]
        # Until now, each data shard could do with its own gradients as it liked.
        if taken and len(self.counterparts) == self._world.size:
            forget_histories(self._shards, taken)
            if running_backward_id() is not None:  # in which autograd may yet write to them
                after_this_backward(functools.partial(forget_histories, self._shards, taken))
        return self._gradients_of(taken)

    def _gradients_of(self, names: Iterable[str]) -> dict[str, Tensor]:
        parameters = self._shards.parameters
        present = [name for name in names if parameters[name].grad is not None]
        for name in present:
            if is_unsharded_gradient(parameters[name]):
                raise RunError(
                    f"{name} is sharded and its .grad is a plain tensor, in which no_sync cannot accumulate. "
                    "Set .grad to None or to torch.zeros_like(parameter), or leave out no_sync."
                )
        return {name: local_gradient(self._shards, name) for name in present}

    def _broadcast_buffers(self) -> None:
        if not self._diverged:
            return
        members, by_dtype = buffers_of(self._shards.model), defaultdict(list)
        for buffer in (members[name].get() for name in self._diverged if name in members):
            by_dtype[buffer.dtype].append(buffer)
        self._diverged.clear()
        collective, world = Collective("all_reduce", self._axes, "first"), self._world
        with world.abort_on_error("the broadcast of the first data shard's buffers"), torch.no_grad():
            for dtype, buffers in by_dtype.items():
                flat = torch.cat([buffer.reshape(-1) for buffer in buffers])
                tensor_specs = (TensorSpec(tuple(flat.shape), dtype, donated=True),)
                exchange = Exchange(
                    collective, world.rank, self.counterparts, tensor_specs, "the model's buffers"
                )
                channel = Channel(world, exchange, world.over(self._mesh, self._axes))
                (flat,) = channel.wait(channel.start(flat))
                for buffer, values in zip(
                    buffers, flat.split([buffer.numel() for buffer in buffers]), strict=True
                ):
                    write_buffer(buffer, values.view(buffer.shape))
