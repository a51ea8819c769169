"""The bookkeeping around a CUDA graph, with a stand-in that reads and writes fixed tensors as one does."""

import contextlib
from dataclasses import replace

import pytest
import torch

from shardfx.compiler.errors import RunError
from shardfx.compiler.ir.graph import Port
from shardfx.passes.request import Backend
from shardfx.runtime.cluster.world import World
from shardfx.runtime.execute.cuda_graphs import AddressNumbers, CudaGraphRunner
from tests.support import habits, ranks

PORTS = (Port("param", "w"), Port("input", "x"), Port("key", "key"))


def step(w, x, key):
    return [w * x + key, key + 1]


class Device:
    """Counts direct runs and recordings. A recording computes nothing until it is replayed."""

    def __init__(self, monkeypatch):
        self.runs, self.graphs, self._recording = 0, [], None
        monkeypatch.setattr(
            torch.cuda,
            "CUDAGraph",
            type("Graph", (), {"reset": lambda self: None, "pool": lambda self: self}),
        )
        monkeypatch.setattr(torch.cuda, "graph", self._record)

    @contextlib.contextmanager
    def _record(self, graph, pool, capture_error_mode):
        self._recording, graph.shard_sizes = graph, pool
        self.graphs.append(graph)
        yield
        self._recording = None

    def run(self, inputs, sizes):
        if self._recording is None:
            self.runs += 1
            return step(*inputs)
        fixed, outputs = list(inputs), [torch.zeros_like(output) for output in step(*inputs)]
        self._recording.replay = lambda: torch._foreach_copy_(outputs, step(*fixed))
        return outputs


@pytest.fixture
def device(monkeypatch):
    return Device(monkeypatch)


def runner(run):
    graphs, numbers = CudaGraphRunner(run, PORTS, World("cpu", 60)), AddressNumbers()
    return lambda inputs, *sizes: graphs(inputs, numbers.of(inputs[:1]), *sizes)


def test_replays_see_new_inputs_and_weights_and_leave_earlier_outputs_alone(device):
    replay, w, found, expected = runner(device.run), torch.ones(3), [], []
    for number in range(5):
        inputs = [w, torch.randn(3), torch.tensor(number)]
        found.append(replay(inputs))
        expected.append(step(*inputs))
        w += 1
    torch.testing.assert_close(found, expected)
    assert (device.runs, len(device.graphs)) == (1, 1)


def test_other_parameters_are_run_directly_and_moved_ones_are_recorded_again(device):
    replay, w, other = (
        runner(device.run),
        torch.ones(3),
        torch.full((3,), 2.0),
    )
    rest = [torch.randn(3), torch.tensor(0)]
    for weight, counts in [
        (w, (1, 0)),
        (w, (1, 1)),
        (other, (2, 1)),
        (w, (2, 1)),
        (other, (3, 1)),
        (other, (3, 2)),
    ]:
        torch.testing.assert_close(replay([weight, *rest]), step(weight, *rest))
        assert (device.runs, len(device.graphs)) == counts


def test_each_of_the_first_shapes_that_come_twice_gets_a_graph_in_one_pool(device, monkeypatch):
    monkeypatch.setattr("shardfx.runtime.execute.cuda_graphs._MOST_RECORDINGS", 2)
    replay, w = runner(lambda *args: device.run(*args)[:1]), torch.ones(1)
    for length in (3, 4, 9, 3, 4, 5, 5, 5, 3, 4):
        inputs = [w, torch.randn(length), torch.tensor(length)]
        torch.testing.assert_close(replay(inputs, {"x[0]": length}), step(*inputs)[:1])
    assert device.runs == 6 and [graph.shard_sizes for graph in device.graphs] == [None, device.graphs[0]]


def move_on_one_rank():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(
            "shardfx.compiling._choose_backend", lambda name, *_: replace(Backend.named(name), replayed=True)
        )
        seen = []
        monkeypatch.setattr(
            CudaGraphRunner,
            "__call__",
            lambda self, inputs, addresses, sizes: seen.append(addresses) or self._run(inputs, sizes),
        )
        model, sharded = habits.compiled(habits.FSDP)
        reads, shard = sharded._world.reads, model[0].weight.to_local()
        for moves in (False, False, True, False):
            if moves and sharded._world.rank:
                sharded._shards.local("0.weight").data = shard.detach().clone()
            before = reads.rounds
            sharded.forward_backward(habits.X, habits.Y)
    return seen, reads.rounds - before


def test_all_ranks_learn_in_the_call_s_one_round_that_the_parameters_of_one_have_moved():
    assert ranks.run(2, move_on_one_rank) == [([(0, 0), (0, 0), (0, 1), (0, 1)], 1)] * 2


def test_a_step_that_cannot_be_recorded_says_what_to_do(device):
    def run(inputs, sizes):
        if device.graphs:
            raise RuntimeError("operation not permitted when stream is capturing")
        return step(*inputs)

    replay, inputs = (
        runner(run),
        [torch.ones(3), torch.ones(3), torch.tensor(0)],
    )
    replay(inputs)
    with pytest.raises(RunError, match=r"(?s)not permitted.*Leave cuda_graphs out"):
        replay(inputs)
