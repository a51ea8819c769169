"""The values of attention's CUDA path, on CPU stand-ins for its kernels, and its choice among them."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import shardfx
from benchmarks.gpu_check import attention
from benchmarks.gpu_check.check import Run
from shardfx.compiler.ir.graph import argument, body
from shardfx.compiler.ops.attention import ATTENTION_OPS, cuda, tiles
from shardfx.compiler.ops.attention.problem import Problem
from tests.support import simulated
from tests.support.cuda_attention import cuda_attention
from tests.support.traces import CPU, trace

CUDNN, FLASH = SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION
EFFICIENT, MATH = SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH


@pytest.fixture
def launched():
    with cuda_attention() as kernels:
        yield kernels


@pytest.mark.parametrize("kernel", attention.BACKENDS)
def test_random_problems_equal_the_reference(kernel, launched, tmp_path):
    run = Run(CPU, tmp_path)
    attention.random_problems(run, kernel, count=350, longest=20)
    assert not run.failures
    assert kernel == "math" or launched.count(f"{kernel} backward") > 100


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("learned", [False, True])
def test_a_bias_that_hides_whole_rows_has_one_kernel_and_right_gradients(learned, causal, launched, tmp_path):
    torch.manual_seed(0)
    *tensors, bias = torch.randn(4, 1, 2, 16, 16).half()
    bias[:, :, 3] = -math.inf
    run, ahead = Run(CPU, tmp_path), 0 if causal else None
    problem = Problem(*tensors, bias, scale=0.3, ahead=ahead, mask_grad=learned, backends="cudnn,efficient")
    attention.compare(run, problem)
    kernel = "efficient" if learned else "cudnn"
    assert (run.failures, launched) == ([], [f"{kernel} forward", f"{kernel} backward"])


def test_a_row_of_large_finite_biases_is_not_taken_for_hidden(launched):
    query = torch.ones(1, 1, 8, 8, dtype=torch.float16)
    out, _ = tiles.forward(Problem(query, query, query, torch.full_like(query, -60000), backends="cudnn"))
    assert launched == ["cudnn forward"] and torch.allclose(out, query)


def test_documents_in_a_ring_give_cudnn_few_shapes(launched, monkeypatch):
    monkeypatch.setattr(tiles, "HOST_TILE_QUERIES", 256)
    torch.manual_seed(0)
    x, shapes = torch.empty(1, 1, 1024, 8, dtype=torch.float16), set()
    for _ in range(40):
        ids = (torch.rand(1, 1, 1, 4096) < 1 / 300).cumsum(-1)
        block = Problem(x, x, x, None, ids[..., 1::4].mT, ids[..., ::4], ahead=0, backends="cudnn")
        shapes |= {tile.problem.lengths for tile in tiles.tiles(block) if tile.kernel is cuda.CUDNN}
    assert 0 < len(shapes) <= 8


class Layer(nn.Module):
    def __init__(self, backends=None, dropout=0.0):
        super().__init__()
        self.qkv, self.backends, self.dropout = nn.Linear(8, 24), backends, dropout

    def attend(self, x):
        heads = self.qkv(x)[:, None].half().chunk(3, -1)
        return functional.scaled_dot_product_attention(*heads, None, self.dropout, True)[:, 0].float()

    def forward(self, x):
        if self.backends is None:
            return self.attend(x)
        with sdpa_kernel(self.backends, set_priority=True):
            return self.attend(x)


def compiled(model):
    return shardfx.compile(model, "mesh dp=1", autograd=True)


X = torch.linspace(-1, 1, 2 * 12 * 8).view(2, 12, 8)


def test_each_sdpa_kernel_around_the_forward_gets_its_own_step_and_backward_follows(launched):
    sharded = compiled(Layer())
    for backend, name in [
        (EFFICIENT, "efficient"),
        (CUDNN, "cudnn"),
        (FLASH, "flash"),
        (EFFICIENT, "efficient"),
    ]:
        launched.clear()
        with sdpa_kernel(backend):
            out = sharded(X)
        with sdpa_kernel(MATH):
            out.sum().backward()
            assert not torch.backends.cuda.flash_sdp_enabled()
        assert launched == [f"{name} forward", f"{name} backward"]


def test_sdpa_kernels_inside_the_model_choose_for_their_own_layers_in_their_order(launched):
    compiled(nn.Sequential(Layer([CUDNN, FLASH]), Layer([EFFICIENT, FLASH]), Layer()))(X).sum().backward()
    assert [name.split()[0] for name in launched] == [
        "cudnn",
        "efficient",
        "flash",
        "flash",
        "efficient",
        "cudnn",
    ]


def test_a_model_that_is_called_with_cudnn_disabled_does_not_get_it(launched, monkeypatch):
    sharded = compiled(Layer([CUDNN, FLASH]))
    sharded(X)
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    sharded(X)
    assert launched == ["cudnn forward", "flash forward"]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_attention_under_the_sdpa_kernel_of_its_forward(reentrant):
    def loss(layer, x):
        x = layer.qkv(x)[..., :8]
        for backend in (EFFICIENT, FLASH):
            with sdpa_kernel(backend):
                x = checkpoint(layer, x, use_reentrant=reentrant)
        return x.sum()

    nodes = [node for node in body(trace(Layer(), {"x": X}, loss).graph) if node.target in ATTENTION_OPS]
    assert [argument(node, "backends") for node in nodes] == ["efficient", *["flash"] * 3, *["efficient"] * 2]


def test_a_ring_keeps_the_sdpa_kernel_of_its_trace(launched):
    spec = "mesh cp=2\ninput ** (_, cp, _)\nattention method=ring"
    model, loss = Layer([EFFICIENT]), lambda layer, x: layer(x).square().mean()
    ours = simulated.run(model, spec, {"x": X}, loss)
    assert set(launched) == {"efficient forward", "efficient backward"}
    model.backends = None
    simulated.assert_matches(ours, model, spec, {"x": X}, loss, "train", tolerance=1e-2)


def test_a_backend_that_cannot_run_the_problem_is_replaced_with_a_warning(launched):
    with pytest.warns(
        shardfx.ShardfxWarning, match=r"only the backends \[flash\].* efficient backend instead"
    ):
        tiles.forward(Problem(*torch.ones(3, 1, 1, 8, 8), backends="flash"))
    assert launched == ["efficient forward"]


def test_rocm_is_refused(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(shardfx.CompileError, match="does not run on AMD GPUs"):
        shardfx.compile(Layer(), "mesh dp=1")
