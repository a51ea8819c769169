"""shardfx::attention equals torch's, whichever kernel runs."""

import pytest
import torch
from torch.nn import functional

from shardfx.compiler.ops import attention_kernels as kernels
from shardfx.compiler.ops.attention import ATTENTION, ATTENTION_BACKWARD, Attention
from tests.support.traces import assert_matches_eager, targets

# The shapes of the query, key and value, that of the mask, and other arguments.
CASES = {
    "plain": ((2, 3, 5, 4), (2, 3, 7, 4), 4, None, {}),
    "causal and grouped": ((2, 6, 5, 4), (2, 2, 7, 4), 4, None, {"is_causal": True, "enable_gqa": True}),
    "mask of keys": ((2, 3, 5, 4), (2, 3, 7, 4), 4, (2, 1, 1, 7), {"scale": 0.3}),
    "mask of queries": ((2, 3, 5, 4), (2, 3, 7, 4), 4, (5, 1), {}),
    "wider value": ((2, 4, 5, 4), (2, 2, 7, 4), 6, (5, 7), {"enable_gqa": True}),
    "three dims": ((3, 5, 4), (3, 7, 4), 4, (3, 5, 7), {}),
    "five dims": ((2, 3, 2, 5, 4), (2, 3, 2, 7, 4), 4, (3, 1, 5, 7), {}),
    "broadcast key": ((2, 3, 5, 4), (1, 1, 7, 4), 4, None, {}),
    "dropout": ((2, 4, 5, 4), (2, 2, 7, 4), 4, (5, 7), {"dropout_p": 0.3, "enable_gqa": True}),
}


@pytest.mark.parametrize("learned", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_captured_attention_matches_torch(name, learned):
    query, key, width, mask, options = CASES[name]
    torch.manual_seed(0)
    model = torch.nn.ParameterList(torch.randn(shape) for shape in (query, key, (*key[:-1], width)))
    allowed = None
    if mask and learned:
        model.append(torch.randn(mask))
    elif mask:
        allowed = torch.rand(mask) < 0.6
        allowed[0] = False  # some queries see nothing

    def loss(model, allowed):
        tensors = [*model, allowed][:4]
        return functional.scaled_dot_product_attention(*tensors, **options).cos().sum()

    traced = assert_matches_eager(model, {"allowed": allowed}, loss)
    assert (ATTENTION in targets(traced)) == (name != "dropout")


def operands(dtype=torch.float64, device="cpu"):
    torch.manual_seed(0)
    shapes = ((2, 4, 5, 8), (2, 2, 6, 8), (2, 2, 6, 8), (1, 4, 5, 6))
    return [torch.randn(shape, dtype=dtype, device=device) for shape in shapes]


def test_dropout_inside_the_op_is_redrawn_in_backward_and_differs_between_shards():
    seeds = torch.arange(40, dtype=torch.int32).view(2, 4, 5)

    def attend(*tensors, seeds=seeds):
        return Attention.apply(*tensors, seeds, 0.4, True, 0.5)

    assert torch.autograd.gradcheck(attend, [x.requires_grad_() for x in operands()], fast_mode=True)
    assert not torch.allclose(attend(*operands()), attend(*operands(), seeds=seeds + 1))


@pytest.mark.parametrize("mask_grad", [False, True])
def test_results_have_the_strides_that_tracing_promised(mask_grad):
    def layouts(tensors):
        out, logsumexp = ATTENTION(*tensors, None, 0.0, False, 0.5)
        grads = ATTENTION_BACKWARD(out, *tensors, None, out, logsumexp, 0.0, False, 0.5, mask_grad)
        return [x if x is None else (x.shape, x.stride(), x.dtype) for x in (out, logsumexp, *grads)]

    assert layouts(operands(torch.bfloat16)) == layouts(operands(torch.bfloat16, "meta"))


@pytest.mark.parametrize("kernel", [kernels.CUDA_FLASH, kernels.CUDA_EFFICIENT])
def test_cuda_kernels_accept_their_arguments_on_meta(kernel):
    query, key, value, mask = operands(torch.bfloat16, "meta")
    masked = kernel is kernels.CUDA_EFFICIENT
    problem = kernels.Problem(query, key, value, mask if masked else None, None, 0.0, True, 0.5)
    out, logsumexp = kernel.forward(problem)
    grads = kernel.backward(problem, out, out, logsumexp, masked)
    assert [x.shape for x in (out, logsumexp, *grads[:3])] == [
        *(query.shape, query.shape[:3], query.shape, key.shape, value.shape)
    ]


def test_the_cpu_uses_its_flash_kernel():
    problem = kernels.Problem(*operands(), None, 0.0, True, 0.5)
    assert kernels.choose(problem, mask_grad=False) is kernels.CPU_FLASH
