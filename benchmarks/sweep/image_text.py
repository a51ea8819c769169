"""transformers' image-text-to-text models. The first rank has two images, and the second has only text."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from benchmarks.sweep.judge import Subject
from benchmarks.sweep.special_sizes import CHANGES
from benchmarks.sweep.tiny_configs import VOCABULARY, tiny_config, tiny_model

_IMAGE = VOCABULARY - 1
_FIELDS = {"depth": 2, "out_hidden_size": 32, "mm_tokens_per_image": 4, "num_position_embeddings": 16}
_FIELDS |= {"deepstack_visual_indexes": [0], "fullatt_block_indexes": [1], "projector_hidden_size": 32}
_FIELDS |= {"image_token_id": _IMAGE, "image_token_index": _IMAGE, "vision_start_token_id": _IMAGE - 2}
_FIELDS |= {"video_token_id": _IMAGE - 1, "video_token_index": _IMAGE - 1, "vision_end_token_id": _IMAGE - 3}
_TOKENS_AN_IMAGE = (4, 16, 1, 17, 64, 5, 0)


def build(kind: str, name: str) -> Subject:
    """No processor is at hand, so this tries the usual forms of input until the images reach the loss."""
    transformers.logging.set_verbosity_error()
    model_class = getattr(transformers, name)
    config = tiny_config(model_class.config_class, CHANGES.get(kind, {}))
    _shrink(config)
    model = tiny_model(model_class, config)
    names, failure = inspect.signature(model.forward).parameters, None
    for images, count in itertools.product(_images(config, names), _TOKENS_AN_IMAGE):
        example, pixels = _text(count, names), images["pixel_values"].clone().requires_grad_()
        try:
            torch.autograd.grad(model(**example, **images | {"pixel_values": pixels}).loss, pixels)
        except Exception as error:
            failure = failure or error
            continue
        other = {key: tensor[:1, 1:] for key, tensor in _text(0, names).items()}
        try:
            model(**other)
        except Exception:  # it cannot do without images
            other = _text(count, names) | images | {"pixel_values": images["pixel_values"].flip(-1)}
        return Subject(model, example | images, other=other)
    raise ValueError("no usual form of images fits") from failure


def _shrink(config: Any) -> None:
    for field, value in _FIELDS.items():
        if isinstance(vars(config).get(field, ""), type(value) | None):
            setattr(config, field, value)
    rope = getattr(config, "rope_parameters", None)
    if rope and "rope_theta" in rope and hasattr(config, "vocab_size"):
        width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        pairs = int(width * rope.get("partial_rotary_factor", 1)) // 2
        rope["mrope_section"] = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]
    for inner in filter(None, (getattr(config, name, None) for name in config.sub_configs)):
        _shrink(inner)


def _text(image_tokens: int, names: Any) -> dict[str, torch.Tensor]:
    ids = torch.randint(4, VOCABULARY - 8, (2, image_tokens + 7))
    ids[:, 1 : 1 + image_tokens] = _IMAGE
    is_image = ids == _IMAGE
    example = {
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids),
        "labels": ids.masked_fill(is_image, -100),
    }
    return example | {
        name: is_image.long() for name in ("token_type_ids", "mm_token_type_ids") if name in names
    }


def _images(config: Any, names: Any) -> Iterator[dict[str, torch.Tensor]]:
    vision = getattr(config, "vision_config", config)
    if "image_grid_thw" in names:
        width = 3 * getattr(vision, "temporal_patch_size", 1) * vision.patch_size**2
        yield {"pixel_values": torch.randn(32, width), "image_grid_thw": torch.tensor([[1, 4, 4]] * 2)}
    size = getattr(vision, "image_size", None) or 64
    sides = tuple(size) if isinstance(size, list | tuple) else (size, size)
    for extra in [{}] + [{"image_sizes": torch.tensor([sides] * 2)}] * ("image_sizes" in names):
        yield {"pixel_values": torch.randn(2, 3, *sides), **extra}
        yield {"pixel_values": torch.randn(2, 1, 3, *sides), **extra}
