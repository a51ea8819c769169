"""Turns one rank's failure into an error on every living rank that names the cause.

A rank that cannot go on leaves a report in the rendezvous store and closes its connections. That fails the
ranks that wait for it, which do the same, so the news spreads at once instead of after a timeout each. Every
rank then follows the reports from whom it waited for to whom they waited for. The trail ends at a rank that
raised an exception, or at one that left no report. None of this costs anything until something fails.
"""

from __future__ import annotations

import contextlib
import json
import threading
import time
import weakref
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import Store  # type: ignore[attr-defined]

from shardfx.compiler.errors import RunError
from shardfx.compiler.torch_private import before_groups_end

_REPORT_SECONDS = 1.5
_UNUSED_TAG = 1 << 20

SAME_CALLS = (
    "Every rank must make the same calls in the same order. Under `if rank == 0`, a script may only read "
    "weights, as torch.save and generate do. For other work with full weights on one rank, enter "
    "`with sharded.unsharded(rank=0) as model:` on every rank."
)


@dataclass(frozen=True)
class FailureReport:
    """Why a rank stopped: it waited for `peers` in `activity`, or it raised `error`."""

    activity: str
    peers: tuple[int, ...] = ()
    error: str = ""


class FailureBreaker:
    """The connections of this process, which are all closed permanently at the first failure."""

    def __init__(self, rank: int, size: int, store: Store) -> None:
        self.rank = rank
        self.size = size
        self._store = store
        # The store may have outlived an earlier attempt at this job.
        store.delete_key(_key(rank))
        self.links: dict[dist.ProcessGroup, set[int]] = {}  # the members that each group has connected to
        self._on_gpu: list[dist.ProcessGroup] = []
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()
        self._failure: str | None = None
        self._deadlock_reason = ""  # why the wait under way could never have ended

    def protect(self, group: dist.ProcessGroup, connected: bool = True, on_gpu: bool = False) -> None:
        if on_gpu:
            self._on_gpu.append(group)
        self.links[group] = set(range(group.size())) - {group.rank()} if connected else set()

    def release_in_time(self, graph: torch.cuda.CUDAGraph) -> None:
        """Have `graph` released before the process groups end.

        NCCL neither closes nor aborts a communicator while a CUDA graph that uses it exists.
        """
        self._graphs.add(graph)
        before_groups_end(self.release_graphs)

    def release_graphs(self) -> None:
        while self._graphs:
            self._graphs.pop().reset()

    @property
    def tripped(self) -> bool:
        return self._failure is not None

    @contextlib.contextmanager
    def abort_on_error(self, activity: str) -> Iterator[None]:
        """Disconnect if the block raises, so that other ranks do not wait for its remaining collectives."""
        if self._failure is not None:
            raise RunError(
                "The ranks are out of step after an earlier failure. Start the job again, from a checkpoint "
                f"if there is one. The failure was:\n{self._failure}"
            )
        try:
            yield
        except BaseException as error:
            if self._failure is None and self.size > 1:
                self._failure = f"Rank {self.rank} raised {summary(error)}"
                self._trip(FailureReport(activity, error=summary(error)))
            raise

    def lost(self, activity: str, peers: tuple[int, ...], timeout: float, started: float) -> RunError:
        """Disconnect, and return the error for an operation that failed. It began at the time `started`."""
        if self._deadlock_reason:
            self._failure = f"Rank {self.rank} is alone in {activity}.\n{self._deadlock_reason}"
            self._trip(FailureReport(activity, error=f"RunError: {self._failure}"))
            return RunError(self._failure)
        # torch raises the same class for a timeout as for a closed link. It rounds timeouts to milliseconds.
        has_timed_out = time.monotonic() - started > timeout - 0.01
        trouble = f"waited {timeout:g} s for" if has_timed_out else "lost contact with"
        self._failure = f"Rank {self.rank} {trouble} {named(peers)} in {activity}."
        reports = self._trip(FailureReport(activity, peers))
        self._failure += "\n" + _diagnosis(reports, self.rank)
        return RunError(self._failure)

    def give_up(self, reason: str) -> None:
        """From another thread, end the wait under way with an error that gives `reason`."""
        self._deadlock_reason = reason
        self.disconnect()

    def disconnect(self) -> None:
        """Fail every wait on this process's connections, at both ends. Any thread may call it."""
        on_gpu = self._on_gpu if dist.is_initialized() else []
        for group, members in self.links.items():
            # Gloo has no abort, but it closes all of a group's sockets when one receive times out.
            for member in () if group in self._on_gpu else sorted(members):
                with contextlib.suppress(RuntimeError):
                    work = group.recv([torch.empty(1, device="cpu")], member, _UNUSED_TAG)
                    work.wait(timedelta(milliseconds=1))
        if on_gpu:
            self.release_graphs()
            # All at once, because an abort waits for the device, where the next group's kernel may be stuck.
            with ThreadPoolExecutor(len(on_gpu), "shardfx-abort") as threads:
                list(threads.map(dist.ProcessGroup.abort, on_gpu))

    def _trip(self, report: FailureReport) -> dict[int, FailureReport] | None:
        """Publish `report` and disconnect. Return the reports behind it, or None if the store is down."""
        reports: list[dict[int, FailureReport]] = []

        def inquire() -> None:
            with contextlib.suppress(RuntimeError):
                self._store.set(_key(self.rank), json.dumps(asdict(report)))
                reports.append(_follow(self._store, {self.rank: report}))

        # In a thread, because the store blocks when its server is the rank that froze.
        inquiry = threading.Thread(target=inquire, name="shardfx-inquiry", daemon=True)
        inquiry.start()
        self.disconnect()
        inquiry.join(_REPORT_SECONDS + 0.5)
        return reports[0] if reports else None


def named(ranks: Iterable[int]) -> str:
    """Format ranks for a message, as in `rank 2` or `ranks 0, 1, 4-7`."""
    runs: list[list[int]] = []
    for rank in sorted(ranks):
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    text = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 3 else ", ".join(map(str, run)) for run in runs)
    return f"rank {text}" if text.isdigit() else f"ranks {text}"


def summary(error: BaseException) -> str:
    return "\n".join([f"{type(error).__name__}: {error}".rstrip(": "), *getattr(error, "__notes__", ())])


def _key(rank: int) -> str:
    return f"shardfx/failure/{rank}"


def _unreported(reports: dict[int, FailureReport]) -> list[int]:
    return sorted({peer for report in reports.values() for peer in report.peers} - reports.keys())


def _follow(store: Store, reports: dict[int, FailureReport]) -> dict[int, FailureReport]:
    deadline = time.monotonic() + _REPORT_SECONDS
    while _unreported(reports) and time.monotonic() < deadline:
        time.sleep(0.02)
        for rank in _unreported(reports):
            if store.check([_key(rank)]):
                fields = json.loads(store.get(_key(rank)))
                reports[rank] = FailureReport(fields["activity"], tuple(fields["peers"]), fields["error"])
    return reports


def _diagnosis(reports: dict[int, FailureReport] | None, rank: int) -> str:
    if reports is None:
        return (
            "The rendezvous store does not answer either, so the process that serves it (rank 0, or torchrun "
            "on the first host) has probably died or frozen. See its log."
        )
    for culprit, report in sorted(reports.items()):
        if report.error:
            return f"The cause is on rank {culprit}, which in {report.activity} raised {report.error}"
    silent = _unreported(reports)
    if not silent:
        waits = [
            f"  rank {waiter} for {named(report.peers)} in {report.activity}"
            for waiter, report in sorted(reports.items())
        ]
        heading = "These ranks are alive and waited for each other, so check the network between them:"
        return "\n".join([heading, *waits])
    waiters = sorted(waiter for waiter, report in reports.items() if set(report.peers) & set(silent))
    trail = "" if rank in waiters else f", awaited by rank {waiters[0]} in {reports[waiters[0]].activity}"
    return (
        f"No answer from {named(silent)}{trail}. Such a rank has died, frozen or ended its script, or is "
        "busy outside shardfx. See its log. If it is only slow, pass a larger `timeout` to shardfx.compile; "
        "if it has fewer batches, loop over sharded.join(batches). " + SAME_CALLS
    )
