"""What a step reads is live, or guarded, or refused, and costs no more compiles or traces than it must."""

import array
import collections
import copy
import gc
import math
import sys
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import shardfx
from tests.support import ranks

FSDP = "mesh dp=*\ninput ** (dp, ...)\nfsdp dp\n"
WEIGHT = 1.0


def mlp(*middle, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 6), *middle, nn.Tanh(), nn.Linear(6, 4))


def traces_after_the_example():
    pair = Pair(nn.Linear(4, 4), lambda model, x: model(x).sum(), example=(batch(),))
    pair.step()
    return pair.traces


def test_the_first_call_does_not_trace_the_example_again():
    assert ranks.run(2, traces_after_the_example) == [0, 0]


def batch():
    return torch.randn(4, 4, generator=torch.Generator().manual_seed(1))


class Pair:
    """A sharded model beside an eager copy. Each step compares them, and traces are counted."""

    def __init__(self, model, loss, spec=FSDP, **options):
        self.eager, self.loss, self.traces = copy.deepcopy(model), loss, 0
        self.model, self.sharded = model, shardfx.compile(model, spec, loss=loss, **options)
        compiler = self.sharded._steps.compiler
        capture = compiler._trace

        def counting(*args, **kwargs):
            self.traces += 1
            return capture(*args, **kwargs)

        compiler._trace = counting

    @property
    def compiles(self):
        return self.sharded._steps.cache.compiles.total()

    def step(self, *args, clear=True):
        if clear:
            self.sharded.zero_grad()
            self.eager.zero_grad()
        found, expected = self.sharded.forward_backward(batch(), *args), self.loss(self.eager, batch(), *args)
        (expected[0] if isinstance(expected, tuple) else expected).backward()
        grads = {name: it.grad for name, it in self.eager.named_parameters()}
        torch.testing.assert_close((found, self.sharded.full_grads()), (expected, grads))


def without_audits(pair):
    pair.sharded._steps.audits["train"].due = math.inf
    return pair


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.weight = weight
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -ctx.weight * grad, None


def mixture(y, weight):
    return (1 - weight) * y.square().mean() + y.abs().mean() * weight


class Trainer:
    def __init__(self):
        self.step, self.log = 0, []

    def loss(self, model, x):
        weight = min(1.0, (self.step + 1) / 100)
        return mixture(model(x), weight), {"weight": weight}


class Tempered(nn.Module):
    def forward(self, x):
        return (x / self.temperature).softmax(-1)


def anneal(where):
    """Gives the compiles, and the traces after the first few steps."""
    global WEIGHT
    settings, trainer, weight = types.SimpleNamespace(weights={"fit": 1.0}), Trainer(), 1.0
    model = mlp(Tempered())
    model[1].temperature = 1.0

    def setting(model, x, weight):
        model[1].temperature = weight
        return model(x).square().mean()

    losses = {
        "global": lambda model, x, _: mixture(model(x), WEIGHT),
        "closure": lambda model, x, _: mixture(model(x), weight),
        "dict": lambda model, x, _: sum(mixture(model(x), it) for it in settings.weights.values()),
        "argument": lambda model, x, weight: mixture(model(x), weight),
        "module": lambda model, x, _: model(x).square().mean(),
        "set by the loss": setting,
        "step counter": lambda model, x, _: trainer.loss(model, x),
        "backward": lambda model, x, weight: Reversal.apply(model(x), weight).square().mean(),
    }
    pair = without_audits(Pair(model, losses[where]))
    for step in range(10):
        WEIGHT = weight = settings.weights["fit"] = 0.9 - step / 17
        trainer.step = step
        trainer.log.append(step)
        if where == "module":
            pair.model[1].temperature = pair.eager[1].temperature = weight
        pair.step(weight)
        pair.traces *= step > 6
    assert pair.model[1].temperature == pair.eager[1].temperature
    return pair.compiles, pair.traces


@pytest.mark.parametrize(
    "where",
    ["global", "closure", "dict", "argument", "module", "set by the loss", "step counter", "backward"],
)
def test_an_annealed_number_is_soon_neither_compiled_nor_traced(where):
    assert ranks.run(2, anneal, where) == [(2, 0)] * 2


def anneal_in_a_pipeline():
    spec = "mesh pp=2\nmicrobatches 2\npipeline pp"
    pair = Pair(
        mlp(), lambda model, x, weight: mixture(model(x * weight), weight), spec, example=(batch(), 0.3)
    )
    for step in range(5):
        pair.step(0.3 + step / 7)
    return pair.compiles


def test_an_annealed_number_reaches_every_stage():
    assert ranks.run(2, anneal_in_a_pipeline) == [2, 2]


def cosine_schedule():
    def loss(model, x, step):
        return mixture(model(x), math.cos(step / 30))

    pair = Pair(mlp(), loss)
    with pytest.warns(shardfx.ShardfxWarning, match="traces this model again .* input step changed"):
        for step in range(1, 20):
            pair.step(step)
    return pair.compiles


def test_a_number_that_c_code_reads_is_traced_at_each_step_but_not_compiled():
    assert ranks.run(1, cosine_schedule) == [2]


def refresh_a_reference():
    reference = mlp(seed=5).requires_grad_(False)
    pair = without_audits(Pair(mlp(), lambda model, x: functional.mse_loss(model(x), reference(x))))
    pair.step()
    pair.traces, old = 0, weakref.ref(reference[0].weight)
    for seed, assign in enumerate((False, True)):
        reference.load_state_dict(mlp(seed=seed + 6).state_dict(), assign=assign)
        pair.step()
    reference = mlp(seed=9).requires_grad_(False)
    pair.step()
    gc.collect()
    return pair.compiles, pair.traces, old()


def test_outside_tensors_are_read_at_each_call_and_not_kept():
    assert ranks.run(2, refresh_a_reference) == [(1, 0, None)] * 2


def anchor_to_sharded_copies():
    anchors = {}

    def loss(model, x):
        return model(x).mean() + sum(
            (it - anchors[name] * 2).square().sum() for name, it in model.named_parameters()
        )

    sharded = shardfx.compile(mlp(), FSDP, loss=loss)
    anchors |= {name: it.detach().clone() for name, it in sharded.named_parameters()}
    found = sharded.forward_backward(batch())
    anchors |= mlp().state_dict()
    return found, loss(mlp(), batch()).detach()


def test_the_loss_may_read_copies_of_sharded_parameters():
    for found, expected in ranks.run(2, anchor_to_sharded_copies):
        torch.testing.assert_close(found, expected)


def diverge(what):
    settings = types.SimpleNamespace(weight=0.5, table=torch.ones(4))
    pair = Pair(mlp(), lambda model, x: mixture(model(x) * settings.table, settings.weight))
    for settings.weight in (0.5, 0.4, 0.3):
        pair.step()
    before = getattr(settings, what)
    setattr(settings, what, before + torch.distributed.get_rank())
    with pytest.raises(shardfx.RunError, match="The ranks traced different values"):
        pair.step()
    setattr(settings, what, before)
    pair.step()


@pytest.mark.parametrize("what", ["weight", "table"])
def test_ranks_whose_live_values_differ_stop_and_can_go_on(what):
    ranks.run(2, diverge, what)


def change_what_no_guard_sees(kind):
    def loss(model, x):
        y = model(x)
        return (y * getattr(sys, "shardfx_test_weight")).mean()  # noqa: B009

    make = {"number": float, "tensor": torch.tensor}[kind]
    sys.shardfx_test_weight = make(2.0)
    pair = Pair(mlp(), loss)
    for _ in range(3):
        pair.step()
    sys.shardfx_test_weight = make(3.0)
    with pytest.raises(shardfx.RunError) as caught:
        pair.step()
    pair.step()
    return str(caught.value)


@pytest.mark.parametrize("kind", ["number", "tensor"])
def test_an_audit_names_the_line_that_guards_missed(kind):
    for message in ranks.run(2, change_what_no_guard_sees, kind):
        assert "shardfx_test_weight" in message and "since call 2" in message


def section(size, **own):
    return {f"option{at}": 0 for at in range(size)} | own


def nested(depth, inner):
    return types.SimpleNamespace(below=nested(depth - 1, inner), others=[[]] * 30) if depth else inner


def change_inside_large_values():
    weights, key = [1.0, 1.0], "".join(["wei", "ght"])
    config = section(20, train=section(20, loss=section(20, weight=1.0)))
    table, rows = np.ones(2**18), [{key: 1.0} for _ in range(6000)]
    long, summed, packed, deep = [1.0] * 200_000, [0.0] * 20_000, array.array("d", [1.0]), nested(6, weights)

    captured, wrapped = [1.0], collections.UserDict(dict.fromkeys(range(9000), 1.0))
    registry = [lambda: captured[0]] * 5000

    def loss(model, x):
        factors = config["train"]["loss"]["weight"], float(table[7]), rows[9][key], long[-1], packed[0]
        factors += 1 + sum(summed), deep.below.below.below.below.below.below[0]
        return model(x).square().mean() * math.prod(factors) * registry[3]() * wrapped[5]

    pair = without_audits(Pair(mlp(), loss))
    pair.step()
    places = (config["train"]["loss"], key), (table, 7), (rows[9], key), (long, -1), (packed, 0)
    for holder, at in (*places, (summed, 12_345), (weights, 0), (captured, 0), (wrapped, 5)):
        holder[at] += 0.5
        pair.step()
    pair.traces, table[8], rows[10][key], long[0] = 0, 5.0, 5.0, 5.0
    pair.step()
    watches = pair.sharded._steps.cache.latest["train"].guard.variants[0].watches
    return pair.traces, sum(contents.size for _, contents in watches) < 100_000


def test_what_the_trace_reads_is_guarded_at_any_size_or_depth_and_the_rest_is_free():
    assert ranks.run(1, change_inside_large_values) == [(0, True)]


def read_by_a_computed_name():
    counters = types.SimpleNamespace(**{"read!": "", "unread!": ""})
    names = list(vars(counters))
    pair = Pair(
        mlp(), lambda model, x: model(x).mean() * (2.0 if len(getattr(counters, names[0])) > 6 else 1.0)
    )
    for step in range(9):
        vars(counters).update(dict.fromkeys(names, "x" * step))
        without_audits(pair).step()


def test_a_value_that_has_long_changed_to_no_effect_is_still_guarded_if_it_is_read():
    ranks.run(1, read_by_a_computed_name)


def switch_in_the_loss():
    def loss(model, x, task):
        for name, layer in (("first", model[0]), ("last", model[2])):
            layer.requires_grad_(name == task)
        model.task = task
        return model(x).square().mean()

    pair = without_audits(Pair(mlp(), loss))
    for at, task in enumerate(["first", "last"] * 3):
        pair.traces *= at > 3
        pair.step(task)
        assert pair.model.task == task and pair.model[0].weight.requires_grad == (task == "first")
    return pair.traces


def test_what_the_loss_sets_on_the_model_stays_set():
    assert ranks.run(2, switch_in_the_loss) == [0, 0]


def store_activations():
    model, features = mlp(), {"hidden": 0.0}
    model[0].register_forward_hook(lambda module, args, output: features.update(hidden=output))

    def loss(model, x):
        model.latest = model(x)
        return model.latest.mean() + features["hidden"].square().mean()

    sharded = shardfx.compile(model, FSDP, loss=loss)
    for _ in range(3):
        torch.testing.assert_close(sharded.forward_backward(batch()), sharded.evaluate(batch()))
        assert (model.latest.shape, features["hidden"].shape) == ((4, 4), (4, 6))
        for stored in (model.latest, features["hidden"]):
            with pytest.raises(shardfx.RunError, match=r"(latest|hidden) holds an activation"):
                stored.sum()


def test_a_stored_activation_cannot_be_mistaken_for_this_steps():
    ranks.run(1, store_activations)


def read_gradients():
    def loss(model, x):
        grad = model[0].weight.grad
        return model(x).square().mean() * (1 if grad is None else 1 + grad.abs().sum())

    pair = Pair(mlp(), loss)
    for clear in (True, False, False, True, False):
        pair.step(clear=clear)
    return pair.compiles


def test_the_step_reads_the_gradients_so_far():
    assert ranks.run(2, read_gradients) == [2, 2]


def replace_a_layer(how):
    pair = Pair(mlp(), lambda model, x: model(x).mean())
    pair.step()
    if how == "new":
        pair.model[2] = nn.Linear(6, 4)
    else:
        pair.model[0], pair.model[2] = pair.model[2], pair.model[0]
    with pytest.raises(shardfx.RunError, match=r"[02]\.weight was replaced"):
        pair.step()


@pytest.mark.parametrize("how", ["new", "exchanged"])
def test_a_layer_with_other_parameters_is_refused(how):
    ranks.run(2, replace_a_layer, how)
