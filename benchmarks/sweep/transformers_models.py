"""transformers' language, vision and audio models: one for each model type in the library's own tables."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from benchmarks.sweep import image_text
from benchmarks.sweep.judge import ROWS, Builder, Subject
from benchmarks.sweep.special_sizes import CHANGES
from benchmarks.sweep.tiny_configs import VOCABULARY, tiny_config, tiny_model

_TOKENS = 8


def language() -> dict[str, Builder]:
    return _builders(_text, "CAUSAL_LM", "MASKED_LM", "SEQ_TO_SEQ_CAUSAL_LM")


def vision() -> dict[str, Builder]:
    return _builders(_images, "IMAGE_CLASSIFICATION", without="input_ids")


def audio() -> dict[str, Builder]:
    return _builders(_sound, "AUDIO_CLASSIFICATION", "CTC", "SPEECH_SEQ_2_SEQ", without="input_ids")


def multimodal() -> dict[str, Builder]:
    return {
        kind: functools.partial(image_text.build, kind, name if isinstance(name, str) else name[0])
        for kind, name in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.items()
    }


def _builders(inputs: Callable[[Any], dict[str, Any]], *tasks: str, without: str = "") -> dict[str, Builder]:
    """A model type with several of the tasks gets the last. None is taken that has the input `without`."""
    classes = {
        kind: name if isinstance(name, str) else name[0]
        for task in tasks
        for kind, name in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").items()
    }
    return {
        kind: functools.partial(_build, kind, name, inputs)
        for kind, name in classes.items()
        if not without or without not in _arguments(getattr(transformers, name))
    }


def _arguments(model: Any) -> list[str]:
    return [name for name in inspect.signature(model.forward).parameters if name != "self"]


def _build(kind: str, name: str, inputs: Callable[[Any], dict[str, Any]]) -> Subject:
    transformers.logging.set_verbosity_error()
    model_class = getattr(transformers, name)
    model = tiny_model(model_class, tiny_config(model_class.config_class, CHANGES.get(kind, {})))
    return Subject(model, inputs(model))


def _ids(length: int) -> torch.Tensor:
    return torch.randint(4, VOCABULARY - 1, (ROWS, length))


def _text(model: Any) -> dict[str, Any]:
    """The last row is padded."""
    ids, mask = _ids(_TOKENS), torch.ones(ROWS, _TOKENS, dtype=torch.long)
    mask[-1, -2:] = 0
    example = {"input_ids": ids, "labels": ids.masked_fill(mask == 0, -100)}
    if "attention_mask" in _arguments(model):
        example["attention_mask"] = mask
    return example


def _images(model: Any) -> dict[str, Any]:
    config = getattr(model.config, "vision_config", model.config)
    size = getattr(config, "image_size", None) or 32
    sides = size if isinstance(size, list | tuple) else (size, size)
    return {_arguments(model)[0]: torch.randn(ROWS, 3, *sides), "labels": torch.arange(ROWS) % 2}


def _sound(model: Any) -> dict[str, Any]:
    config = getattr(model.config, "encoder_config", model.config)
    names = ("num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim")
    bins = next((getattr(config, name) for name in names if hasattr(config, name)), None)
    if (_arguments(model)[0] == "input_values" and hasattr(config, "conv_dim")) or bins is None:
        shape: tuple[int, ...] = (4000,)
    elif hasattr(config, "max_source_positions") and hasattr(config, "num_mel_bins"):
        shape = (bins, 2 * config.max_source_positions)
    else:
        shape = (getattr(config, "max_length", None) or 64, bins)
    classifies = type(model).__name__.endswith("Classification")
    labels = torch.arange(ROWS) % 2 if classifies else torch.randint(4, 30, (ROWS, 3))
    example = {_arguments(model)[0]: torch.randn(ROWS, *shape), "labels": labels}
    if bins is not None and "ForCTC" in type(model).__name__:
        example["attention_mask"] = torch.ones(ROWS, shape[0], dtype=torch.long)
    return example
