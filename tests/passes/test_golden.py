"""A graph of a few nodes for each pass, and its text afterwards in `golden/`.

After a change, write the files again with `ACCEPT=1 pytest tests/passes/test_golden.py`, and read the diff.
"""

import os
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

from shardfx.compiler.guards.graph_hash import GraphHash
from shardfx.compiler.ir.graph import body, info
from shardfx.compiler.ir.printing import listing
from shardfx.passes.driver import PASS_NAMES, PASSES
from shardfx.passes.prepare import tile_head
from shardfx.passes.rank import fuse
from shardfx.passes.request import Backend
from shardfx.shapes.guards import Dim, ShapeGuards, lengths_of
from tests.support.simulated import compiler_for

ONE, DP = "mesh dp=1", "mesh dp=2\ninput x (dp, ...)"
TP = "mesh tp=2\nparam layers.0.weight (tp, _)\nparam layers.1.weight (_, tp)"
FSDP, PIPELINE = f"{DP}\nfsdp dp", "mesh pp=2\npipeline pp split=layers.1"


class Tiny(nn.Module):
    def __init__(self, function, depth):
        super().__init__()
        self.function = function
        self.layers = nn.ModuleList(nn.Linear(8, 8, bias=False) for _ in range(depth))

    def forward(self, x):
        result = self.function(x, *self.layers)
        return result if self.function in (rows, two_results) else result.sum()


def chain(x, *layers):
    return nn.Sequential(*layers)(x)


def rows(x, layer):
    return layer(x)


def two_results(x, layer):
    return layer(x), layer(x).exp()


def curved(x, *layers):
    return chain(x, *layers).tanh()


def attend(x, keys=None, **options):
    query = x.view(1, 2, 2, 8)
    keys = query if keys is None else keys
    return functional.scaled_dot_product_attention(query, keys, keys, **options)


def attend_along_rows(x):
    return functional.scaled_dot_product_attention(*[x.view(1, 1, 4, 8)] * 3)


def causal(x, layer):
    positions = torch.arange(2)
    return attend(layer(x), attn_mask=positions[:, None] >= positions)


def repeated_heads(x, layer):
    return attend(layer(x), x[:2].view(1, 1, 1, 2, 8).expand(1, 1, 2, 2, 8).reshape(1, 2, 2, 8))


def routed(x, layer):
    experts, order = layer(x)[:, :2].argmax(-1).sort()
    ends = torch.histc(experts.float(), 2, 0, 1).cumsum(0, dtype=torch.int32)
    return torch._grouped_mm(x[order], layer.weight.view(2, 4, 8).mT, ends)


def unsorted(x, layer):
    experts, order = x[:, 0].gt(0).long().sort()
    ends = torch.histc(experts.float(), 2, 0, 1).cumsum(0, dtype=torch.int32)
    return torch._grouped_mm(x[order], layer.weight.view(2, 4, 8).mT, ends)[order.argsort()]


def classified(x, layer):
    return functional.cross_entropy(layer(x), torch.arange(4), reduction="sum")


def case(spec, function=chain, depth=1, mode="evaluate", **options):
    return spec, function, depth, mode, options


CASES = {
    "precision": case(f"{ONE}\nprecision compute=bf16 params=bf16"),
    "join": case(f"{ONE}\nmicrobatches 2 exact=false"),
    "lift": case(ONE, lambda x, layer: layer(x) * 0.5),
    "bind_sizes": case(ONE),
    "prune": case(ONE, two_results, mode="autograd", autograd=True),
    "simplify": case(ONE, lambda x, layer: layer(x.clone().t().t()).view(2, 16).view(32)),
    "masks": case(ONE, causal),
    "route": case(ONE, routed),
    "layers": case(ONE, depth=2),
    "results": case(DP, rows, mode="autograd", autograd=True, rows={"x": (2, 2)}),
    "long_context": case("mesh cp=2\ninput x (_, cp)", repeated_heads),
    "recompute": case(f"{FSDP}\nprecision compute=bf16", depth=2, mode="train"),
    "stages": case(PIPELINE, depth=2),
    "annotate": case(TP, depth=2),
    "propagate": case(TP, depth=2),
    "reshard": case(FSDP),
    "per_rank": case(FSDP, mode="train", per_rank=True),
    "lower": case(FSDP, mode="train"),
    "halve": case(f"{TP}\noverlap on", depth=3),
    "send_routes": case(f"{DP}\nparam layers.0.weight (dp, _)", unsorted),
    "sync_replicas": case(TP, depth=3, mode="train", device="cuda"),
    "totals": case(
        "mesh pp=1\npipeline pp schedule=gpipe\nmicrobatches 2",
        lambda x, layer: layer(x).sum().exp(),
        mode="train",
    ),
    "rings": case(f"{DP}\nattention method=ring", lambda x, layer: attend_along_rows(layer(x))),
    "unroll": case(f"{PIPELINE}\nmicrobatches 4", depth=2, mode="train"),
    "reuse": case(FSDP, depth=2, mode="train"),
    "overlap": case(
        "mesh tp=2\nparam layers.1.weight (tp, _)", lambda x, a, b: b(a(x).tanh()), depth=2, mode="train"
    ),
    "interleave": case(f"{TP}\noverlap on", depth=3),
    "bucket": case(f"{DP}\nbucket 1MiB", depth=2, mode="train"),
    "prefetch": case(f"{FSDP}\nbucket off", depth=2),
    "localize": case(f"{DP}\nmicrobatches 2"),
    "share_kv_heads": case(ONE, repeated_heads),
    "tiles": case(ONE, classified, mode="train"),
    "tidy": case(f"{ONE}\nmicrobatches 2", curved, mode="train"),
    "flatten": case(f"{DP}\nbucket 1MiB", depth=2, mode="train"),
    "on_host": case(ONE, lambda x, layer: attend(layer(x), dropout_p=0.5), device="cuda"),
    "fold": case(ONE, lambda x, layer: layer(x) * torch.arange(8.0).cos()),
    "recompute_pointwise": case(
        ONE, lambda x, layer: (y := layer(x)).sin() * y.cos(), mode="train", fused=True
    ),
    "merge_casts": case(f"{FSDP}\nbucket 1MiB\nprecision compute=bf16", depth=2, device="cuda", fused=True),
    "group": case(f"{ONE}\nmicrobatches 2", curved, mode="train"),
    "reuse_memory": case(DP, lambda x, layer: layer(x).exp().neg()),
    "offload": case(f"{ONE}\noffload activations **", curved, depth=2, mode="train"),
    "fuse": case(DP, lambda x, layer: layer(x).exp().neg(), fused=True),
}


class Done(Exception):
    pass


def text_of(graph):
    """With each node's layer in place of its line in this file."""
    layers = {node.name: info(node).layer for node in body(graph)}
    lines = (line.partition("  # ")[0] for line in listing(graph).splitlines())
    return "".join(
        line + (f"  # {it}\n" if (it := layers.get(re.split("[: ]", line)[0])) else "\n") for line in lines
    )


def before_and_after(name, spec, function, depth, mode, device="cpu", fused=False, rows=None, **options):
    compiler = compiler_for(
        Tiny(function, depth), spec, device=torch.device(device), backend=Backend(fused), **options
    )
    call, texts = compiler.bind(mode, (torch.ones(4, 8),), {}), []

    def observe(finished, graph):
        texts.append(text_of(graph))
        if finished == name:
            raise Done

    compiler._observe = observe
    if name == "bind_sizes":
        call = replace(call, varying=ShapeGuards(lengths_of(call, {}), {Dim("x", 0): Dim("x", 0)}).shapes)
    with pytest.raises(Done):
        request = compiler.trace(call, rows)
        changes = {
            "lift": {"lifted": GraphHash.of(request.trace).sites},
            "bind_sizes": {"sizes": {"x[0]": 6}},
        }
        compiler.program(compiler.compile(replace(request, **changes.get(name, {}))), 0)
    return texts[-2:]


@pytest.mark.parametrize("name", [it.name for it in PASSES])
def test_the_graph_after_a_pass(name, monkeypatch):
    def interpret(function, fakes, mode):
        with mode:
            return None, function(*fakes)

    monkeypatch.setattr(fuse, "inductor_compile", interpret)
    monkeypatch.setattr(tile_head, "HOST_LIMIT_BYTES", 0)
    *arguments, options = CASES[name]
    before, after = before_and_after(name, *arguments, **options)
    golden = Path(__file__).parent / "golden" / f"{name}.txt"
    if os.environ.get("ACCEPT"):
        golden.write_text(after)
    assert before != after == golden.read_text()


def test_the_docs_list_the_passes_in_their_order():
    page = (Path(__file__).parents[2] / "docs/architecture.md").read_text()
    table = page.partition("| Pass | Leaves |")[2].partition("\n\n")[0]
    assert re.findall(r"^\| `(\w+)`", table, re.MULTILINE) == list(PASS_NAMES)
