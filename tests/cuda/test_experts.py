"""How often expert parallelism waits for the device."""

import pytest
import torch

import shardfx
from tests.cuda.jobs import one_rank_of, steady_step
from tests.support.experts import METHODS, moe

SPEC = "mesh ep=4\ninput ** (ep, ...)\nparam **.experts.* (ep, ...)\nfsdp ep\nprecision compute=bf16\n"
LAYERS = 2


def step(family, spec, **options):
    model, batch, _ = moe(family, experts=8, num_hidden_layers=LAYERS)
    with one_rank_of(4, rank=1):
        return steady_step(shardfx.compile(model, spec, example=batch, **options), batch)


@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss"])
def test_gathering_never_waits(family):
    calls = step(family, SPEC + METHODS[0])
    assert calls.of("kernel", "Group") and not calls.of("sync")


def test_the_all_to_all_waits_once_a_layer(monkeypatch):
    def tolist(tensor, read=torch.Tensor.tolist):
        """Null devices count nothing. This is a route for each of 8 experts, and 2 from each of 4 ranks."""
        values = read(tensor)
        return [*range(1, 9), 2, 2, 2, 2] if type(tensor) is torch.Tensor and tensor.is_cuda else values

    monkeypatch.setattr(torch.Tensor, "tolist", tolist)
    assert len(step("mixtral", SPEC).of("sync")) == LAYERS


def test_a_cuda_graph_gathers_and_refuses_the_all_to_all():
    assert not step("mixtral", SPEC, cuda_graphs=True).of("sync")
    with pytest.raises(shardfx.ShardfxError, match="cuda_graphs"):
        step("mixtral", SPEC + METHODS[1], cuda_graphs=True)
