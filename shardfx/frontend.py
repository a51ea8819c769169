"""From a model, a spec and one call to a partition: capture, then the passes. No process group is needed."""

from __future__ import annotations

import functools
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx, nn

from shardfx.compiler.capture import Call, Signature, bind, capture, signature
from shardfx.compiler.capture.call import Loss
from shardfx.compiler.capture.guards.aliases import check_aliases, trainable_memory
from shardfx.compiler.capture.guards.guard import Guard, Retrace
from shardfx.compiler.capture.result_grads import likely_used, prune
from shardfx.compiler.errors import CompileError, warn
from shardfx.compiler.ir.graph import Origin, TensorType, info, placeholders, shape
from shardfx.compiler.ir.layout import Shape
from shardfx.compiler.ir.mesh import Axes
from shardfx.compiler.ir.program import Program, Storage
from shardfx.compiler.ir.sizes import hint, varies
from shardfx.compiler.ir.trace import WITH_LOSS, Mode, Trace
from shardfx.compiler.report.dump import write_dump
from shardfx.compiler.spec import Spec, match_layouts
from shardfx.passes.driver import PASS_NAMES
from shardfx.passes.partition import Partitioned, prepare
from shardfx.passes.pipeline.assign_stages import Stages, plan_stages
from shardfx.passes.pipeline.plan_schedule import stage_owners
from shardfx.passes.prepare.inexact_microbatches import join_microbatches
from shardfx.passes.request import Backend, CompileRequest
from shardfx.passes.sharding.follow_dims import find_row_cut
from shardfx.passes.sharding.plan_batch import Batch, plan_batch
from shardfx.passes.sharding.plan_storage import plan_storage
from shardfx.passes.sharding.split_results import held_rows
from shardfx.shapes.padding import Padding

Arguments = tuple[Sequence[Any], Mapping[str, Any]]


def split_example(example: object) -> Arguments:
    if isinstance(example, Mapping):
        return (), dict(example)
    if isinstance(example, tuple | list):
        return tuple(example), {}
    raise CompileError(
        "example must be a tuple of positional inputs or a dict of keyword inputs, not a "
        f"{type(example).__name__}. For one input, pass example=(x,)."
    )


def data_axes(spec: Spec) -> Axes:
    """The axes that split dim 0 of the inputs, major first."""
    firsts = [it.layout.entries[0] for it in spec.inputs if it.layout.entries]
    return next((axes for axes in reversed(firsts) if axes), ())


@dataclass(frozen=True)
class Compiled:
    trace: Trace  # in the mode "autograd", the partition is of a pruned copy
    partition: Partitioned
    guard: Guard | None = None


class Compiler:
    """Compiles the calls of one model under one spec. Storage and stages are decided once for all."""

    def __init__(
        self,
        model: nn.Module,
        spec: Spec,
        *,
        loss: Loss | None,
        world_size: int | None,
        device: torch.device,
        strict: bool = False,
        dump: str | os.PathLike[str] | None = None,
        verified: bool = False,
        autograd: bool = False,
        runs: bool = True,
        replayed: bool = False,
        traced: tuple[Signature, Trace] | None = None,
    ) -> None:
        """`traced` is of the call that will be compiled first, where that has been traced already."""
        self._runs = runs  # or only plans
        self._replayed = replayed
        self.spec, self.mesh = spec, spec.build_mesh(world_size)
        self._model, self._loss, self._device = model, loss, device
        self._strict, self._dump = strict, dump
        self._observe = None if dump is None else self._write_dump
        self._verified = verified or bool(os.environ.get("SHARDFX_VERIFY"))
        self._modules = [name for name, _ in model.named_modules() if name]
        self._recomputed = {
            name: it.keeps_matmuls
            for it in spec.recompute
            for name in it.pattern.select(self._modules, "module")
        }
        self._storage: dict[str, Storage] | None = None
        self._stages: Stages | None = None
        # Kept from planning stages, for the first compile.
        self._example = traced
        self._prepared: dict[fx.Graph, fx.Graph] = {}
        self._padding = Padding(spec.pads)
        self._trainable = trainable_memory(model)
        self._inputs_checked = False
        self._warned: set[str] = set()
        self._autograd = autograd
        self.last_used = frozenset[int]()  # the results of which a loss outside last took gradients

    @property
    def example_mode(self) -> Mode:
        """The kind of call that `example` is for."""
        if not self._autograd or self._loss is not None:
            return "train"
        return "autograd" if any(it.requires_grad for it in self._model.parameters()) else "forward"

    @property
    def data_axes(self) -> Axes:
        return data_axes(self.spec)

    def storage(self, example: Arguments | None) -> dict[str, Storage]:
        """Where each parameter is stored, under its first name."""
        if self._storage is None:
            names = defaultdict(list)
            for name, parameter in self._model.named_parameters(remove_duplicate=False):
                names[id(parameter)].append(name)
            parameters = dict(self._model.named_parameters())
            types = {name: TensorType(tuple(it.shape), it.dtype) for name, it in parameters.items()}
            aliases = {name: tuple(names[id(it)]) for name, it in parameters.items()}
            self._storage = self._place_on_stages(plan_storage(self.spec, self.mesh, types, aliases), example)
        return self._storage

    def compile(
        self,
        mode: Mode,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        rows: Mapping[str, tuple[int, ...]] | None = None,
        shapes: Mapping[str, Shape] | None = None,
        guard: Callable[[Trace, Retrace], Guard] | None = None,
    ) -> Compiled:
        """With `rows`, each rank along `data_axes` will pass only that many rows of those inputs.

        `shapes` are the inputs' own, with sizes that vary in place of some of their dims. A step that is
        to be run again and again needs a `guard`.
        """
        storage = self.storage((args, kwargs))
        call = self._padding.apply(bind(self._model, self._loss, mode, args, kwargs))
        call = replace(call, varying={name: it for name, it in (shapes or {}).items() if varies(it)})
        batch = self._batch(call, call.shapes, rows or {})
        # A call with fixed sizes comes before one whose sizes vary.
        trace = self._trace(call, batch, self._loss, twice=self._runs and not call.varying)
        check_aliases(self._model, trace, self._trainable)
        guarded = guard(trace, self._retrace(call, batch)) if guard else None
        trace = guarded.trace if guarded else trace
        if call.varying and batch.exact:
            # The model may have shown that two sizes are one, or that a size has a factor.
            batch = self._batch(call, _input_shapes(trace), rows or {})
        prepared, self._prepared = self._prepared.get(trace.graph), {}
        like_ddp = self._autograd and mode not in WITH_LOSS
        request = replace(self._request(self._pruned(trace), storage, batch), like_ddp=like_ddp)
        prepared = prepared or prepare(request, self._observe)
        if rows and batch.exact and "rows" not in self._warned:
            self._warn_of_row_cut(find_row_cut(prepared, held_rows(prepared, self.mesh, batch)))
        result = Partitioned(request, self._observe, prepared)
        self._report(result)
        return Compiled(trace, result, guarded)

    def recompile(self, trace: Trace, before: CompileRequest, used: frozenset[int]) -> Compiled:
        """An "autograd" call once more, for a loss that uses other results. The model is not traced again."""
        request = replace(before, trace=prune(trace, used, self._device))
        return Compiled(trace, Partitioned(request, self._observe))

    def _pruned(self, trace: Trace) -> Trace:
        used = likely_used(trace, self.last_used)
        return prune(trace, used, self._device) if used else trace

    def program(self, compiled: Compiled, rank: int, backend: Backend) -> Program:
        """What `rank` runs."""
        return compiled.partition.program(rank, backend, self._observe)

    def _request(self, trace: Trace, storage: Mapping[str, Storage], batch: Batch) -> CompileRequest:
        return CompileRequest(
            trace,
            self.spec,
            self.mesh,
            storage,
            batch,
            self._device,
            self._stages,
            self._recomputed,
            self._verified,
            replayed=self._replayed,
        )

    def _place_on_stages(self, storage: dict[str, Storage], example: Arguments | None) -> dict[str, Storage]:
        pipeline = self.spec.pipeline
        if pipeline is None:
            return storage
        if example is None:
            raise CompileError(
                "A pipeline needs an example, because the trace decides which rank stores which parameter. "
                "Pass one batch: shardfx.compile(model, spec, example=batch)."
            )
        call = self._padding.apply(bind(self._model, self._loss, self.example_mode, *example))
        trace = self._capture(call, self._loss, self._runs)
        self._example = signature(call), trace
        graph = self._prepared[trace.graph] = prepare(
            self._request(self._pruned(trace), storage, Batch({}, {})), self._observe
        )
        ranks = self.mesh.size(pipeline.axis)
        stages = self._stages = plan_stages(graph, pipeline, ranks * pipeline.chunks, self._modules)
        owners = stage_owners(pipeline.schedule, ranks, pipeline.chunks)
        return {
            name: replace(stored, owner=(pipeline.axis, owners[stages.params[name]]))
            for name, stored in storage.items()
        }

    def _batch(self, call: Call, shapes: Mapping[str, Shape], rows: Mapping[str, tuple[int, ...]]) -> Batch:
        # A later call may leave a named input out, and a plain forward may have other names than the loss.
        required = not self._inputs_checked and call.mode in (*WITH_LOSS, self.example_mode)
        dims = match_layouts(
            self.spec.inputs, {**dict.fromkeys(call.values), **shapes}, "input", required=required
        )
        self._inputs_checked |= required
        return plan_batch(self.mesh, self.spec.microbatches, shapes, dims, rows, self.data_axes)

    def _trace(self, call: Call, batch: Batch, loss: Loss | None, twice: bool) -> Trace:
        capturing = functools.partial(self._capture, loss=loss, twice=twice)
        return capturing(call) if batch.exact else self._capture_pieces(call, batch, capturing)

    def _retrace(self, call: Call, batch: Batch) -> Retrace:
        """Traces `call` in the model's state of the moment. It keeps none of the call's values."""
        blanks = {
            name: torch.empty_like(it, device="meta").requires_grad_(it.requires_grad)
            for name, it in call.tensors.items()
        }
        blank = replace(call, values=dict(blanks), tensors=blanks)
        return lambda loss, others: self._trace(
            replace(blank, values={**blanks, **others}), batch, loss, False
        )

    def _capture(self, call: Call, loss: Loss | None, twice: bool) -> Trace:
        kept, self._example = self._example, None
        if kept and not call.varying and kept[0] == signature(call):
            return kept[1]
        spec, mesh, device = self.spec, self.mesh, self._device
        return capture(self._model, call, loss=loss, spec=spec, mesh=mesh, device=device, twice=twice)

    def _capture_pieces(self, call: Call, batch: Batch, capturing: Callable[[Call], Trace]) -> Trace:
        types = {name: TensorType(call.shapes[name], call.tensors[name].dtype) for name in batch.batched}

        def piece(rows: int) -> Call:
            shapes = call.shapes | {name: (rows, *kind.shape[1:]) for name, kind in types.items()}
            cut = call.with_tensors({name: call.tensors[name][: hint(rows)] for name in types})
            return replace(cut, varying={name: it for name, it in shapes.items() if varies(it)})

        traces = {count: capturing(piece(count)) for count in dict.fromkeys(batch.pieces)}
        if skips := next(iter(traces.values())).skips:
            raise CompileError(
                f"{skips.modules[0]} is skipped at random, which exact=false cannot do for each microbatch "
                "apart. Remove exact=false, or set layerdrop to 0."
            )
        return join_microbatches([traces[count] for count in batch.pieces], batch.pieces, types)

    def _write_dump(self, pass_name: str, graph: fx.Graph) -> None:
        assert self._dump is not None
        write_dump(self._dump, PASS_NAMES.index(pass_name), pass_name, graph)

    def _warn_of_row_cut(self, cut: Origin | None) -> None:
        if cut:
            self._warned.add("rows")
            warn(
                f"{cut} cuts the batch by the rows' positions. With local_inputs, traced code sees all "
                "ranks' rows one after another, so it takes other rows than under DDP: chunk(2) parts the "
                "ranks, and not each rank's chosen and rejected rows. Pass the halves as two inputs, or pair "
                "rows outside the trace, with autograd=True."
            )

    def _report(self, result: Partitioned) -> None:
        if self._strict and result.unruled:
            raise CompileError(
                f"{_list_ops(result.unruled)}\nAdd one with shardfx.register_rule, or pass strict=False to "
                "run such ops on whole tensors."
            )
        if fresh := [origin for origin in result.fallbacks if origin.op not in self._warned]:
            self._warned.update(origin.op for origin in fresh)
            warn(
                f"{_list_ops(fresh)}\nSuch ops run on whole tensors, which is right but slow. Add a rule "
                "with shardfx.register_rule."
            )
        if result.unrouted and "experts" not in self._warned:
            self._warned.add("experts")
            warn(
                f"{result.unrouted[0]} runs on the whole batch on every rank, which is right but slow. Its "
                "groups do not come from a sort of the routes, or a result depends on the sorted rows' "
                "order. docs/experts.md lists what is recognised."
            )
        for axis in result.idle_axes:
            if f"axis {axis}" not in self._warned:
                self._warned.add(f"axis {axis}")
                warn(
                    f"Every rank along the axis {axis} repeats the same compute. Split something over it, "
                    f"for example the batch with `input ** ({axis}, ...)`."
                )


def _input_shapes(trace: Trace) -> dict[str, Shape]:
    ports = ((info(node).port, node) for node in placeholders(trace.graph))
    return {port.name: shape(node) for port, node in ports if port and port.kind == "input"}


def _list_ops(origins: Sequence[Origin]) -> str:
    counts, firsts = Counter(it.op for it in origins), {it.op: it for it in reversed(origins)}
    return "\n".join(
        f"{firsts[op]} has no sharding rule"
        + (f", here and in {count - 1} more places." if count > 1 else ".")
        for op, count in counts.items()
    )
