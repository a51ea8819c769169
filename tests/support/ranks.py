"""Runs a module-level function on several real processes that talk over Gloo on loopback.

`run` uses a pool that lives for the whole test run. `launch` starts fresh processes, for tests in which ranks
fail, die or freeze. Both fork from a server that has imported torch, because importing it takes seconds.
"""

import contextlib
import gc
import multiprocessing
import os
import pickle
import socket
import time
import traceback
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing import connection

import torch
import torch.distributed as dist
from torch.distributed.tensor import debug

_LOOPBACK = "127.0.0.1"
_context = multiprocessing.get_context("forkserver")
_PRELOADED = [
    "pytest",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.tensor",
    "transformers.models.gpt2.modeling_gpt2",
    "transformers.models.llama.modeling_llama",
    "shardfx.compiling",
]
_context.set_forkserver_preload(_PRELOADED)


@dataclass(frozen=True)
class Outcome:
    """How a function ended on one rank. A rank that died has only an `exit_code`."""

    value: object = None
    error: BaseException | None = None
    traceback: str = ""
    seconds: float = 0.0
    exit_code: int | None = None


def run(world_size, function, *args, timeout=120.0, **kwargs):
    """Call `function` on each rank, inside a new default process group, and give the results by rank."""
    while len(_pool) < world_size:
        _pool.append(_Worker())
    workers = _pool[:world_size]
    try:
        with _rendezvous(world_size) as environment:
            for rank, worker in enumerate(workers):
                worker.submit(environment(rank), _in_group, (timeout, function, args, kwargs), {})
            values = {}
            for rank, outcome in _outcomes(workers, range(world_size), timeout):
                if outcome.error is not None or outcome.exit_code is not None:
                    cause = outcome.traceback or f"It exited with code {outcome.exit_code}."
                    raise AssertionError(f"rank {rank} of {world_size} failed:\n{cause}")
                values[rank] = outcome.value
    except BaseException:
        # The other ranks may be stuck in a collective.
        close()
        raise
    return [values[rank] for rank in range(world_size)]


def launch(world_size, function, *args, timeout=120.0, frozen=(), agent_store=True, **kwargs):
    """Call `function` in fresh processes with torchrun's environment, and give an `Outcome` for each rank.

    No process group is made. A rank stays alive until all have answered; then each must exit by itself, with
    the code in its outcome. `frozen` ranks are not waited for. Without `agent_store`, rank 0 serves the
    store, as under `srun`.
    """
    workers = [_Worker() for _ in range(world_size)]
    try:
        with _rendezvous(world_size, agent_store) as environment:
            for rank, worker in enumerate(workers):
                worker.submit(environment(rank), function, args, kwargs)
            living = [rank for rank in range(world_size) if rank not in frozen]
            found = dict(_outcomes(workers, living, timeout))
            for rank in living:
                workers[rank].pipe.close()
            for rank in living:
                workers[rank].process.join(timeout)
                found[rank] = Outcome(**{**vars(found[rank]), "exit_code": workers[rank].process.exitcode})
    finally:
        for worker in workers:
            worker.kill()
    return [found.get(rank, Outcome()) for rank in range(world_size)]


def preload_first(module):
    """Have every rank import `module` before torch. Call this before the first rank starts."""
    _context.set_forkserver_preload([module, *_PRELOADED])


def close():
    """End the pool's processes. The next `run` starts new ones."""
    while _pool:
        _pool.pop().kill()


class _Worker:
    def __init__(self):
        self.pipe, theirs = _context.Pipe()
        self.process = _context.Process(target=_serve, args=(theirs,), daemon=True)
        self.process.start()
        theirs.close()

    def submit(self, environment, function, args, kwargs):
        # Plain pickling copies tensors, where the pipe's own would let all ranks share their memory.
        self.pipe.send_bytes(pickle.dumps((environment, pickle.dumps((function, args, kwargs)))))

    def outcome(self):
        try:
            return pickle.loads(self.pipe.recv_bytes())
        except (EOFError, ConnectionError):
            self.process.join()
            return Outcome(exit_code=self.process.exitcode)

    def kill(self):
        self.process.kill()
        self.process.join()
        self.pipe.close()


_pool: list[_Worker] = []


def _outcomes(workers, ranks, timeout):
    deadline = time.monotonic() + timeout
    waiting = {workers[rank].pipe: rank for rank in ranks}
    while waiting:
        ready = connection.wait(list(waiting), max(0.0, deadline - time.monotonic()))
        if not ready:
            raise TimeoutError(f"ranks {sorted(waiting.values())} did not finish within {timeout} s")
        for pipe in ready:
            rank = waiting.pop(pipe)
            yield rank, workers[rank].outcome()


@contextlib.contextmanager
def _rendezvous(world_size, agent_store=True):
    """Serve a store, as torchrun's agent does, and give a function from a rank to its environment."""
    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = None
    if agent_store:
        store = dist.TCPStore(
            _LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
    listener.close()
    yield lambda rank: {
        "MASTER_ADDR": _LOOPBACK,
        "MASTER_PORT": str(port),
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(world_size),
        "LOCAL_WORLD_SIZE": str(world_size),
        "TORCHELASTIC_USE_AGENT_STORE": str(agent_store),
        "TORCHELASTIC_RESTART_COUNT": "0",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    del store


def _serve(pipe):
    torch.set_num_threads(1)
    gc.set_threshold(200_000)  # as in conftest.py
    gc.freeze()
    while True:
        try:
            environment, task = pickle.loads(pipe.recv_bytes())
        except EOFError:
            return
        os.environ.update(environment)
        started = time.monotonic()
        try:
            function, args, kwargs = pickle.loads(task)
            value = function(*args, **kwargs)
            reply = pickle.dumps(Outcome(value, seconds=time.monotonic() - started))
        except BaseException as error:
            seconds = time.monotonic() - started
            reply = pickle.dumps(Outcome(None, _portable(error), traceback.format_exc(), seconds))
        pipe.send_bytes(reply)
        # A process group lives as long as any garbage that refers to it, and its threads poll.
        gc.collect()


def _portable(error):
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")


def _in_group(timeout, function, args, kwargs):
    dist.init_process_group("gloo", timeout=timedelta(seconds=timeout))
    torch.manual_seed(0)
    value = function(*args, **kwargs)
    # A rank that closed its sockets now would fail the peers that are still receiving.
    dist.barrier()
    dist.destroy_process_group()
    # DTensor would go on using the destroyed groups, for any later mesh of the same shape.
    debug._clear_sharding_prop_cache()
    return value
