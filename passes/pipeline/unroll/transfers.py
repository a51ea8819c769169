"""Place the sends and recvs between the ranks of a pipeline, while their lines are being written.

Lines are written action by action, in an order in which they could run. Each direction between two
ranks is a queue. A send starts when its action ends. Its recv is posted one action before the one that
needs it, and is waited for at the first use. The send is waited for only after that, so it cannot block.
"""

from __future__ import annotations

import operator
from collections import defaultdict, deque
from dataclasses import dataclass, field, replace

from torch import fx

from shardfx.compiler.ir import collectives
from shardfx.compiler.ir.collectives import Collective
from shardfx.compiler.ir.graph import call, info, tensor_type

# A node of the whole graph, and the microbatch of this copy if it has one for each.
Instance = tuple[fx.Node, int | None]


@dataclass
class StageGraph:
    """One pipeline rank's graph so far."""

    graph: fx.Graph = field(default_factory=fx.Graph)
    values: dict[Instance, fx.Node] = field(default_factory=dict)


@dataclass
class _Transfer:
    sender: int
    instances: list[Instance]
    send: fx.Node
    recv: fx.Node | None = None


class Transfers:
    def __init__(self, lines: list[StageGraph], axis: str) -> None:
        self._lines, self._axis = lines, axis
        self._unposted: dict[tuple[int, int], deque[_Transfer]] = defaultdict(deque)
        self._unread: list[dict[Instance, _Transfer]] = [{} for _ in lines]
        self._unfinished: list[list[_Transfer]] = [[] for _ in lines]
        # The last node before each rank's previous action and before its current one.
        self._marks: list[deque[fx.Node]] = [deque(maxlen=2) for _ in lines]

    def begin(self, rank: int, label: str) -> None:
        """Start an action: let go of what earlier ones sent, where the receiver is known to be ready."""
        self.finish(rank, label, only_posted=True)
        last = next(iter(reversed(self._lines[rank].graph.nodes)), None)
        if last is not None and last not in self._marks[rank]:
            self._marks[rank].append(last)

    def send(
        self, rank: int, reader: int, instances: list[Instance], label: str, params: tuple[str, ...]
    ) -> None:
        line = self._lines[rank]
        values = [line.values[instance] for instance in instances]
        near = info(values[-1])
        collective = Collective("send", (self._axis,), params=params, peer=reader)
        facts = near.beside(None, action=label)
        send = call(line.graph, collectives.start, values, facts.but(collective=collective))
        transfer = _Transfer(rank, instances, send)
        self._unposted[rank, reader].append(transfer)
        self._unread[reader].update(dict.fromkeys(instances, transfer))
        self._unfinished[rank].append(transfer)

    def read(self, rank: int, instance: Instance, label: str) -> fx.Node:
        """The node that has `instance` on `rank`, after receiving it if need be."""
        if instance in self._unread[rank]:
            self._receive(rank, self._unread[rank][instance], label)
        return self._lines[rank].values[instance]

    def receive_all(self, rank: int, label: str) -> None:
        for instance in list(self._unread[rank]):
            self.read(rank, instance, label)

    def finish(self, rank: int, label: str, only_posted: bool = False) -> None:
        unfinished = []
        for transfer in self._unfinished[rank]:
            # A parameter is kept anyway, so nothing is gained by waiting early for its send.
            if only_posted and (transfer.recv is None or info(transfer.send).action == "P"):
                unfinished.append(transfer)
            else:
                facts = info(transfer.send).but(type=(), action=label)
                call(self._lines[rank].graph, collectives.wait, (transfer.send,), facts)
        self._unfinished[rank] = unfinished

    def _receive(self, rank: int, transfer: _Transfer, label: str) -> None:
        line, queue = self._lines[rank], self._unposted[transfer.sender, rank]
        while transfer.recv is None:
            self._post(rank, queue.popleft(), label)
        sent = [info(value) for value in transfer.send.args]  # type: ignore[arg-type]
        types = tuple(tensor_type(value) for value in transfer.send.args)  # type: ignore[arg-type]
        wait = call(
            line.graph,
            collectives.wait,
            (transfer.recv,),
            info(transfer.recv).but(type=types, action=label),
        )
        for index, (instance, facts) in enumerate(zip(transfer.instances, sent, strict=True)):
            facts = facts.but(port=None, assignment=None, collective=None, action=label)
            line.values[instance] = call(line.graph, operator.getitem, (wait, index), facts)
            del self._unread[rank][instance]

    def _post(self, rank: int, transfer: _Transfer, label: str) -> None:
        graph, marks, facts = self._lines[rank].graph, self._marks[rank], info(transfer.send)
        assert facts.collective
        facts = facts.but(collective=replace(facts.collective, kind="recv", peer=transfer.sender))
        if not marks:
            transfer.recv = call(graph, collectives.start, (), facts.but(action=label))
            return
        with graph.inserting_after(marks[0]):
            transfer.recv = call(graph, collectives.start, (), facts.but(action=info(marks[0]).action))
        marks[0] = transfer.recv
