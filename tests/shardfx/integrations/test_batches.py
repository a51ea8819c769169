"""Looking at a trainer's batches changes nothing that it trains on."""

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from shardfx.integrations.batches import HostCopies, peek


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        yield from self.items


@pytest.mark.parametrize("source", [list, iter, lambda items: (item for item in items)])
def test_a_stream_gives_each_item_once_after_a_peek(source):
    stream = Stream(source(range(7)))
    loader = DataLoader(stream, batch_size=2)
    assert peek(lambda: next(iter(loader)), [stream]).tolist() == [0, 1]
    assert torch.cat(list(loader)).tolist() == list(range(7))
    assert type(stream) is Stream


def test_a_stream_of_text_loses_no_batch_either():
    stream = Stream(iter("abcde"))
    loader = DataLoader(stream, batch_size=2)
    assert peek(lambda: next(iter(loader)), [stream]) == ["a", "b"]
    assert list(loader) == [["a", "b"], ["c", "d"], ["e"]]


def test_only_unchanged_integer_tensors_are_taken_from_the_host():
    before = {"mask": torch.ones(2, dtype=torch.long), "labels": torch.arange(2), "pixels": torch.ones(2)}
    moved, copies = {name: tensor.to("meta") for name, tensor in before.items()}, HostCopies()
    copies.remember(before, moved)
    moved["labels"].add_(1)
    given = copies.substitute(moved)
    assert given["mask"] is before["mask"]
    assert given["labels"] is moved["labels"] and given["pixels"] is moved["pixels"]
