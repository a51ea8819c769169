"""Replays the ranks' logs together, by the rules of streams and events, to find a deadlock."""

from collections import defaultdict, deque


class _Rank:
    def __init__(self, calls):
        self.calls = deque(calls)
        self.streams = defaultdict(deque)
        self._records = {}  # of each event, the latest
        self._reached = set()

    def issue(self, may_wait):
        """Let the host go on until it has to wait for its device."""
        while self.calls and not (may_wait(self.calls[0]) and any(self.streams.values())):
            call = self.calls.popleft()
            if call.kind == "nccl launch":
                self.streams[call.stream].append(("nccl", call.on))
            elif call.kind == "event" and call.name == "record":
                self._records[call.on] = len(self.calls)
                self.streams[call.stream].append(("record", len(self.calls)))
            elif call.kind == "event" and call.on in self._records:
                self.streams[call.stream].append(("wait", self._records[call.on]))

    def pass_events(self):
        for stream in self.streams.values():
            while stream and (stream[0][0] == "record" or stream[0][1] in self._reached):
                self._reached.add(stream.popleft()[1])

    def stream_at(self, communicator):
        return next((it for it in self.streams.values() if it and it[0] == ("nccl", communicator)), None)

    @property
    def left(self):
        return len(self.calls), sum(map(len, self.streams.values()))


def stuck_ranks(logs, waiting=("sync",)):
    """The ranks that never finish, if each call of the kinds `waiting` first waits for the device.

    An NCCL kernel ends only once it is at the head of a stream on every rank of its communicator.
    """
    ranks, members = [_Rank(calls) for calls in logs], defaultdict(set)
    for rank, calls in zip(ranks, logs, strict=True):
        for launch in calls.of("nccl launch"):
            members[launch.on].add(rank)
    before = None
    while before != (before := [rank.left for rank in ranks]):
        for rank in ranks:
            rank.issue(lambda call: call.kind in waiting)
            rank.pass_events()
        for communicator, users in members.items():
            if all(streams := [rank.stream_at(communicator) for rank in users]):
                for stream in streams:
                    stream.popleft()
    return [number for number, rank in enumerate(ranks) if any(rank.left)]
