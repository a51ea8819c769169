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
_FIELDS |= dict.fromkeys(("text_hidden_size", "projection_dim", "projection_hidden_size"), 32)
_FIELDS |= {"image_grid_pinpoints": [[64, 64]], "patch_to_query_dict": {4: 4}}
_FEATURE_LAYERS = ("vision_feature_layer", "vision_feature_layers")
_TOKENS_AN_IMAGE = (4, 16, 1, 17, 64, 5, 0, 6, 10, 36)


def build(kind: str, name: str) -> Subject:
    """No processor is at hand, so this tries the usual forms of input until the images reach the loss."""
    transformers.logging.set_verbosity_error()
    model_class = getattr(transformers, name)
    config = tiny_config(model_class.config_class, CHANGES.get(kind, {}), _adjusted)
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


def _adjusted(fields: dict[str, Any]) -> dict[str, Any]:
    """Shrink the fields that only these models have. Configs check them against each other when made."""
    changes = {
        name: value for name, value in _FIELDS.items() if isinstance(fields.get(name, ""), type(value) | None)
    }
    changes |= {
        name: [-1] * len(fields[name])
        for name in _FEATURE_LAYERS
        if isinstance(fields.get(name), list | tuple)
    }
    if isinstance(fields.get("image_size"), list | tuple):
        changes["image_size"] = [56, 56]
    if "rope_theta" in (rope := fields.get("rope_parameters") or {}) and "vocab_size" in fields:
        width = fields.get("head_dim") or fields["hidden_size"] // fields["num_attention_heads"]
        pairs = (fields.get("qk_rope_head_dim") or int(width * rope.get("partial_rotary_factor", 1))) // 2
        changes["rope_parameters"] = rope | {
            "mrope_section": [pairs // 3, pairs // 3, pairs - 2 * (pairs // 3)]
        }
    return changes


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
    """Yield two images in each usual form, with the other inputs that the model's signature names."""
    vision = getattr(config, "vision_config", None) or config
    size, patch = getattr(vision, "image_size", None) or 64, getattr(vision, "patch_size", 16)
    sides = tuple(size) if isinstance(size, list | tuple) else (size, size)
    others = {
        "image_grid_thw": [1, 4, 4],
        "image_merge_sizes": 2,
        "image_sizes": sides,
        "spatial_shapes": [4, 4],
        "qformer_input_ids": [5, 6, 7],
    }
    given = {name: torch.tensor([value] * 2) for name, value in others.items() if name in names}
    shapes = [(2, *tiles, 3, *sides) for tiles in ((), (1,), (2,))]
    if "spatial_shapes" in names:
        shapes, given["pixel_attention_mask"] = [(2, 16, 3 * patch**2)], torch.ones(2, 16, dtype=torch.long)
    if "image_grid_thw" in names:
        shapes = [(32, 3 * frames * patch**2) for frames in (1, 2)] + [(32, 3, patch, patch), *shapes]
    for shape in shapes:
        yield {
            "pixel_values": torch.randn(shape),
            **{key: given[key] for key in given.keys() - {"image_sizes"}},
        }
        if "image_sizes" in given:
            yield {"pixel_values": torch.randn(shape), **given}
