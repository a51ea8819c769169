"""Real ranks against one process: the loss, every gradient, and the weights after each of two steps."""

import functools

import pytest
import torch
from torch import nn
from torch.nn import functional

import shardfx
from tests.support import parity, ranks
from tests.support.models import build

MODELS = {
    "gpt2": functools.partial(build, "gpt2", vocab_size=50257, n_layer=1),
    "llama": functools.partial(build, "llama", num_hidden_layers=1),
    "transformer": functools.partial(build, "transformer", num_encoder_layers=1, num_decoder_layers=1),
}
TENSOR_PARALLEL = {
    "gpt2": """
        param **.{c_attn,c_fc}.weight (_, tp)
        param **.c_proj.weight (tp, _)
        param **.wte.weight (tp, _)
    """,
    "llama": """
        param **.{q,k,v,gate,up}_proj.weight (tp, _)
        param **.{o,down}_proj.weight (_, tp)
    """,
    "transformer": """
        param **.{in_proj_weight,linear1.weight} (tp, _)
        param **.{out_proj,linear2}.weight (_, tp)
    """,
}
DATA = "input ** (dp, ...)\n"
STRATEGIES = {
    "dp": (2, "mesh dp=2\n" + DATA),
    "fsdp1": (2, "mesh dp=2\n" + DATA + "fsdp dp stage=1"),
    "fsdp2": (2, "mesh dp=2\n" + DATA + "fsdp dp stage=2"),
    "fsdp3": (3, "mesh dp=3\n" + DATA + "fsdp dp"),
    "tp": (2, "mesh tp=2\n"),
    "hybrid": (4, "mesh rep=2 dp=2\ninput ** ((rep, dp), ...)\nfsdp dp"),
    "fsdp-tp": (4, "mesh dp=2 tp=2\n" + DATA + "fsdp dp\n"),
}
MLP = functools.partial(build, "mlp")
FSDP = "mesh dp=*\n" + DATA + "fsdp dp"


def check(model, strategy, **options):
    world_size, spec = STRATEGIES[strategy]
    parity.check(
        MODELS[model], spec + (TENSOR_PARALLEL[model] if "tp" in strategy else ""), world_size, **options
    )


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(
    "model", [pytest.param(it, marks=() if it == "llama" else pytest.mark.slow) for it in MODELS]
)
def test_training_matches_one_process(model, strategy):
    check(model, strategy)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "strategy"),
    [
        ("llama", "dp"),
        ("transformer", "fsdp3"),
        ("llama", "tp"),
        ("transformer", "hybrid"),
        ("gpt2", "fsdp-tp"),
    ],
)
def test_native_collectives_match_one_process(model, strategy):
    check(model, strategy, transport="native")


@pytest.mark.parametrize("transport", ["", "native"])
def test_a_pipeline_of_data_parallel_stages_matches_one_process(transport):
    parity.check(MLP, f"mesh pp=2 dp=2\n{DATA}fsdp dp\nmicrobatches 2\npipeline pp", 4, transport=transport)


def test_batch_norm_has_the_whole_batch_s_statistics_and_buffers():
    parity.check(functools.partial(build, "resnet"), FSDP, 2)


OPTIMIZERS = {
    f"{kind.__name__}-{way or 'default'}": functools.partial(kind, **settings, **({way: True} if way else {}))
    for kind, settings, ways in [
        (torch.optim.AdamW, {"lr": 1e-2, "eps": 1e-3}, ["", "foreach"]),
        (torch.optim.Adam, {"lr": 1e-2, "eps": 1e-3, "amsgrad": True}, ["", "foreach", "fused"]),
        (torch.optim.SGD, {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}, ["", "foreach"]),
    ]
    for way in ways
}


@pytest.mark.parametrize("spec", [FSDP, "mesh pp=2\npipeline pp"], ids=["fsdp", "pipeline"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_elementwise_optimizers_give_one_process_s_weights(optimizer, spec):
    parity.check(functools.partial(MLP, depth=1), spec, 2, optimizer=OPTIMIZERS[optimizer])


class Oddities(nn.Module):
    """Five tied rows, and layers that are unused, frozen or 0-d."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(5, 6), nn.Linear(6, 5)
        self.head.weight = self.embed.weight
        self.unused, self.frozen = nn.Linear(6, 6), nn.Linear(6, 6).requires_grad_(False)
        self.temperature = nn.Parameter(torch.tensor(0.7))

    def forward(self, ids):
        return functional.cross_entropy(
            self.head(self.frozen(self.embed(ids))) * self.temperature, ids.flip(0)
        )


def oddities():
    torch.manual_seed(1)
    return Oddities(), {"ids": torch.tensor([4, 0, 1, 4, 2, 3, 4])}, None


@pytest.mark.parametrize("world_size", [2, 4])
def test_tied_unused_frozen_and_0d_parameters_train_as_in_one_process(world_size):
    last = parity.check(oddities, FSDP, world_size)[-1][-1]
    assert [name for name, grad in last["grads"].items() if grad is None] == [
        f"{layer}.{kind}" for layer in ("unused", "frozen") for kind in ("weight", "bias")
    ]
    assert last["state"]["head.weight"] is last["state"]["embed.weight"]


class MixedDtypes(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(6, 7).bfloat16(), nn.LayerNorm(7)
        self.register_buffer("frequencies", 1 + torch.arange(7) / 1000)

    def forward(self, x):
        return (self.norm(self.linear(x).float()) * self.frequencies).sin().mean()


def mixed_dtypes():
    torch.manual_seed(1)
    return MixedDtypes(), {"x": torch.randn(5, 6).bfloat16()}, None


def test_each_parameter_and_buffer_keeps_its_dtype():
    parity.check(mixed_dtypes, FSDP, 2, steps=1)


class Strided(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 5, 3).to(memory_format=torch.channels_last)
        self.transposed = nn.Parameter(torch.randn(7, 5).t())

    def forward(self, x):
        return (self.conv(x).mean((2, 3)) @ self.transposed).square().mean()


def strided():
    torch.manual_seed(1)
    return Strided(), {"x": torch.randn(3, 3, 6, 6)}, None


def test_a_fused_optimizer_is_right_on_parameters_that_are_not_contiguous():
    parity.check(strided, FSDP, 2)


class Quantized(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.frozen = nn.Parameter(torch.randn(8, 7).to(torch.float8_e4m3fn), requires_grad=False)
        self.register_buffer("offset", torch.randn(7).to(torch.float8_e5m2))

    def forward(self, x):
        return (super().forward(x) @ self.frozen.float() + self.offset.float()).square().mean()


def with_float8(spec):
    torch.manual_seed(0)
    model, x = Quantized(), torch.randn(4, 8)
    assert shardfx.verify(model, spec, example=(x,)).ok
    (loss := model(x)).backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    sharded = shardfx.compile(model, spec)
    torch.testing.assert_close((sharded.forward_backward(x), sharded.clip_grad_norm_(1.0)), (loss, norm))


def test_frozen_float8_weights_train_their_neighbours():
    ranks.run(2, with_float8, "mesh dp=2\ninput ** (dp, ...)\nfsdp dp")
