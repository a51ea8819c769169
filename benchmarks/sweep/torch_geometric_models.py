"""PyTorch Geometric's graph classifiers. Each rank has other numbers of graphs, nodes and edges."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import nn
from torch_geometric import nn as geometric

from benchmarks.sweep.judge import Builder, Subject


class Classifier(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.network, self.head = getattr(geometric, name)(8, 16, num_layers=2), nn.Linear(16, 3)

    def forward(self, x: Any, edge_index: Any, batch: Any, labels: Any) -> torch.Tensor:
        pooled = geometric.global_mean_pool(self.network(x, edge_index), batch)
        return nn.functional.cross_entropy(self.head(pooled), labels)


def graphs() -> dict[str, Builder]:
    return {name: functools.partial(_build, name) for name in ("GCN", "GAT", "GraphSAGE", "GIN", "EdgeCNN")}


def _build(name: str) -> Subject:
    return Subject(Classifier(name), _batch(3), lambda model, **inputs: model(**inputs), _batch(2))


def _batch(count: int) -> dict[str, Any]:
    edges = torch.cat([torch.randint(5, (2, 9 + graph)) + 5 * graph for graph in range(count)], 1)
    batch = torch.arange(count).repeat_interleave(5)
    return {
        "x": torch.randn(5 * count, 8),
        "edge_index": edges,
        "batch": batch,
        "labels": torch.arange(count),
    }
