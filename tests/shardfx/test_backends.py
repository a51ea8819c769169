"""What happens to a program on its own device. The meta device stands in for a GPU: reading a value of one
of its tensors raises, where a GPU would make the host wait."""

import contextlib
import warnings
from dataclasses import replace

import pytest
import torch
from torch import fx

import shardfx
from shardfx.compiler.cost.memory import memory
from shardfx.compiler.cost.op_cost import flops
from shardfx.compiler.ir.graph import argument, body, info, op_name, placeholders, tensor_type
from shardfx.compiler.ir.program import HOST_KEY
from shardfx.passes import driver
from shardfx.passes.partition import Partitioned
from shardfx.passes.rank import fuse
from shardfx.passes.request import Backend
from tests.support import ranks, simulated
from tests.support.models import build

EAGER, FUSED = Backend(), Backend(fused=True)
CUDA, META = torch.device("cuda"), torch.device("meta")
DP = "mesh dp=2\ninput ** (dp, ...)"


@pytest.mark.parametrize("spec", [f"{DP}\nmicrobatches 2", "mesh cp=2\ninput ** (_, cp)"], ids=["dp", "cp"])
def test_folded_values_outlast_a_step(spec):
    model, example, loss = build("llama", use_cache=False, num_hidden_layers=1, dropout=0.1)
    programs = simulated.assert_parity(model, spec, example, loss).programs
    assert programs[0].constants
    fresh = simulated.compile_call(model, spec, example, loss)[1].program(0, EAGER)
    torch.testing.assert_close(programs[0].constants, fresh.constants, rtol=0, atol=0)


@pytest.mark.parametrize(
    "lines", ["", "fsdp dp\nprecision compute=bf16", "microbatches 2"], ids=["dp", "bf16", "microbatches"]
)
def test_for_inductor_cheap_activations_are_computed_again_and_not_kept(monkeypatch, lines):
    monkeypatch.setattr(driver, "fuse", lambda graph, *rest: graph)
    model, example, loss = build("llama", batch=8, seq=16)
    tolerance = 0.1 if "bf16" in lines else 1e-4
    run = simulated.assert_parity(model, f"{DP}\n{lines}", example, loss, tolerance=tolerance, backend=FUSED)
    _, eager = simulated.compile_call(model, f"{DP}\n{lines}", example, loss)
    before, after = eager.program(0), run.programs[0]
    assert memory(after, False).activation_bytes < 0.9 * memory(before, False).activation_bytes
    assert sum(map(flops, body(after.graph))) <= sum(map(flops, body(before.graph)))


def program_on_meta(backend, name, spec="mesh dp=1", **config):
    """Traced as for a GPU."""
    model, example, loss = build(name, **config)
    compiler = simulated.compiler_for(model, spec, loss=loss, device=CUDA)
    request = compiler.partition(compiler.bind("train", (), example)).request
    for node in body(request.trace.graph):
        if "device" in node.kwargs:
            node.update_kwarg("device", META)
    return Partitioned(replace(request, device=META)).program(0, backend)


def seeds_of_a_step(program):
    """Runs a program whose tensors have no values, apart from the key on the host."""
    values, seeds = {}, []
    for node, port in zip(placeholders(program.graph), program.inputs, strict=True):
        kind = tensor_type(node)
        values[node] = (
            simulated.KEY if port == HOST_KEY else torch.empty(kind.shape, dtype=kind.dtype, device=META)
        )
    for node in body(program.graph):
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        values[node] = node.target(*args, **kwargs)
        if op_name(node).startswith("attention"):
            seeds.append(values[argument(node, "seeds")])
    return seeds


@pytest.mark.parametrize("spec", ["mesh dp=1", "mesh dp=1\nmicrobatches 2\nrecompute **.h.*"])
def test_a_step_with_dropout_reads_no_value_from_the_device(spec):
    program = program_on_meta(EAGER, "gpt2", spec, dropout=0.1)
    seeds = [int(it[0, 0, 0]) for it in seeds_of_a_step(program)]
    # Each layer and microbatch has a seed of its own, and its backward has the same.
    assert len(set(seeds)) == (4 if "microbatches" in spec else 2)
    assert all(seeds.count(seed) > 1 for seed in seeds)


def test_seeds_stay_out_of_the_kernels_for_the_device(monkeypatch):
    def interpret(function, fakes, mode):
        with mode:
            results = function(*fakes)
        assert all(it.is_meta for it in results)
        return None, results

    monkeypatch.setattr(fuse, "inductor_compile", interpret)
    monkeypatch.setattr(torch, "autocast", lambda *args, **kwargs: contextlib.nullcontext())
    program = program_on_meta(FUSED, "gpt2", dropout=0.1, n_layer=1)
    assert "fused" in map(op_name, body(program.graph))
    (key,) = (node for node in placeholders(program.graph) if info(node).port == HOST_KEY)
    assert {op_name(user) for user in key.users} == {"site_key"}


def test_cuda_graphs_refuse_dropout_that_they_would_repeat():
    with pytest.raises(shardfx.CompileError, match=r"(?s)attn.*dropout.*leave cuda_graphs out"):
        program_on_meta(Backend(replayed=True), "gpt2", dropout=0.1, n_layer=1)


def compile_with_options():
    model, example, _ = build("mlp")
    with pytest.raises(shardfx.CompileError, match=r"no backend 'xla'.*\"eager\" or \"inductor\""):
        shardfx.compile(model, "mesh dp=1", backend="xla", device="cpu")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        sharded = shardfx.compile(model, "mesh dp=1", cuda_graphs=True, device="cpu")
    assert sharded.forward_backward(**example).isfinite()
    return [str(warning.message) for warning in caught]


def test_an_unknown_backend_is_refused_and_cuda_graphs_on_the_cpu_warn():
    assert "cuda_graphs has no effect on the device cpu." in ranks.run(1, compile_with_options)[0]
