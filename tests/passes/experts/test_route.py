"""Routing is found however it is spelled, and left alone wherever a row's position matters."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import shardfx
from shardfx.compiler.ir.graph import body, op_name
from tests.support.experts import METHODS, activations_sent, share_of_flops
from tests.support.simulated import assert_parity, run

E, K, WIDTH = 3, 2, 8
DP = "mesh dp=2\ninput ** (dp, ...)"
EP = DP + "\nparam {up,down,bias} (dp, ...)"


def by_histogram(ids):
    return torch.histc(ids.float(), E, 0, E).cumsum(0).int()


def by_scatter(ids):
    return ids.new_zeros(E).scatter_add(0, ids, torch.ones_like(ids)).cumsum(0, dtype=torch.int32)


def unsort_by_copy(model, x, ids, gates):
    order = ids.argsort()
    rows = model.experts(x[order // K], by_histogram(ids), ids[order])
    return (torch.empty_like(rows).index_copy_(0, order, rows) * gates).view(-1, K, WIDTH).sum(1)


def unsort_by_inverse(model, x, ids, gates):
    groups, order = ids.sort(stable=True)
    rows = model.experts(x.repeat_interleave(K, 0)[order], by_scatter(ids), groups)
    return (rows[order.argsort()] * gates).view(-1, K, WIDTH).sum(1)


def add_by_token(model, x, ids, gates):
    groups, order = ids.sort()
    tokens = torch.arange(len(x)).repeat_interleave(K)[order]
    rows = model.experts(x.index_select(0, tokens), by_histogram(groups), groups)
    return x.index_add(0, tokens, rows * gates[order])


def gather_and_scatter(model, x, ids, gates):
    groups, order = ids.sort()
    tokens = torch.div(order, K, rounding_mode="floor")[:, None].expand(-1, WIDTH)
    rows = model.experts(x.gather(0, tokens) * gates[order], by_histogram(ids), groups)
    return torch.zeros_like(x).scatter_add(0, tokens, rows)


def count_by_one_hot(model, x, ids, gates):
    groups, order = ids.sort()
    rows = model.experts(x[order // K], functional.one_hot(ids, E).sum(0).cumsum(0).int(), groups)
    return torch.zeros_like(x).index_add(0, order // K, rows * gates[order])


def count_by_marks(model, x, *_):
    gates, ids = model.router(x).sigmoid().topk(K)
    counts = x.new_zeros(len(x), E).scatter(1, ids, 1).long().sum(0)
    groups, order = ids.flatten().sort()
    rows = model.experts(x[order // K], torch.stack([counts[it] for it in range(E)]).cumsum(0).int(), groups)
    return torch.zeros_like(x).index_add(0, order // K, rows * gates.view(-1, 1)[order])


def share_a_layer_and_a_norm(model, x, ids, gates):
    groups, order = ids.sort()
    rows = model.norm(model.experts(model.shared(x[order // K]), by_histogram(ids), groups))
    rows = torch.where(rows > 0, rows, torch.zeros_like(rows))
    return torch.zeros_like(x).index_add(0, order // K, rows * gates[order]) + rows.mean()


def drop_past_the_last_expert(model, x, ids, gates):
    groups, order = torch.where(gates[:, 0] < 0.3, E, ids).sort()
    dropped = groups[:, None] == E
    ends = torch.histc(groups.float(), E, 0, E - 1).cumsum(0).int()
    rows = functional.grouped_mm(x[order // K].masked_fill(dropped, 0), model.up, offs=ends)
    return torch.zeros_like(x).index_add(0, order // K, rows.masked_fill(dropped, 0)[:, :WIDTH]) * gates.sum()


def drop_by_position(model, x, ids, gates):
    groups, order = ids.sort(stable=True)
    rows = model.experts(x[order // K], by_histogram(ids), groups)
    kept = torch.arange(len(ids))[:, None] < 11
    return torch.zeros_like(x).index_add(0, order // K, rows * kept * gates[order])


def dropout_on_sorted_rows(model, x, ids, gates):
    groups, order = ids.sort(stable=True)
    rows = functional.dropout(model.experts(x[order // K], by_histogram(ids), groups), 0.5)
    return torch.zeros_like(x).index_add(0, order // K, rows * gates[order])


def mix_neighbours(model, x, ids, gates):
    groups, order = ids.sort(stable=True)
    rows = model.experts(x[order // K], by_histogram(ids), groups).cumsum(0)
    return torch.zeros_like(x).index_add(0, order // K, rows * gates[order])


def never_unsort(model, x, ids, gates):
    groups, order = ids.sort(stable=True)
    return (model.experts(x[order // K], by_histogram(ids), groups) * gates).view(-1, K, WIDTH).sum(1)


def count_other_ids(model, x, ids, gates):
    groups, order = ids.sort(stable=True)
    rows = model.experts(x[order // K], by_histogram(E - 1 - ids), groups)
    return torch.zeros_like(x).index_add(0, order // K, rows * gates[order])


class Mixture(nn.Module):
    def __init__(self, route):
        super().__init__()
        torch.manual_seed(0)
        self.route, self.first, self.router = route, nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, E)
        self.up, self.down = (nn.Parameter(torch.randn(E, *it) / 3) for it in ((WIDTH, 12), (12, WIDTH)))
        self.bias = nn.Parameter(torch.randn(E, 12))
        self.shared, self.norm = nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)

    def experts(self, rows, ends, groups):
        hidden = functional.grouped_mm(rows, self.up, offs=ends) + self.bias[groups]
        return functional.grouped_mm(hidden.tanh(), self.down, offs=ends)

    def forward(self, x):
        x = self.first(x)
        gates, ids = self.router(x).softmax(-1).topk(K)
        return self.route(self, x, ids.flatten(), gates.reshape(-1, 1)).sin().mean()


def tokens():
    return {"x": torch.randn(9, WIDTH, generator=torch.Generator().manual_seed(1))}


@pytest.mark.parametrize(
    "route",
    [unsort_by_copy, unsort_by_inverse, add_by_token, gather_and_scatter, count_by_one_hot, count_by_marks],
)
def test_each_rank_routes_its_own_tokens(route):
    done = assert_parity(Mixture(route), DP, tokens(), strict=True)
    assert activations_sent(done) == {"all_reduce": 1}  # the loss
    assert share_of_flops(done, Mixture(route), tokens()) == pytest.approx(5 / 9)


@pytest.mark.parametrize(
    "route", [unsort_by_inverse, gather_and_scatter, share_a_layer_and_a_norm, drop_past_the_last_expert]
)
@pytest.mark.parametrize("method", METHODS)
def test_experts_stay_on_their_ranks(route, method):
    done = assert_parity(Mixture(route), f"{EP}\n{method}", tokens(), strict=True)
    assert not {"up", "down", "bias"} & {name for it in done.plan.collectives() for name in it.params}


@pytest.mark.parametrize(
    "route", [drop_by_position, dropout_on_sorted_rows, mix_neighbours, never_unsort, count_other_ids]
)
def test_a_result_that_depends_on_the_order_keeps_the_whole_batchs_sort(route):
    done = assert_parity(Mixture(route), EP, tokens())
    assert "sort_routes" not in map(op_name, body(done.partition.graph_after("route", 0)))


def test_compiling_warns_of_experts_that_run_on_the_whole_batch():
    with pytest.warns(shardfx.ShardfxWarning, match=r"(?s)grouped_mm .*test_route.py.*global batch"):
        shardfx.plan(Mixture(drop_by_position), DP, example=tokens())


def test_float64_and_widths_that_torchs_kernel_refuses():
    model = Mixture(add_by_token)
    model.up, model.bias = (nn.Parameter(it[..., :5].clone()) for it in (model.up, model.bias))
    model.down = nn.Parameter(model.down[:, :5].clone())
    single = run(model, DP, tokens())
    double = run(model.double(), DP, {"x": tokens()["x"].double()})
    torch.testing.assert_close(single.grads, double.grads, check_dtype=False, rtol=1e-4, atol=1e-6)
