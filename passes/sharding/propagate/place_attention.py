"""Choose how each attention runs when its sequence is split. Runs once the splits have propagated.

| method     | each rank has                         | causal work is balanced by                   |
|------------|---------------------------------------|----------------------------------------------|
| gather     | all keys, and a run of the queries    | longer runs of the earlier queries           |
| all_to_all | the whole sequence of some heads      | itself                                       |
| ring       | one rank's keys at a time, in passing | stripes: rank r of P has positions r, r+P... |

The first two are only layouts. `unroll_rings` writes out the third.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from shardfx.compiler.cost.hardware import Hardware
from shardfx.compiler.cost.op_cost import bytes_per_second
from shardfx.compiler.ir.graph import argument, shape, tensor_type
from shardfx.compiler.ir.layout import Split, chunk, normalize_splits
from shardfx.compiler.ir.mesh import MICROBATCH, Mesh
from shardfx.compiler.ir.queries import Dependencies
from shardfx.compiler.ir.rule import FactorSplit, splits_of
from shardfx.compiler.ir.sizes import at_hints, hint
from shardfx.compiler.ops.attention import ATTENTION_BACKWARD, ATTENTION_OPS
from shardfx.compiler.rules.attention import ring_rule, ring_steps
from shardfx.compiler.spec import Method
from shardfx.passes.sharding.propagate.defer_sums import defer_sums
from shardfx.passes.sharding.propagate.state import Op, PropagationState
from shardfx.passes.sharding.propagate.worklist import Worklist

_PARTS = 1024  # balanced runs begin at multiples of this fraction of the sequence


@dataclass(frozen=True)
class Option:
    """One way to run an attention, with the cost of its forward and backward on the busiest rank."""

    method: Method
    splits: tuple[FactorSplit, ...]
    work: float  # as a multiple of the mean over ranks
    sent_bytes: float
    launches: int
    hidden_bytes: float = 0.0  # sent while the rank computes


def place_attention(
    state: PropagationState, dependencies: Dependencies, method: Method | None, hardware: Hardware
) -> None:
    worklist = Worklist(state, dependencies)
    for op in (op for op in state.ops if op.node.target in ATTENTION_OPS):
        if (site := _SplitAttention.of(op, state)) is None:
            continue
        options = list(site.options())
        options = [option for option in options if option.method == method] or options
        best = min(options, key=lambda option: site.seconds(option, hardware))
        if best.method == "ring":
            op.rule = ring_rule(op.node, site.queries.axes)
        op.factor_splits = (*(held for held in op.factor_splits if held.factor != "query"), *best.splits)
        if best.method != "gather" and op.node.target is ATTENTION_BACKWARD:
            # These are no longer partial sums, and go back to the ranks that made the keys and values.
            for value in filter(None, map(op.results.get, (1, 2))):
                worklist.to_users(value, 2, site.keys)
    defer_sums(state)
    worklist.run()


@dataclass(frozen=True)
class _SplitAttention:
    """An attention whose queries and keys are both cut into runs over one axis."""

    op: Op
    mesh: Mesh
    queries: Split
    keys: Split

    @staticmethod
    def of(op: Op, state: PropagationState) -> _SplitAttention | None:
        query, key = (argument(op.node, name) for name in ("query", "key"))
        queries = splits_of(op.factor_splits, "query")
        keys = layout.of_dim(2) if (layout := state.layout(key)) else ()
        if len(queries) != 1 or len(queries[0].axes) != 1 or MICROBATCH in queries[0].axes:
            return None
        runs = [split for split in keys if split.axes == queries[0].axes and split.extent == shape(key)[2]]
        if not runs or queries[0].extent != shape(query)[2]:
            return None
        return _SplitAttention(op, state.mesh, queries[0], runs[0])

    @property
    def count(self) -> int:
        return len(self.queries.shard_sizes)

    @property
    def is_causal(self) -> bool:
        node = self.op.node
        limits = argument(node, "behind"), argument(node, "ahead")
        return limits == (None, 0) and self.queries.extent == self.keys.extent

    def _bytes(self, name: str) -> float:
        """Return the bytes of the operand `name` that this rank's group holds."""
        value = argument(self.op.node, name)
        places = self.op.rule.operands[self.op.operands.index(value)]
        others = (split for dim, split in self.op.splits(places) if dim != 2)
        size: int = hint(tensor_type(value).nbytes)
        return size / math.prod(len(split.shard_sizes) for split in others)

    def seconds(self, option: Option, hardware: Hardware) -> float:
        in_host = bisect.bisect_left(self.mesh.group(self.queries.axes, 0), hardware.ranks_per_host)
        # Only a gather spreads what leaves a host over the network links of all its ranks.
        in_host = 1 if option.method != "gather" and in_host < self.count else in_host
        ranks = self.mesh.world_size // self.mesh.size(MICROBATCH)
        rate = bytes_per_second(self.count, in_host, hardware, ranks)
        latency_us = hardware.latency_us + hardware.network_latency_us * (in_host < self.count)
        hidden = option.hidden_bytes / rate
        exposed = option.sent_bytes / rate + option.launches * latency_us * 1e-6
        return max(option.work * self._balanced_seconds(hardware), hidden) + exposed

    def _balanced_seconds(self, hardware: Hardware) -> float:
        """Seven matmuls, each of 2 x (the elements of the queries) x (the keys that a query sees)."""
        itemsize = tensor_type(argument(self.op.node, "query")).dtype.itemsize
        behind = argument(self.op.node, "behind")
        seen = min(
            hint(self.keys.extent) / (1 + self.is_causal), math.inf if behind is None else abs(behind) + 1
        )
        rate = (hardware.tflops if itemsize < 4 else hardware.fp32_tflops) * 1e12
        return float(14 * self._bytes("query") / itemsize * seen / self.count / rate)

    def options(self) -> Iterator[Option]:
        count, axes, length = self.count, self.queries.axes, self.queries.extent
        query_bytes, key_bytes = self._bytes("query"), self._bytes("key") + self._bytes("value")
        # Queries, outputs, keys and values, and the gradients of each, that go to other ranks.
        moved = 4 * query_bytes * (count - 1) / count**2
        gathered, swapped = 2 * key_bytes * (count - 1) / count, 2 * key_bytes * (count - 1) / count**2
        imbalance = (2 * count - 1) / count if self.is_causal else 1.0
        unchanged = (FactorSplit("query", self.queries),)

        yield Option("gather", unchanged, imbalance, gathered, 4)
        if self.is_causal and hint(length) >= _PARTS and length >= 4 * count:
            # The queries before position p take p * p / 2 of the work.
            ends = [
                length * round(_PARTS * math.sqrt(member / count)) // _PARTS for member in range(count + 1)
            ]
            shard_sizes = [stop - start for start, stop in itertools.pairwise(ends)]
            if all(shard_size > 0 for shard_size in shard_sizes):
                runs = _of("query", normalize_splits(self.mesh, axes, shard_sizes))
                yield Option("gather", runs, 1.0, gathered + moved * math.sqrt(count) / 2, 8)

        for factor, key_traffic in (("head", swapped), ("group", gathered)):
            held = (split.stride for split in splits_of(self.op.factor_splits, factor))
            if (size := min(held, default=self.op.rule.sizes.get(factor, 1))) > 1:
                work = math.ceil(size / count) * count / size
                yield Option(
                    "all_to_all", _of(factor, chunk(self.mesh, axes, size)), work, moved + key_traffic, 8
                )

        # Blocks are weighed by their logsumexps, which a bias as large as the dtype allows would round away.
        mask = argument(self.op.node, "mask")
        has_bias = mask is not None and tensor_type(mask).dtype != torch.bool
        if not has_bias and 0 not in self.queries.shard_sizes + self.keys.shard_sizes:
            hops = ring_steps(self.op.node, *at_hints((self.queries, self.keys))) - 1
            passed = 3 * key_bytes * hops / count
            yield Option("ring", (*unchanged, FactorSplit("key", self.keys)), imbalance, 0, 6 * hops, passed)
            if self.is_causal and length % count**2 == 0:
                stripes = normalize_splits(self.mesh, axes, [1] * count)
                splits = _of("query", stripes) + _of("key", stripes)
                yield Option("ring", splits, 1.0, moved + swapped, 8 + 6 * hops, passed)


def _of(factor: str, splits: tuple[Split, ...]) -> tuple[FactorSplit, ...]:
    return tuple(FactorSplit(factor, split) for split in splits)
