"""Random bits as a hash of a key and each element's global coordinates.

A rank computes only its shard, and gets the values that one process would. Each call has one key, from
`draw_key` or `call_key`, and `site_key` derives one from it for each random op of the model.
"""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from shardfx.compiler.errors import warn
from shardfx.compiler.ir.library import define


def _signed(value: int, bits: int) -> int:
    return (value + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


def _folded(x: Tensor, shift: int) -> Tensor:
    """`x ^ (x >> shift)` as if `x` were unsigned."""
    return x ^ ((x >> shift) & ((1 << 8 * x.element_size() - shift) - 1))


def _mix64(x: Tensor) -> Tensor:
    """SplitMix64's finalizer, a bijection."""
    x = _folded(x, 30) * _signed(0xBF58476D1CE4E5B9, 64)
    return _folded(_folded(x, 27) * _signed(0x94D049BB133111EB, 64), 31)


def key_tensor(key: int | None) -> Tensor:
    return torch.tensor(key or 0, dtype=torch.int64, device="cpu")


def _hashed(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little", signed=True)


def call_key(seed: int, step: int, data_shard: int = 0) -> Tensor:
    """The key of the `step`th call under an explicit seed."""
    return key_tensor(_hashed(f"{seed} {step}" + (f" {data_shard}" if data_shard else "")))


def draw_key(device: torch.device) -> int:
    """Take a call's key from torch's generator for `device`, without waiting for the device."""
    if device.type == "cpu":
        return int(torch.randint(2**63 - 1, (), device="cpu"))
    generator = torch.cuda.default_generators[device.index]
    offset = generator.get_offset()
    generator.set_offset(offset + 4)  # the least that Philox allows
    return _hashed(f"{generator.initial_seed()} {offset}")


def site_key(key: Tensor, site: int) -> Tensor:
    """Return the key for one site. XOR is enough: both are pseudo-random, and `random_bits` hashes it."""
    return key ^ site


def random_bits(key: Tensor, indices: Sequence[Tensor], extents: Sequence[int]) -> Tensor:
    """Uniform int32 values at the broadcast `indices` of a tensor of shape `extents`.

    Rows and columns are hashed apart and thoroughly, which is cheap because there are few of each. That
    leaves five passes over the full size to combine them. The high bits are the best.
    """
    row = column = torch.zeros_like(key)
    if indices:
        column = indices[-1]
    for dim, index in enumerate(indices[:-1]):
        row = row + index * math.prod(extents[dim + 1 : -1])
    # Columns count down from -1, so that none is hashed like a row.
    rows, columns = _mix64(row ^ key), _mix64(~column ^ key)
    bits = rows.to(torch.int32) ^ columns.to(torch.int32)
    bits *= _signed(0x7FEB352D, 32)
    bits.bitwise_xor_(bits >> 15)
    bits *= _signed(0x846CA68B, 32)
    # A second word of the row's hash keeps apart the rows whose first words collide.
    bits += (rows >> 32).to(torch.int32)
    return bits


@functools.cache
def _on_gpu(device: torch.device) -> Callable[..., Tensor]:
    """Return the Triton version of `random_bits`, or warn and return the plain one if it cannot be built."""
    try:
        from shardfx.compiler.ops import random_kernel

        zero = torch.zeros(1, dtype=torch.int64, device=device)
        random_kernel.random_bits(zero, [zero], [1])
    except Exception as error:  # Triton may be missing, or the C compiler or the headers that it needs
        message = f"Random ops will be slow on {device}, because Triton cannot build their kernel: {error}"
        warn(message)
        return random_bits
    return random_kernel.random_bits


def _random_bits(key: Tensor, indices: Sequence[Tensor], extents: Sequence[int]) -> Tensor:
    fused = (
        key.is_cuda
        and indices
        and all(
            index.is_cuda and index.dim() == len(indices) and 0 < index.numel() == index.shape[dim]
            for dim, index in enumerate(indices)
        )
    )
    return (_on_gpu(key.device) if fused else random_bits)(key, indices, extents)


def _random_bits_type(key: Tensor, indices: Sequence[Tensor], extents: Sequence[int]) -> Tensor:
    shape = torch.broadcast_shapes(*(index.shape for index in indices))
    return (indices[0] if indices else key).new_empty(shape, dtype=torch.int32)


SITE_KEY = define("site_key(Tensor key, int site) -> Tensor", site_key, site_key, [torch.Tag.pointwise])
RANDOM_BITS = define(
    "random_bits(Tensor key, Tensor[] indices, SymInt[] extents) -> Tensor",
    _random_bits,
    _random_bits_type,
    [torch.Tag.pointwise],
)
