"""Let each microbatch's backward read what forward has made of all microbatches, where the schedule allows.

Needs a lowered graph. A balance loss needs this, since each token's gradient depends on the counts of all
tokens. `plan_frequencies` refuses any such read that is left.

    backward(collect(counts))   =>   backward(final(collect(counts)))
"""

from __future__ import annotations

from torch import fx

from shardfx.compiler.ir import markers
from shardfx.compiler.ir.accumulators import final_total
from shardfx.compiler.ir.edit import ancestors, descendants
from shardfx.compiler.ir.graph import body, call, info, phase, tensor_type
from shardfx.passes.pipeline.plan_frequencies import is_per_microbatch
from shardfx.passes.pipeline.plan_schedule import Schedule


def hand_over_totals(graph: fx.Graph, schedule: Schedule) -> None:
    if not schedule.forwards_first:
        return

    def is_backward(node: fx.Node) -> bool:
        return node.op == "call_function" and phase(node) == "backward"

    collects = graph.find_nodes(op="call_function", target=markers.collect)
    totals = descendants(collects, lambda node: node.op == "call_function" and not is_backward(node))
    needed = ancestors(filter(is_per_microbatch, body(graph)), is_backward)
    for total in sorted(totals):
        node_info = info(total)
        if readers := [
            user for user in total.users if user in needed and info(user).stage == node_info.stage
        ]:
            with graph.inserting_after(total):
                copy = call(
                    graph,
                    final_total,
                    (total,),
                    node_info.beside(tensor_type(total), layout=node_info.layout),
                )
            for reader in readers:
                reader.replace_input_with(total, copy)
