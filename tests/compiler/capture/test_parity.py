"""Running the captured graph gives eager PyTorch's loss, gradients and buffers."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from shardfx.compiler.capture import constrain
from shardfx.compiler.ir.graph import Port, body, info, op_name, placeholders
from shardfx.compiler.ops.attention import ATTENTION, ATTENTION_BACKWARD
from tests.support.models import BUILDERS, build
from tests.support.traces import Custom, assert_matches_eager, custom, run, targets, trace

aten = torch.ops.aten


@pytest.mark.parametrize("name", BUILDERS)
def test_families_match_eager(name):
    assert_matches_eager(*build(name))


@pytest.mark.parametrize("name", ["gpt2", "transformer"])
def test_dropout_matches_eager_drawing_from_the_same_key(name):
    assert_matches_eager(*build(name, dropout=0.3))


@pytest.mark.parametrize("name", ["resnet", "transformer"])
def test_evaluation_has_no_gradients_and_changes_no_buffer(name):
    model, example, loss = build(name, dropout=0.3)
    traced = assert_matches_eager(model.eval(), example, loss, "evaluate")
    assert traced.outputs == (Port("result", "0"),)


def test_forward_rebuilds_the_output_and_its_cache_with_real_tensors():
    model, example, _ = build("llama")
    output, _, _ = run(trace(model, example, mode="forward"), model, example)
    expected = model(**example)
    assert type(output) is type(expected) and list(output) == list(expected)
    torch.testing.assert_close(output.logits, expected.logits)
    torch.testing.assert_close(output["loss"], expected.loss)
    token = example["input_ids"][:, :1]
    torch.testing.assert_close(
        *(model(token, past_key_values=x.past_key_values).logits for x in (output, expected))
    )


def test_tied_weights_have_one_placeholder_and_one_gradient():
    traced = trace(*build("gpt2"))
    ports = [info(node).port for node in placeholders(traced.graph)]
    assert ports.count(Port("param", "transformer.wte.weight")) == 1
    assert not any("lm_head" in port.name for port in (*ports, *traced.outputs))


def test_attention_inside_multi_head_attention_is_one_op():
    found = targets(trace(*build("transformer")))
    assert found.count(ATTENTION) == found.count(ATTENTION_BACKWARD) == 6


def test_cuda_keeps_dropout_inside_attention_and_names_only_that_device():
    traced = trace(*build("gpt2", dropout=0.1), device=torch.device("cuda", 0))
    assert targets(traced).count(ATTENTION) == 2
    assert {node.kwargs["device"].type for node in body(traced.graph) if "device" in node.kwargs} == {"cuda"}


def test_a_model_on_meta_has_the_same_graph():
    model, example, _ = build("resnet")
    expected = str(trace(model, example).graph)
    assert str(trace(model.to("meta"), {k: x.to("meta") for k, x in example.items()}).graph) == expected


def test_precision_traces_under_autocast():
    traced = assert_matches_eager(
        *build("llama"), spec="mesh dp=2\nprecision compute=bf16", rtol=0.02, atol=0.004
    )
    assert {info(node).type.dtype for node in body(traced.graph) if op_name(node) == "mm"} == {torch.bfloat16}


def test_a_norm_of_bf16_under_fp32_weights_keeps_fp32_statistics():
    model, example = custom(lambda self, x: self.b(self.a(x)))
    model.b = nn.LayerNorm(6)
    traced = trace(model, example, spec="mesh dp=2\nprecision compute=bf16")
    norm = next(node for node in body(traced.graph) if op_name(node) == "native_layer_norm")
    real = aten.native_layer_norm(example["x"].bfloat16(), [6], model.b.weight, model.b.bias, 1e-5)
    assert [kind.dtype for kind in info(norm).type] == [tensor.dtype for tensor in real]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_batch_norm_updates_its_buffers_again_in_backward_as_eager_does(reentrant):
    model, example = custom(lambda self, x: checkpoint(self.b, self.a(x), use_reentrant=reentrant))
    model.b = nn.Sequential(nn.BatchNorm1d(6), nn.Tanh())
    assert_matches_eager(model, example, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_in_backward_with_the_same_draws(reentrant):
    model, example, _ = build("gpt2", dropout=0.3)
    plain = run(trace(model, example | {"use_cache": False}), model, example)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    example |= {"use_cache": False}
    traced = assert_matches_eager(model, example)
    torch.testing.assert_close(run(traced, model, example), plain)
    places = {
        phase: {(o.modules, o.position) for o in origins(traced, "gelu", "tanh") if o.phase == phase}
        for phase in ("forward", "backward")
    }
    assert len(places["forward"]) == 2 and places["backward"] == places["forward"]


def origins(traced, *names):
    return [info(node).origin for node in body(traced.graph) if op_name(node) in names]


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clamp(min=0)

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


def writes_to_a_slice(self, x):
    y = self.a(x)
    y[:2] = 0
    y[:, 1] *= 3
    return self.b(y.unsqueeze_(0).transpose_(0, 1).relu_())


def updates_buffers(self, x):
    self.steps += 1
    self.mean = 0.9 * self.mean + 0.1 * self.a(x).mean(0).detach()
    self.mean[0] += 1
    return self.b(x - self.mean) * self.steps


def updates_part_of_a_buffer(self, x):
    self.mean[1:3] = x[0, :2]
    return self.a(x)


def assigns_data(self, x):
    self.mean.data = x.mean(0)
    return self.a(x) * self.mean


def fills_a_cache(self, x):
    if getattr(self, "table", None) is None or self.length < len(x):
        self.table, self.length = torch.zeros(len(x), 6), len(x)
        self.table[:, ::2] = torch.arange(len(x))[:, None] + self.mean[::2]
    return self.a(x + self.table)


def registers_a_cache(self, x):
    if not hasattr(self, "ones"):
        self.register_buffer("ones", torch.ones_like(x).tril(), persistent=False)
    return self.a(x * self.ones)


@functools.cache
def cached_ramp(size):
    return torch.arange(size) / 3


RAMPS = {}


def global_ramp(size):
    if size not in RAMPS:
        RAMPS[size] = torch.arange(size) / 5
    return RAMPS[size]


def keeps_an_activation(self, x):
    self.latest = {"hidden": self.a(x)}
    return self.b(self.latest["hidden"])


def hooks_an_activation(self, x):
    y = self.a(x)
    y.register_hook(lambda grad: grad * 3)
    return self.b(y)


def penalizes_a_gradient(self, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(self.a(x).tanh().sum(), x, create_graph=True)[0]


def branches_on_constants(self, x):
    positions = torch.zeros(len(x), dtype=torch.long)
    positions[1:] += torch.arange(len(x) - 1)
    assert positions.tolist()[-1] == positions.max().item() == len(x) - 2
    return self.a(x)[positions.nonzero()[:, 0]] if torch.ones_like(x).all() else x


def masked_with(hidden, mask, token):
    hidden[mask] = token
    return hidden


FORWARDS = {
    "custom function": lambda self, x: self.b(Doubled.apply(self.a(x))),
    "unused layer": lambda self, x: self.a(x),
    "layer used twice": lambda self, x: self.a(self.a(x).tanh()),
    "deep copy": lambda self, x: self.a(copy.deepcopy(x).add_(1)),
    "complex": lambda self, x: torch.fft.irfft(torch.fft.rfft(self.a(x)).conj()),
    "literal": lambda self, x: self.a(x) * torch.tensor([1.0, 2, 3, 4, 5, 6]).mul_(2),
    "plain tensor attribute": lambda self, x: self.a(x) * self.plain,
    "functools cache": lambda self, x: self.a(x) * cached_ramp(6),
    "global cache": lambda self, x: self.a(x) * global_ramp(6),
    "a learned vector where a mask is set": lambda self, x: masked_with(self.a(x), x[:, 0] > 0, self.a.bias),
    "layerdrop of zero": lambda self, x: x if torch.rand(()) < 0.0 else self.a(x),
    "distribution": lambda self, x: torch.distributions.Normal(self.a(x), self.b(x).exp()).rsample(),
    "dropout in place": lambda self, x: functional.dropout(self.a(x), 0.5, inplace=True),
    "checkpointed dropout": lambda self, x: checkpoint(
        lambda y: functional.dropout(self.a(y)).square(), x, use_reentrant=False
    ),
    "constraint then write": lambda self, x: constrain(self.a(x), "(dp, _)").relu_(),
} | {
    function.__name__: function
    for function in (
        *(writes_to_a_slice, updates_buffers, updates_part_of_a_buffer, assigns_data, fills_a_cache),
        *(registers_a_cache, keeps_an_activation, hooks_an_activation, penalizes_a_gradient),
        branches_on_constants,
    )
}


@pytest.mark.parametrize("name", FORWARDS)
def test_unusual_forwards_match_eager(name):
    model, example = custom(FORWARDS[name])
    before = dict(vars(model)), dict(model.named_buffers()), torch.get_rng_state()
    trace(model, example)
    assert vars(model).keys() == before[0].keys() and not model.a._forward_hooks
    assert all(buffer is before[1][name] for name, buffer in model.named_buffers())
    assert torch.equal(torch.get_rng_state(), before[2])
    traced = assert_matches_eager(model, example)
    phases = [info(node).origin.phase for node in body(traced.graph)]
    assert phases == sorted(phases, reverse=True)
    assert aten.as_strided.default not in targets(traced)


LAYERS = {
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(6, 6)),
    "weight norm by hook": lambda: nn.utils.weight_norm(nn.Linear(6, 6)),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6)),
    "batch norm without statistics": lambda: nn.BatchNorm1d(6, track_running_stats=False),
    "frozen batch norm": lambda: nn.BatchNorm1d(6).eval(),
    "instance norm": lambda: nn.InstanceNorm1d(5, track_running_stats=True),
    "lstm": lambda: nn.LSTM(6, 3, num_layers=2, dropout=0.2),
    "gru": lambda: nn.GRU(6, 3, bidirectional=True),
    "alpha dropout": nn.AlphaDropout,
    "channel dropout": nn.Dropout1d,
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", LAYERS)
def test_layers_with_hidden_state_match_eager(name):
    model, example = custom(lambda self, x: self.b(self.a(x))[0])
    model.b = LAYERS[name]()
    assert_matches_eager(model, example)


def test_aux_keeps_its_structure():
    def loss(model, x):
        value = model(x)
        return value, {"twice": value * 2, "parts": [x.sum(0), value], "name": None}

    assert_matches_eager(Custom(lambda self, x: self.a(x)), {"x": torch.randn(5, 6)}, loss)
