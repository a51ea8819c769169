"""Most of these stand an interpreter in for Inductor, since each C++ kernel takes seconds to build."""

import functools
import pickle
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.utils import counters
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import TorchDispatchMode

import shardfx
from shardfx.compiler.ir import collectives
from shardfx.compiler.ir.graph import body, info
from shardfx.compiler.ops.attention import tiles
from shardfx.compiler.torch_private import inductor_compile, inductor_fake_mode
from shardfx.passes.rank import fuse as inductor
from shardfx.passes.request import Backend
from tests.support import parity, ranks, simulated
from tests.support.draws import DRAWS, draw
from tests.support.marks import slow_after
from tests.support.models import build
from tests.support.varying import Varying

DP = "mesh dp=2\ninput ** (dp, ...)"
TP = "param **.up.weight (tp, _)\nparam **.down.weight (_, tp)"
SPECS = {
    "dp": DP,
    "fsdp": f"{DP}\nfsdp dp",
    "tp": f"mesh tp=2\n{TP}",
    "microbatches": f"{DP}\nmicrobatches 2\nrecompute layers.*",
    "fsdp in microbatches": f"{DP}\nfsdp dp\nmicrobatches 2",
    "zero_bubble": "mesh pp=2\nmicrobatches 4\npipeline pp schedule=zero_bubble",
}


FUSED = Backend(fused=True)


@pytest.fixture
def compiles(monkeypatch):
    """The functions given to Inductor. Their stand-ins insist on the strides that they were promised."""
    functions = []

    def interpret(function, fakes, mode):
        functions.append(function)
        with mode:
            results = function(*fakes)

        def consume(inputs):
            for real, fake in zip(inputs, fakes, strict=True):
                torch._C._dynamo.guards.assert_size_stride(real, tuple(fake.shape), fake.stride())
            with LikeInductor():
                made = function(*inputs)
            inputs.clear()
            return [
                real if 0 in fake.stride() else inductor.with_strides(real, fake.stride())
                for real, fake in zip(made, results, strict=True)
            ]

        return consume, results

    monkeypatch.setattr(inductor, "inductor_compile", interpret)
    return functions


def program_of(spec, rank=0, backend=FUSED, **config):
    model, example, loss = build("mlp", **{"batch": 8, "dropout": 0.2} | config)
    return simulated.compile_call(model, spec, example, loss)[1].program(rank, backend)


def communication(program):
    """Each start and wait, with the count of matmuls before it."""
    found, products = [], 0
    for node in body(program.graph):
        if node.target in (collectives.start, collectives.wait):
            found.append((node.target, info(node).collective, products))
        products += getattr(node.target, "products", node.target is torch.ops.aten.mm.default)
    return found


@pytest.mark.parametrize("spec", SPECS)
def test_regions_give_the_numbers_of_one_process(compiles, spec):
    model, example, loss = build("mlp", dropout=0.2)
    simulated.assert_parity(model, SPECS[spec], example, loss, backend=FUSED)
    assert compiles


@pytest.mark.parametrize("seed", slow_after(4, range(DRAWS // 4)))
def test_a_drawn_model_under_a_drawn_spec_matches_eager_in_regions(compiles, seed):
    case = draw(seed)
    print(case.spec, case.rows, case.model, sep="\n")
    arguments = case.model, case.spec, case.example, case.loss, case.mode, case.rows
    simulated.assert_parity(*arguments, tolerance=1e-7, backend=FUSED)


@pytest.mark.parametrize("name", ["llama", "resnet"])
def test_regions_get_the_strides_they_were_compiled_for(compiles, name):
    model, example, loss = build(name)
    simulated.assert_parity(model, SPECS["fsdp"], example, loss, backend=FUSED)
    assert compiles


@pytest.mark.parametrize("spec", ["fsdp", "zero_bubble"])
def test_no_compute_crosses_a_start_or_a_wait(compiles, monkeypatch, spec):
    compile_region = inductor._Fuser._compile

    def counting(self, region, *rest):
        kernel = compile_region(self, region, *rest)
        vars(kernel)["products"] = sum(node.target is torch.ops.aten.mm.default for node in region.nodes)
        return kernel

    monkeypatch.setattr(inductor._Fuser, "_compile", counting)
    assert communication(program_of(SPECS[spec])) == communication(program_of(SPECS[spec], backend=Backend()))


@pytest.mark.parametrize("spec", ["dp", "fsdp", "tp"])
@pytest.mark.slow
def test_more_blocks_compile_no_more_regions(compiles, spec):
    program_of(SPECS[spec], depth=6)
    few = len(compiles)
    program_of(SPECS[spec], depth=12)
    assert len(compiles) - few == few


@pytest.mark.parametrize("rank", [0, 1])
def test_more_microbatches_compile_no_more_regions(compiles, rank):
    spec = "mesh pp=2\npipeline pp schedule=zero_bubble split=layers.1\nmicrobatches "
    program_of(f"{spec}4", rank, batch=8)
    few = len(compiles)
    program_of(f"{spec}8", rank, batch=16)
    assert len(compiles) - few == few


class LikeInductor(TorchDispatchMode):
    """Takes addmm apart, as Inductor may."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.addmm.default:
            return args[0] * (kwargs or {}).get("beta", 1) + args[1] @ args[2]
        return func(*args, **(kwargs or {}))


class Penalized(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)

    def forward(self, x):
        return (x.cos()[:, :, None] * self.layer.weight).sin().sum() + self.layer(x).sin().sum()


def test_a_product_inside_a_region_does_not_read_its_unwritten_slot(compiles):
    simulated.assert_parity(Penalized(), f"{DP}\nbucket 1MiB", {"x": torch.randn(4, 3)}, backend=FUSED)
    assert compiles


def test_a_total_that_forward_hands_to_backward_stays_out_of_the_regions(compiles):
    def loss(model, x):
        scores = model(x).softmax(-1)
        return (scores.sum(0) * (scores > 0.3).sum(0)).sum()

    spec = "mesh pp=1\npipeline pp schedule=gpipe\nmicrobatches 3"
    simulated.assert_parity(nn.Linear(3, 3), spec, {"x": torch.randn(12, 3)}, loss, backend=FUSED)
    assert compiles


def test_a_failure_names_the_ops_and_the_way_out(monkeypatch):
    def fail(*args):
        raise RuntimeError("no working C++ compiler")

    monkeypatch.setattr(inductor, "inductor_compile", fail)
    with pytest.raises(shardfx.CompileError, match=r'(?s)models\.py.*no working C\+\+.*backend="eager"'):
        program_of(DP)


@pytest.mark.slow
def test_a_kernel_frees_its_inputs_keeps_strides_and_comes_from_the_cache_next_time():
    def compiled():
        mode = inductor_fake_mode()
        with mode:
            fake = torch.empty(5, 3).t()
        return inductor_compile(lambda x: [x.sin().mul_(2)], [fake], mode)

    compiled()
    before = counters["inductor"]["fxgraph_cache_hit"]
    consume, (fake,) = compiled()
    consume = pickle.loads(pickle.dumps(consume))
    assert counters["inductor"]["fxgraph_cache_hit"] == before + 2
    inputs = [torch.randn(5, 3).t()]
    expected, alive = inputs[0].sin() * 2, weakref.ref(inputs[0])
    (result,) = consume(inputs)
    torch.testing.assert_close(result, expected, check_stride=True)
    assert fake.stride() == result.stride() and alive() is None


class Small(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.up, self.down = nn.Linear(5, 7, bias=False), nn.Linear(7, 3, bias=False)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        return self.down(self.dropout(self.up(x).tanh() * 2)).square().sum()


def small(dropout=0.0):
    torch.manual_seed(0)
    return Small(dropout), {"x": torch.randn(4, 5)}, None


UNEVEN_2D = f"mesh dp=2 tp=2\ninput ** (dp, ...)\nfsdp dp\n{TP}"


def strides_and_order():
    model, example, _ = small()
    before = [(it.shape, it.stride()) for it in model.parameters()]
    sharded = shardfx.compile(model, UNEVEN_2D, example=example, backend="inductor", device="cpu")
    with sharded._world.recording() as log:
        sharded.forward_backward(**example)
    assert [(it.shape, it.stride()) for it in model.parameters()] == before
    assert [(it.grad.shape, it.grad.stride()) for it in model.parameters()] == before
    sent = [(it.exchange.collective.kind, it.exchange.collective.params) for it in log]
    assert sent == [(it.kind, tuple(it.params)) for it in sharded.plan.collectives(dist.get_rank())]
    return sum(
        isinstance(node.target, inductor.FusedKernel)
        for block in sharded._steps.cache.latest["train"].executable.program.blocks
        for node in block.nodes
    )


@pytest.mark.slow
def test_uneven_2d_sharding_keeps_numbers_strides_and_order_on_real_ranks():
    parity.check(small, UNEVEN_2D, 4, backend="inductor")
    assert all(ranks.run(4, strides_and_order))


@pytest.mark.slow
def test_split_backward_draws_the_same_dropout_as_the_eager_backend_on_real_ranks():
    spec = "mesh pp=2\nmicrobatches 2\npipeline pp schedule=zero_bubble split=down"
    eager, fused = (
        ranks.run(2, parity.train_sharded, functools.partial(small, 0.3), spec, "", parity.ADAMW, 2, options)
        for options in ({"seed": 1}, {"seed": 1, "backend": "inductor"})
    )
    parity.assert_close(fused, eager)


@pytest.mark.slow
def test_one_set_of_kernels_serves_all_sizes():
    ours = Varying(small(0.2)[0], f"{DP}\nfsdp dp", backend=FUSED).seen({"x": torch.empty(2, 2, 5)})
    for rows, length in [(7, 9), (4, 21), (10, 3)]:
        ours.check({"x": torch.randn(rows, length, 5)})
    ((_, _, (program, _)),) = ours.steps
    assert any(isinstance(node.target, inductor.FusedKernel) for node in program.graph.nodes)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["causal", "strided", "masked", "narrow values"])
def test_a_region_calls_the_attention_kernel_itself_where_no_tensor_decides_it(case):
    def loss(model, x):
        heads = model(x).tanh().unflatten(-1, (2, 4)).transpose(1, 2)
        query = heads.mT.contiguous().mT.cos() if case == "strided" else heads.cos()
        key, value = heads[:, :1].sin(), heads[:, 1:, :, : 2 if case == "narrow values" else 4]
        options = {"attn_mask": x[:, None] > -1} if case == "masked" else {"is_causal": True}
        mixed = nn.functional.scaled_dot_product_attention(query, key, value, enable_gqa=True, **options)
        return mixed.sin().square().mean()

    model, example = nn.Linear(8, 8), {"x": torch.randn(4, 8, 8)}
    with mock.patch.object(tiles, "forward", wraps=tiles.forward) as forward:
        simulated.assert_parity(model, DP, example, loss, backend=FUSED)
    is_real = [not is_fake(call.args[0].query) for call in forward.call_args_list]
    assert any(is_real) == (case in ("masked", "narrow values"))


@pytest.mark.slow
def test_a_region_may_reshape_what_a_decomposition_lays_out_otherwise():
    def loss(model, x):
        heads = model(x).unflatten(-1, (2, 4)).transpose(1, 2)
        mixed = nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        return model(mixed.transpose(1, 2).flatten(2)).square().mean()

    spec = "mesh cp=2\ninput ** (_, cp, _)\nattention method=ring"
    simulated.assert_parity(
        nn.Linear(8, 8), spec, {"x": torch.randn(2, 8, 8)}, loss, "evaluate", backend=FUSED
    )
