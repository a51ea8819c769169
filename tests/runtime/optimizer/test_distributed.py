"""`distribute_optimizer` gives one process's weights from equal gradients, and divides the work."""

import copy
import functools
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.utils.flop_counter import FlopCounterMode

import shardfx
from shardfx.runtime.optimizer.owners import choose_owners, update_cost
from shardfx.runtime.transport.pending import PendingOps
from tests.support import ranks
from tests.support.habits import DDP, FSDP, FSDP_TP, PIPELINE, PIPELINE_FSDP, X, Y, compiled, network, plain

pytestmark = pytest.mark.filterwarnings("error::shardfx.ShardfxWarning")
assert_equal = functools.partial(torch.testing.assert_close, rtol=0, atol=0)
HYBRID = "mesh dp=2 tp=2\ninput ** (dp, ...)\nparam 0.* (tp, ...)\nparam 2.weight (_, tp)"


class Preconditioned(optim.Optimizer):
    """Has nested state, counts steps in Python, and decays parameters that have no gradient."""

    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr, "steps": 0})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            group["steps"] += 1
            for parameter in group["params"]:
                parameter.mul_(0.99)
                if parameter.grad is not None:
                    state, rows = self.state[parameter], parameter.grad.view(len(parameter), -1)
                    if not state:
                        state.update(count=0, factors=[torch.eye(len(rows)), None])
                    state["count"] += 1
                    state["factors"][0].addmm_(rows, rows.T)
                    update = torch.linalg.solve(state["factors"][0], rows).view_as(parameter)
                    parameter.sub_(update, alpha=group["lr"] * state["count"] / group["steps"])


class GloballyClipped(optim.SGD):
    def step(self, closure=None):
        nn.utils.clip_grad_norm_([p for group in self.param_groups for p in group["params"]], 1.0)
        return super().step()


class WithAFunction(optim.SGD):
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["schedule"] = lambda step: 1 / step


class Averaging(optim.SGD):
    def step(self, closure=None):
        dist.all_reduce(self.param_groups[0]["params"][0].grad)


CLASSES = [
    (optim.Muon, {"lr": 0.02}),
    (optim.Adafactor, {}),
    (optim.Adagrad, {}),  # whose constructor makes state
    (optim.AdamW, {"fused": True}),  # which unscales the gradients itself
    (Preconditioned, {}),
]


def groups(cls, model):
    chosen = [(name, p) for name, p in model.named_parameters() if cls is not optim.Muon or p.dim() == 2]
    return [{"params": iter(chosen[:-1])}, {"params": chosen[-1:], "lr": 0.05}]


class Pair:
    """A sharded model and a plain one, which steps from the same gradients."""

    def __init__(self, spec, cls, options):
        self.reference, (self.model, self.sharded) = network(), compiled(spec)
        self.expected = cls(groups(cls, self.reference), **options)
        self.optimizer = shardfx.distribute_optimizer(cls, groups(cls, self.model), **options)
        assert isinstance(self.optimizer, cls) and type(self.optimizer) is not cls

    def step(self, edit=lambda model: None, take=lambda optimizer: optimizer.step()):
        self.sharded.zero_grad()
        self.sharded.forward_backward(X, Y)
        self.sharded.clip_grad_norm_(0.5)
        for parameter, gradient in zip(
            self.reference.parameters(), self.sharded.full_grads().values(), strict=True
        ):
            parameter.grad = gradient
        for model, optimizer in ((self.reference, self.expected), (self.model, self.optimizer)):
            with torch.no_grad():
                edit(model)
            take(optimizer)
        assert_equal(self.sharded.full_state_dict(), dict(self.reference.state_dict()))


def scaled(optimizer):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0)
    scaler.scale(torch.ones(()))
    scaler.step(optimizer)


def training(spec, other_spec, classes, folder):
    for cls, options in classes:
        pair, hooked = Pair(spec, cls, options), []
        pair.optimizer.register_step_post_hook(lambda *_, calls=hooked: calls.append(1))
        schedulers = [optim.lr_scheduler.StepLR(it, 1, 0.5) for it in (pair.expected, pair.optimizer)]
        pair.step(edit=lambda model: setattr(model[2].weight, "grad", None))
        for scheduler in schedulers:
            scheduler.step()
        pair.step(edit=lambda model: model[0].weight.mul_(0.5), take=scaled)
        assert len(hooked) == 2
        pair.step(edit=lambda model: model[4].weight.grad.fill_(torch.inf), take=scaled)
        path = folder / cls.__name__
        if saving := shardfx.save(path, pair.sharded, pair.optimizer, background=cls is optim.Muon):
            saving.wait()
        if dist.get_rank() == 0:
            torch.save(pair.optimizer.state_dict(), folder / "alone.pt")
        dist.barrier()
        alone = torch.load(folder / "alone.pt")
        assert str(alone["state"][0]) == str(plain(pair.expected.state_dict()["state"][0]))

        resumed = Pair(other_spec, cls, options)
        resumed.reference, resumed.expected = pair.reference, pair.expected
        shardfx.load(path, resumed.sharded, resumed.optimizer)
        shardfx.save(path, resumed.sharded, resumed.optimizer)
        undistributed = cls(groups(cls, pair.model), **options)
        shardfx.load(path, pair.sharded, undistributed)
        assert str(plain(undistributed.state[pair.model[0].weight])) == str(alone["state"][0])
        resumed.step()
        resumed.optimizer.load_state_dict(copy.deepcopy(resumed.expected.state_dict()))
        resumed.step()


@pytest.mark.parametrize(
    ("size", "spec", "other_spec", "classes"),
    [
        (2, FSDP, PIPELINE + "\noffload params **", CLASSES[::4]),
        pytest.param(1, FSDP, DDP, CLASSES[:1], marks=pytest.mark.slow),
        pytest.param(3, DDP, FSDP, CLASSES[1:3], marks=pytest.mark.slow),
        pytest.param(4, PIPELINE_FSDP, HYBRID, CLASSES[4:], marks=pytest.mark.slow),
        pytest.param(4, FSDP_TP, DDP, CLASSES[::3], marks=pytest.mark.slow),
    ],
    ids=["fsdp", "alone", "dp", "pipeline", "tp"],
)
def test_the_weights_are_one_process_s_and_checkpoints_load_under_another_spec(
    size, spec, other_spec, classes, tmp_path
):
    ranks.run(size, training, spec, other_spec, classes, tmp_path)


def share_of_the_work():
    def wide():
        sizes = [6, 32, 96, 32, 32, 96, 32, 32, 1]
        return nn.Sequential(*(nn.Linear(*pair, bias=False) for pair in itertools.pairwise(sizes)))

    reference, (model, sharded) = wide(), compiled(FSDP, wide())
    sharded.forward_backward(X, Y)
    reference(X).sum().backward()
    optimizers = (
        optim.Muon(reference.parameters()),
        shardfx.distribute_optimizer(optim.Muon, model.parameters()),
    )
    flops = []
    with mock.patch.object(
        PendingOps, "collective", autospec=True, side_effect=PendingOps.collective
    ) as sent:
        for optimizer in optimizers:
            with FlopCounterMode(display=False) as counter:
                optimizer.step()
            flops.append(counter.get_total_flops())
    stored = sum(state["momentum_buffer"].to_local().numel() for state in optimizers[1].state.values())
    total = sum(parameter.numel() for parameter in model.parameters())
    return flops[1] / flops[0], stored / total, [call.args[1].__name__ for call in sent.call_args_list]


def test_two_ranks_each_do_half_of_muon_with_one_all_to_all_each_way():
    flops, state, collectives = zip(*ranks.run(2, share_of_the_work), strict=True)
    assert max(flops) <= 0.6 and sum(flops) == pytest.approx(1)
    assert max(state) <= 0.6 and sum(state) == pytest.approx(1)
    assert collectives == (["alltoall_base"] * 2,) * 2


def disagreeing():
    pair = Pair(FSDP, optim.Muon, {})
    pair.step()
    before, weight = pair.sharded.full_state_dict(), pair.model[0].weight
    for change, message in (
        (lambda: weight.grad.mul_(2), "changed tensors differently"),
        (lambda: setattr(weight, "grad", None), "0.weight: no gradient"),
        (lambda: pair.optimizer.param_groups[0].update(lr=1.0), "lr of group 0: 1.0 on rank 0"),
    ):
        if dist.get_rank() == 0:
            change()
        with pytest.raises(shardfx.RunError, match=message):
            pair.optimizer.step()
    assert_equal(pair.sharded.full_state_dict(), before)
    with pytest.raises(shardfx.RunError, match="written for one process"):
        shardfx.distribute_optimizer(Averaging, pair.model.parameters())


def test_ranks_that_would_step_differently_raise_and_keep_their_weights():
    ranks.run(2, disagreeing)


@pytest.mark.parametrize(
    ("cls", "reason"),
    [(GloballyClipped, "depends on the others"), (optim.LBFGS, "evaluates"), (WithAFunction, "pickle")],
)
@pytest.mark.parametrize("lr", [1e-3, 0.0])
def test_an_optimizer_that_cannot_be_divided_stays_undistributed(cls, reason, lr):
    with pytest.warns(shardfx.ShardfxWarning, match=reason):
        assert type(shardfx.distribute_optimizer(cls, network().parameters(), lr=lr)) is cls


def test_the_trial_compiles_nothing_for_its_tiny_tensors():
    backend = mock.Mock(side_effect=lambda graph, inputs: graph)

    class Compiled(optim.SGD):
        def step(self, closure=None):
            for parameter in self.param_groups[0]["params"]:
                parameter.detach().sub_(sign(parameter.grad))

    sign = torch.compile(lambda gradient: gradient.sign(), backend=backend, fullgraph=True)
    assert type(shardfx.distribute_optimizer(Compiled, network().parameters())) is not Compiled
    backend.assert_not_called()


def test_bad_arguments_get_the_optimizer_s_own_error_or_the_right_call():
    with pytest.raises(ValueError, match="only supports 2D"):
        shardfx.distribute_optimizer(optim.Muon, network().parameters())
    with pytest.raises(shardfx.RunError, match="class, not a SGD"):
        shardfx.distribute_optimizer(optim.SGD(network().parameters()), [])


def test_llama_s_matrices_are_balanced_over_eight_ranks():
    layer = [(4096, 4096)] * 2 + [(1024, 4096)] * 2 + [(14336, 4096)] * 3
    for shapes in ([layer * 32], [layer] * 32):
        totals = [0.0] * 8
        for group in shapes:
            choose_owners(list(map(update_cost, group)), totals)
        assert max(totals) < 1.05 * sum(totals) / 8
