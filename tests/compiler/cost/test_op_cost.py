import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

from shardfx.compiler.cost import op_cost
from shardfx.compiler.cost.hardware import Hardware
from shardfx.compiler.ir.collectives import Collective, Exchange, TensorSpec
from shardfx.compiler.ir.graph import body, op_name
from tests.support.traces import trace


class Calls(nn.Module):
    def __init__(self, function, *shapes):
        super().__init__()
        self.function = function
        self.weights = nn.ParameterList(torch.randn(shape) for shape in shapes)

    def forward(self, scale):
        return (self.function(*self.weights) * scale).sum()


def nodes_of(model):
    return body(trace(model, {"scale": torch.ones(())}).graph)


@pytest.mark.parametrize(
    "case",
    [
        (functional.linear, (2, 3, 5), (7, 5), (7,)),
        (torch.matmul, (2, 3, 5), (2, 5, 7)),
        (torch.baddbmm, (7,), (2, 3, 5), (2, 5, 7)),
        (lambda x, w: functional.conv2d(x, w, stride=2), (2, 3, 9, 8), (5, 3, 3, 2)),
        (lambda x, w: functional.conv1d(x.detach(), w), (2, 3, 9), (5, 3, 2)),
        (lambda x, w: functional.conv_transpose2d(x, w, stride=2), (2, 3, 4, 5), (3, 7, 3, 2)),
    ],
    ids=["linear", "bmm", "baddbmm", "convolution", "weight gradient only", "transposed"],
)
def test_flops_equal_torchs_count(case):
    model = Calls(*case)
    with FlopCounterMode(display=False) as counter:
        model(torch.ones(())).backward()
    assert sum(map(op_cost.flops, nodes_of(model))) == counter.get_total_flops() > 0


def test_attention_counts_as_torchs_fused_kernels_do():
    query, key, value = (2, 3, 5, 8), (2, 3, 7, 8), (2, 3, 7, 4)
    nodes = nodes_of(Calls(functional.scaled_dot_product_attention, query, key, value))
    assert {op_name(node): op_cost.flops(node) for node in nodes if op_cost.flops(node)} == {
        "attention": sdpa_flop_count(query, key, value),
        "attention_backward": sdpa_backward_flop_count((2, 3, 5, 4), query, key, value),
    }


def test_an_op_is_bound_by_flops_or_by_memory():
    matmul = next(node for node in nodes_of(Calls(torch.mm, (10, 20), (20, 30))) if op_name(node) == "mm")
    assert op_cost.compute_seconds(matmul, Hardware(fp32_tflops=1e-9)) == pytest.approx(
        2 * 10 * 20 * 30 / 1e3
    )
    assert op_cost.compute_seconds(matmul, Hardware(memory_gb_per_s=1e-9)) == pytest.approx(4 * 1100)


def test_a_group_that_spans_hosts_uses_the_network():
    hardware = Hardware(link_gb_per_s=10, network_gb_per_s=1, latency_us=0, ranks_per_host=4)

    def seconds(*group):
        tensor_specs = (TensorSpec((10**9,), torch.uint8),)
        return op_cost.exchange_seconds(
            Exchange(Collective("all_reduce", ("dp",)), 0, group, tensor_specs, ""), hardware
        )

    assert (seconds(0, 3), seconds(0, 4)) == pytest.approx((0.1, 1.0))


@pytest.mark.parametrize("value", [0, -1, float("nan"), float("inf")])
def test_hardware_figures_must_be_positive(value):
    with pytest.raises(ValueError, match="tflops must be a positive number"):
        Hardware(tflops=value)


def test_a_thin_matmul_gets_less_of_the_rate():
    def rate(inner):
        nodes = nodes_of(Calls(torch.mm, (512, inner), (inner, 512)))
        matmul = next(node for node in nodes if op_name(node) == "mm")
        return op_cost.flops(matmul) / op_cost.compute_seconds(matmul, Hardware()) / 1e12

    assert rate(16) < 0.5 * rate(128) < 0.5 * rate(1024) < 0.5 * Hardware().fp32_tflops


def test_fused_pointwise_ops_read_and_write_once_in_one_launch():
    chain = Calls(lambda x, w: x.detach().sin().cos().exp() @ w, (10, 20), (20, 30))
    nodes = [node for node in nodes_of(chain) if op_name(node) in ("sin", "cos", "exp")]

    def seconds(**figures):
        return sum(op_cost.compute_seconds(node, Hardware(**figures)) for node in nodes)

    assert [seconds(memory_gb_per_s=1e-9, fusion=it) for it in (0, 1)] == pytest.approx([6 * 800, 2 * 800])
    assert [seconds(launch_us=1e6, fusion=it) for it in (0, 1)] == pytest.approx([3, 1])


def test_hardware_takes_numpys_numbers():
    given = Hardware(tflops=np.float32(300), ranks_per_host=np.int64(4))
    assert given.to_json() == Hardware(tflops=300, ranks_per_host=4).to_json()
