"""Which kernels attention launches, and what they are given."""

import contextlib
from functools import partial
from unittest import mock

import pytest
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

import shardfx
from shardfx.compiler.ops.attention import cuda, problem_of, tiles
from shardfx.compiler.ops.attention.backends import current_backends
from shardfx.compiler.ops.attention.problem import Problem
from tests.cuda.calls import logged
from tests.cuda.jobs import one_rank_of, steady_step
from tests.support import ranks
from tests.support.models import build

SEQ = 64
LENGTHS = torch.tensor([[SEQ], [20], [33], [50]])
DP, CP = "mesh dp=2\ninput ** (dp, _)", "mesh cp=2\ninput ** (_, cp)"
PADDED = {"attention_mask": (torch.arange(SEQ) < LENGTHS).long()}
CASES = {
    "causal": (DP, {}, 0.0),
    "a mask of ones": (DP, {"attention_mask": torch.ones(4, SEQ, dtype=torch.long)}, 0.0),
    "padding": (DP, PADDED, 0.0),
    "dropout": (DP, PADDED, 0.125),  # cuDNN takes only sixteenths
    "a split sequence": (CP, {}, 0.0),
    "padding and a split sequence": (CP, PADDED, 0.0),
}
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def step(spec, extra, dropout=0.0, device="cpu", **options):
    sizes = {"hidden_size": 96, "num_hidden_layers": 1, "use_cache": False}
    model, batch, _ = build("llama", batch=4, seq=SEQ, dropout=dropout, **sizes)
    batch = {name: tensor.to(device) for name, tensor in (batch | extra).items()}
    with one_rank_of(2, rank=1):
        return steady_step(
            shardfx.compile(model, f"{spec}\nprecision compute=bf16", **options), batch, warm_up=1
        )


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", CASES)
def test_without_cudnn_attention_takes_flash_and_never_waits(name, device):
    with sdpa_kernel(WITHOUT_CUDNN):
        calls = step(*CASES[name], device)
    assert calls.of("kernel", "flash_fwd") and calls.of("kernel", "flash_bwd")
    assert not calls.of("kernel", "fmha") and not calls.of("sync")


@pytest.mark.parametrize("name", ["causal", "padding", "dropout"])
def test_attention_takes_cudnn_where_torch_does(name):
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, *WITHOUT_CUDNN], set_priority=True):
        calls = step(*CASES[name])
    assert len(calls.of("kernel", "cudnn graph")) == 2
    assert not calls.of("kernel", "flash") and not calls.of("sync")


def flash_calls(extra, device, **options):
    """The width of the heads that flash's forward is given, and whether it is given segments."""
    with (
        sdpa_kernel(WITHOUT_CUDNN),
        mock.patch.object(cuda, "_flash_limits", wraps=cuda._flash_limits) as seen,
    ):
        calls = step(DP, extra, device=device, **options)
    assert not calls.of("sync")
    return {(cuda._flash_width(p), p.key_documents is not None) for (p,), _ in seen.call_args_list}


def test_a_mask_of_ones_in_host_memory_never_reaches_the_kernel():
    ones = CASES["a mask of ones"][1]
    assert (flash_calls(ones, "cpu"), flash_calls(ones, "cuda")) == ({(16, False)}, {(24, False)})


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_packed_rows_in_host_memory_are_segments_of_flash(backend):
    packed = {"position_ids": torch.arange(SEQ) % LENGTHS}
    assert flash_calls(packed, "cpu", backend=backend) == {(16, True)}
    assert flash_calls(packed, "cuda", backend=backend) == set()


class Arguments(TorchDispatchMode):
    """The arguments of the attention kernels' calls."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "attention" in func.__name__:
            self.calls.append((func, args))
        return func(*args, **kwargs or {})


def operands(dtype=torch.bfloat16, shared=2):
    shapes = [(2, SEQ, heads, 16) for heads in (4, shared, shared)]
    return [torch.empty(shape, dtype=dtype, device="cuda").transpose(1, 2) for shape in shapes]


@pytest.mark.parametrize("dropout", [0.0, 0.125])
def test_cudnn_is_called_as_torch_calls_it(dropout):
    def described(calls):
        def layout(x):
            return (x.shape, x.stride(), x.dtype, x.device) if isinstance(x, torch.Tensor) else x

        return [(func, [layout(x) for x in args]) for func, args in calls]

    tensors, grad = [x.requires_grad_() for x in operands()], operands()[0]
    with Arguments() as theirs, sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        functional.scaled_dot_product_attention(*tensors, None, dropout, True, enable_gqa=True).backward(grad)
    problem = Problem(*operands(), dropout=dropout, ahead=0)
    with Arguments() as ours:
        cuda.CUDNN.backward(problem, grad, *cuda.CUDNN.forward(problem))
    assert described(ours.calls) == described(theirs.calls)


def test_kernels_get_aligned_memory():
    wide = torch.empty(2, 4, SEQ, 24, dtype=torch.bfloat16, device="cuda")
    problem = problem_of(
        wide[..., 1:17],
        wide[..., 8:],
        wide.flatten()[1:].as_strided((2, 4, 8, 16), (512, 128, 16, 1)),
        *[None] * 4,
    )
    assert [x.data_ptr() % 16 for x in problem[:3]] == [0, 0, 0]
    assert problem.key.data_ptr() == wide[..., 8:].data_ptr()


def test_the_efficient_backward_gets_the_output_as_its_forward_laid_it_out():
    problem = Problem(*operands(torch.float32), ahead=0)
    out, logsumexp = tiles.forward(problem)
    with Arguments() as seen:
        tiles.backward(problem, out, out.contiguous(), logsumexp)
    ((func, args),) = seen.calls
    assert "efficient" in func.__name__ and args[5].stride() == out.stride() != out.contiguous().stride()


@pytest.mark.parametrize("extra", [{}, PADDED], ids=["causal", "padding"])
@pytest.mark.parametrize("method", ["ring", "all_to_all"])
def test_every_method_for_a_split_sequence_takes_flash(method, extra):
    with sdpa_kernel(WITHOUT_CUDNN):
        calls = step(f"{CP}\nattention method={method}", extra, dropout=0.1)
    assert calls.of("kernel", "flash_fwd") and calls.of("nccl", "send")
    assert not calls.of("kernel", "fmha") and not calls.of("sync")


class Layer(torch.nn.Module):
    def __init__(self, dropout=0.0, learned=False, backend=None):
        super().__init__()
        self.qkv, self.dropout, self.backend = torch.nn.Linear(64, 192), dropout, backend
        self.bias = torch.nn.Parameter(torch.zeros(1, 1, SEQ, SEQ)) if learned else None

    def forward(self, x):
        with sdpa_kernel(self.backend) if self.backend else contextlib.nullcontext():
            heads = self.qkv(x)[:, None].chunk(3, -1)
            return functional.scaled_dot_product_attention(*heads, self.bias, self.dropout)


def kernel_families(model, around_forward=contextlib.nullcontext, around_backward=contextlib.nullcontext):
    """The fused kernels of a forward and of its backward."""
    words = {"cudnn": "cudnn graph", "flash": "flash_", "efficient": "fmha_cutlass"}
    with logged() as forward, around_forward():
        out = model(torch.zeros(2, SEQ, 64, dtype=torch.bfloat16, device="cuda"))
    with logged() as backward, around_backward():
        out.sum().backward()
    return [
        {name for name, word in words.items() if calls.of("kernel", word)} for calls in (forward, backward)
    ]


def with_autograd(model, **options):
    return shardfx.compile(model.bfloat16(), "mesh dp=1", autograd=True, **options)


FAMILIES = [
    (SDPBackend.FLASH_ATTENTION, {"flash"}),
    (SDPBackend.CUDNN_ATTENTION, {"cudnn"}),
    (SDPBackend.EFFICIENT_ATTENTION, {"efficient"}),
    (SDPBackend.MATH, set()),
]


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_backward_takes_the_kernel_of_the_sdpa_kernel_around_its_forward(backend):
    with one_rank_of(1):
        sharded = with_autograd(Layer(dropout=0.125), backend=backend)
        for choice, family in FAMILIES:
            assert kernel_families(sharded, partial(sdpa_kernel, choice)) == [family, family]


@pytest.mark.parametrize(("choice", "family"), FAMILIES)
def test_an_sdpa_kernel_inside_the_model_overrules_one_around_it(choice, family):
    around = partial(sdpa_kernel, SDPBackend.FLASH_ATTENTION)
    with one_rank_of(1):
        assert kernel_families(with_autograd(Layer(backend=choice)), around, around) == [family, family]


@pytest.mark.parametrize("dropout", [0.0, 0.1, 0.125])
def test_the_default_kernel_is_that_of_plain_torch(dropout):
    with one_rank_of(1):
        ours = kernel_families(with_autograd(Layer(dropout)))
        assert ours == kernel_families(Layer(dropout).bfloat16().cuda()) and ours[0]


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def test_asking_for_determinism_in_one_half_does_not_change_the_kernel_between_halves():
    with one_rank_of(1):
        sharded = with_autograd(Layer(dropout=0.125))
        for half in ("around_forward", "around_backward"):
            forward, backward = kernel_families(sharded, **{half: deterministic})
            assert forward == backward != set()


def test_a_learned_bias_takes_the_efficient_kernel_both_ways():
    with one_rank_of(1):
        model = Layer(learned=True, backend=[SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION])
        cudnn_first = partial(sdpa_kernel, [SDPBackend.CUDNN_ATTENTION], set_priority=True)
        assert kernel_families(with_autograd(model), cudnn_first) == [{"efficient"}] * 2


def test_torch_choosing_its_order_of_kernels_late_compiles_nothing_again():
    """torch does that in a process's first attention call, so this needs a new process."""
    assert ranks.launch(1, _backends_before_and_after_plain_attention)[0].value == [None, None]


def _backends_before_and_after_plain_attention():
    tensors = operands(shared=4)
    before = current_backends(cudnn_enabled=True)
    functional.scaled_dot_product_attention(*tensors)
    return [before, current_backends(cudnn_enabled=True)]
