"""Every rule and expansion in the table gives its op's numbers."""

import os
import random

import pytest
import torch

from shardfx.compiler.ir.graph import operands
from shardfx.compiler.ops.collectives import ALL_GATHER, ALL_REDUCE
from shardfx.compiler.ops.routing import ROUTING_OPS
from shardfx.compiler.rules import expansion_for, rule_for
from shardfx.compiler.rules.fused_cuda import CELLS, RMS_NORMS
from shardfx.compiler.rules.table import EXPANSIONS, RULES
from shardfx.compiler.rules.torch_decompositions import is_known
from tests.support.op_samples import sample_calls
from tests.support.rule_check import check_expansion, check_rule, in_bfloat16

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

# How many of torch's samples to check for each op. Raise it after changing a rule.
SAMPLES = int(os.environ.get("SHARDFX_RULE_SAMPLES", 8))


def built_in(table):
    # Those ops' rows have an order of each rank's own, so tests/passes/experts checks them together.
    # tests/cuda has the ops that the CPU cannot run.
    # Collectives need real ranks, which tests/shardfx/steps/test_per_rank.py has.
    elsewhere = {*ROUTING_OPS, *CELLS, *RMS_NORMS, ALL_GATHER, ALL_REDUCE}
    return sorted(
        (op for op in table if op.namespace in ("aten", "shardfx") and op not in elsewhere), key=str
    )


@pytest.fixture(scope="module")
def calls():
    ours, theirs = sample_calls(limit=5 * SAMPLES)

    def chosen(op):
        drawn = list(theirs.get(op, {}).values())
        random.Random(0).shuffle(drawn)
        # Most of torch's samples are of scalars, empty tensors or forms that nothing can split.
        drawn.sort(key=lambda node: not ((rule := rule_for(node)) and rule.sizes))
        return [*list(ours.get(op, {}).values())[:40], *drawn[: SAMPLES - 2], *drawn[SAMPLES - 2 :][-2:]]

    return {op: chosen(op) for op in {*ours, *theirs}}


@pytest.mark.parametrize("op", built_in(RULES), ids=str)
def test_rule_gives_the_ops_numbers_under_each_split(op, calls):
    checked = [(node, rule) for node in calls.get(op, ()) if (rule := rule_for(node))]
    assert checked, "no sample reaches this rule: add one to tests/support/op_samples.py"
    for node, rule in checked:
        check_rule(node, rule)
    always_whole = op in EXPANSIONS or not any(operands(node) for node, _ in checked)
    reduces_all = op in (torch.ops.aten.prod.default,)
    assert always_whole or reduces_all or any(rule.sizes for _, rule in checked), "no sample can be split"


def test_ops_tagged_pointwise_give_their_numbers_under_each_split(calls):
    tagged = [op for op in calls if is_known(op) and op not in RULES and op not in EXPANSIONS]
    assert len(tagged) > 100
    for op in tagged:
        for node in calls[op][:3]:
            check_rule(node, rule_for(node))


@pytest.mark.parametrize("op", built_in(EXPANSIONS), ids=str)
def test_expansion_gives_the_ops_numbers_in_ops_that_can_be_split(op, calls):
    covered = [(node, function) for node in calls.get(op, ()) if (function := expansion_for(node))]
    expanded = [pieces for entry in covered if (pieces := check_expansion(*entry)) is not None]
    assert expanded, "no sample reaches this expansion: add one to tests/support/op_samples.py"
    for pieces in expanded:
        assert all(rule_for(piece) or expansion_for(piece) for piece in pieces)
        assert not any(piece.target is op and expansion_for(piece) for piece in pieces), "it would never end"
    for node in filter(None, (in_bfloat16(node) for node, _ in covered[:3])):
        if function := expansion_for(node):
            check_expansion(node, function, values=False)


def test_torchs_decompositions_serve_ops_outside_the_table(calls):
    others = [node for op in calls if not is_known(op) for node in calls[op][:3]]
    steady = [node for node in others if torch.Tag.nondeterministic_seeded not in node.target.tags]
    covered = [(node, function) for node in steady if (function := expansion_for(node))]
    served = {node.target for node, function in covered if check_expansion(node, function) is not None}
    assert torch.ops.aten.rot90.default in served
    assert torch.ops.aten.as_strided_copy.default not in served
