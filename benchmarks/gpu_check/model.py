"""A small decoder in plain torch, with a choice of masks and of a dense or routed feed-forward layer."""

from __future__ import annotations

import math

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

VOCABULARY, WIDTH, HEADS = 211, 64, 4
LENGTH = 160  # more than one block of an attention kernel
MASKS = ("causal", "window", "padding", "documents", "learned bias")
_EXPERTS, _ROUTES = 8, 2


class Experts(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up = nn.Parameter(torch.randn(_EXPERTS, WIDTH, 96) / 8)
        self.down = nn.Parameter(torch.randn(_EXPERTS, 96, WIDTH) / 8)
        self.grouped = True  # the reference runs every expert on every token instead

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        if self.grouped:
            sorted_ids, order = ids.flatten().sort()
            offsets = torch.histc(sorted_ids.float(), _EXPERTS, 0, _EXPERTS - 1).cumsum(0, dtype=torch.int32)
            hidden = functional.gelu(functional.grouped_mm(x[order // _ROUTES], self.up, offs=offsets))
            routed = functional.grouped_mm(hidden, self.down, offs=offsets)[order.argsort()]
            routed = routed.unflatten(0, (-1, _ROUTES))
        else:
            routed = (
                (functional.gelu(x @ self.up) @ self.down).transpose(0, 1).take_along_dim(ids[..., None], 1)
            )
        return (routed * weights[..., None]).sum(1)


class Block(nn.Module):
    def __init__(self, dropout: float, routed: bool) -> None:
        super().__init__()
        self.dropout, self.routed = dropout, routed
        self.norm, self.qkv = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        if routed:
            self.router, self.experts = nn.Linear(WIDTH, _EXPERTS), Experts()
        else:
            self.up, self.down = nn.Linear(WIDTH, 101), nn.Linear(101, WIDTH)

    def forward(self, x: Tensor, tokens: Tensor, mask: Tensor | None) -> Tensor:
        heads = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(*heads, mask, self.dropout, is_causal=mask is None)
        mixed = mixed.transpose(1, 2).flatten(2)
        if not self.routed:
            return x + self.down(functional.gelu(self.up(mixed)))
        # A token decides its experts, so that rounding cannot change a route. The last expert gets no tokens.
        favoured = (tokens.flatten()[:, None] + torch.arange(_EXPERTS, device=x.device)) % (_EXPERTS - 1)
        favoured = (favoured < _ROUTES) & (torch.arange(_EXPERTS, device=x.device) < _EXPERTS - 1)
        rows = mixed.flatten(0, 1)
        weights, ids = self.router(rows).where(favoured, -math.inf).softmax(-1).topk(_ROUTES)
        return x + self.experts(rows, ids, weights).view_as(x)


class Decoder(nn.Module):
    def __init__(self, mask: str = "causal", dropout: float = 0.0, routed: bool = False) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.mask, self.embed = mask, nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block(dropout, routed) for _ in range(max(2, dist.get_world_size())))
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.bias = nn.Parameter(torch.randn(1, HEADS, LENGTH, LENGTH)) if mask == "learned bias" else None

    def forward(self, tokens: Tensor, documents: Tensor) -> Tensor:
        x, mask = self.embed(tokens), self._mask(documents)
        for block in self.blocks:
            x = block(x, tokens, mask)
        return self.head(x)

    def _mask(self, documents: Tensor) -> Tensor | None:
        """The masks for padding take each row's first document as padding, whose queries then see no key."""
        if self.mask == "causal":
            return None
        positions = torch.arange(documents.shape[1], device=documents.device)
        causal = positions[:, None] >= positions
        if self.mask == "window":
            return causal & (positions[:, None] - positions < 40)
        if self.mask == "documents":
            return causal & (documents[:, None, :, None] == documents[:, None, None])
        padding = causal & (documents > 0)[:, None, None]
        return padding if self.mask == "padding" else self.bias.where(padding, -math.inf)


def criterion(logits: Tensor, tokens: Tensor) -> Tensor:
    """The label of a token is a fixed function of it, so that the loss can fall quickly."""
    return functional.cross_entropy(logits.flatten(0, 1).float(), (3 * tokens.flatten() + 1) % VOCABULARY)


def loss(model: nn.Module, tokens: Tensor, documents: Tensor) -> Tensor:
    return criterion(model(tokens, documents), tokens)


def batch(step: int, device: torch.device | str = "cpu") -> tuple[Tensor, Tensor]:
    """Return tokens and their documents' numbers. The ranks cannot split the rows evenly."""
    generator, shape = torch.Generator().manual_seed(step), (4 * dist.get_world_size() + 1, LENGTH)
    tokens = torch.randint(VOCABULARY, shape, generator=generator)
    documents = (torch.rand(shape, generator=generator) < 1 / 30).cumsum(1)
    return tokens.to(device), documents.to(device)
