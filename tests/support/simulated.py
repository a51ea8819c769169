"""Compile a model, run all its ranks in this process, and compare with eager PyTorch."""

import copy
import warnings
from dataclasses import dataclass

import torch

from shardfx.compiler.capture import bind
from shardfx.compiler.capture.grouped_matmuls import GroupedMatmuls
from shardfx.compiler.capture.precision import precision
from shardfx.compiler.capture.random_ops import drawing_from
from shardfx.compiler.capture.run_model import run_model
from shardfx.compiler.errors import ShardfxWarning
from shardfx.compiler.ops.random import call_key
from shardfx.compiler.spec import parse
from shardfx.frontend import Compiler, Options
from shardfx.passes.request import Backend
from shardfx.plans import Plan
from shardfx.runtime.execute.in_process import simulate

CPU = torch.device("cpu")
KEY = call_key(0, 0)
EAGER = Backend()


@dataclass
class Run:
    plan: Plan
    partition: object
    result: object
    grads: dict
    buffers: dict
    programs: list


def compiler_for(model, spec, world_size=None, **options):
    return Compiler(model, parse(spec), Options(**options), world_size)


def compile_call(model, spec, example, loss=None, mode="train", rows=None, **options):
    compiler = compiler_for(model, spec, loss=loss, **{"per_rank": False} | options)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ShardfxWarning)
        return compiler, compiler.partition(compiler.padding.apply(compiler.bind(mode, (), example)), rows)


def run(model, spec, example, loss=None, mode="train", rows=None, backend=EAGER, **options):
    """`example` is a dict of keyword inputs. With `rows`, each rank is given only its own."""
    compiler, partition = compile_call(model, spec, example, loss, mode, rows, backend=backend, **options)
    programs = [compiler.program(partition, rank) for rank in range(compiler.mesh.world_size)]
    return execute(partition, programs, model, bind(model, loss, mode, (), example), rows, {})


def execute(partition, programs, model, call, rows, sizes):
    trace, mesh, batch = partition.request.trace, partition.mesh, partition.request.batch
    given = {
        "param": dict(model.named_parameters()),
        "buffer": dict(model.named_buffers()),
        "input": call.tensors,
        "constant": trace.constants,
        "key": {"key": KEY},
    }

    def value(port, rank):
        whole = given[port.kind][port.name].detach()
        if port.kind == "param":
            return whole[partition.storage[port.name].region(mesh, rank)].contiguous()
        if port.kind == "input" and port.name in (rows or {}):
            parts = whole.split(rows[port.name], batch.dim(port.name))
            return parts[mesh.index(partition.spec.data_axes, mesh.coordinates(rank))].contiguous()
        return whole.contiguous()

    leaving = simulate(
        programs, [{port: value(port, it.rank) for port in it.given} for it in programs], sizes
    )
    found = {"result": {}, "grad": {}, "buffer": {}}
    for rank, outputs in enumerate(leaving):
        for port, tensor in outputs.items():
            if port.kind == "grad":
                stored = partition.storage[port.name]
                whole = found["grad"].setdefault(port.name, tensor.new_full(stored.shape, torch.nan))
                part = whole[stored.region(mesh, rank)]
                part.copy_(part.where(~part.isnan(), tensor))
            else:
                part = found[port.kind].setdefault(port.name, tensor)
            torch.testing.assert_close(
                tensor, part, rtol=0, atol=0, equal_nan=True, msg=f"replicas of {port}"
            )
    result = trace.rebuild(list(found["result"].values()), sizes)
    return Run(
        Plan(partition),
        partition,
        result,
        found["grad"],
        dict(model.named_buffers()) | found["buffer"],
        programs,
    )


def assert_parity(model, spec, example, loss=None, mode="train", rows=None, tolerance=1e-4, **options):
    """The result, every gradient (None too) and every buffer equal one process's. The model is left alone."""
    ours = run(model, spec, example, loss, mode, rows, **options)
    return assert_matches(ours, model, spec, example, loss, mode, tolerance)


def assert_matches(ours, model, spec, example, loss, mode, tolerance):
    model = copy.deepcopy(model)
    with drawing_from(KEY), GroupedMatmuls(parse(spec)), torch.set_grad_enabled(mode == "train"):
        with precision(parse(spec), CPU):
            expected, scalar = run_model(model, loss, bind(model, loss, mode, (), example))
        if mode == "train":
            scalar.backward()
    grads = {name: it.grad for name, it in model.named_parameters() if it.grad is not None}
    close = {"rtol": tolerance, "atol": tolerance / 10}
    torch.testing.assert_close(ours.result, expected, equal_nan=True, **close)
    torch.testing.assert_close(ours.grads, grads, **close)
    torch.testing.assert_close(ours.buffers, dict(model.named_buffers()), **close)
    return ours
