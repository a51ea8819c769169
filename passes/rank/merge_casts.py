"""Cast all tensors of a bucket in one kernel. Inductor would launch one for each, since their shapes differ.

Needs a localized graph.

    start(to(a, bf16), to(b, bf16))   =>   start(*cast_all([a, b], bf16))
"""

from __future__ import annotations

import operator
from collections import defaultdict

from torch import fx

from shardfx.compiler.ir import collectives
from shardfx.compiler.ir.bucket_ops import cast_all
from shardfx.compiler.ir.build import call_beside, replace_node
from shardfx.compiler.ir.graph import call, info, section, tensor_type
from shardfx.compiler.ir.queries import collective_of, is_cast


def merge_casts(graph: fx.Graph) -> None:
    for start in graph.find_nodes(op="call_function", target=collectives.start):
        if collective_of(start).role == "activation":
            continue
        by_dtypes = defaultdict(list)
        for cast in start.all_input_nodes:
            is_plain = is_cast(cast) and "device" not in cast.kwargs
            if is_plain and len(cast.users) == 1 and section(cast) == section(start):
                by_dtypes[tensor_type(cast.all_input_nodes[0]).dtype, tensor_type(cast).dtype].append(cast)
        for (_, dtype), casts in by_dtypes.items():
            if len(casts) > 1:
                sources, kinds = [cast.args[0] for cast in casts], tuple(map(tensor_type, casts))
                with graph.inserting_before(start):
                    merged = call_beside(start, kinds, cast_all, sources, dtype)
                    for index, cast in enumerate(casts):
                        node_info = info(merged).but(type=kinds[index], layout=info(cast).layout)
                        replace_node(cast, call(graph, operator.getitem, (merged, index), node_info))
