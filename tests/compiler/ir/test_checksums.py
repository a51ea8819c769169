"""Fingerprints cover every value, and those from a GPU are compared as soon as all ranks have them."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

import shardfx
from shardfx.compiler.ir.checksums import Fingerprint
from shardfx.runtime.cluster.world import World
from tests.support import ranks


@pytest.mark.parametrize("length", [1000, 300_001])
def test_a_fingerprint_changes_with_any_one_value_and_with_any_swap(length):
    tokens = torch.arange(length + 1, dtype=torch.int32)[1:]
    original = Fingerprint(tokens).value()
    assert Fingerprint(tokens.clone()).value() == original
    places = torch.randint(length, (50, 2), generator=torch.Generator().manual_seed(0)).tolist()
    for one, other in [(0, length - 1), (0, 2 * 4093 % length), *places]:
        changed, swapped = tokens.clone(), tokens.clone()
        changed[one] += 1
        swapped[one], swapped[other] = tokens[other], tokens[one]
        assert original not in (Fingerprint(changed).value(), Fingerprint(swapped).value())


def comparing_late():
    world, arrived = World(None, 60), dist.get_rank() == 0
    world.device = torch.device("cuda")

    class InTransit(Fingerprint):
        def __init__(self, tensor):
            super().__init__(tensor)
            self.on_device = True

        def is_ready(self):
            return arrived

    def call(value):
        with world.consistency_check("call") as check:
            world.compare_values(check, "passed different data", "", (), {"x": torch.tensor(value)})

    with mock.patch("shardfx.runtime.cluster.world.Fingerprint", InTransit):
        for value in (dist.get_rank(), 1, 2, 3):
            call(value)
        arrived = True
        call(4)
        with pytest.raises(shardfx.RunError, match="passed different data a few calls ago"):
            call(5)
        for value in range(3):
            call(value)


def test_values_in_transit_are_compared_once_they_have_arrived_on_every_rank():
    ranks.run(2, comparing_late)
