"""diffusers' denoisers and autoencoders that people train, each with a squared error as its loss."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import diffusers
import torch

from benchmarks.sweep.judge import ROWS, Builder, Subject

_WIDTHS = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4}
_UNET = _WIDTHS | {"in_channels": 4, "out_channels": 4, "sample_size": 8}
_CROSS = {"cross_attention_dim": 12, "attention_head_dim": 4}
_DOWN = {"down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D")}
_UP = {"up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D")}
_VAE = _WIDTHS | {
    "down_block_types": ("DownEncoderBlock2D",) * 2,
    "up_block_types": ("UpDecoderBlock2D",) * 2,
}
_DIT = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 8, "in_channels": 4}
_JOINT = {"joint_attention_dim": 12, "pooled_projection_dim": 6}

_IMAGE, _VIDEO, _TEXT = (4, 8, 8), (4, 2, 8, 8), {"encoder_hidden_states": (5, 12)}
_POOLED = _TEXT | {"pooled_projections": (6,)}

# For each class: its arguments, and the shape of a row of each input. A shape of () stands for an integer.
_MODELS: dict[str, tuple[dict[str, Any], dict[str, tuple[int, ...]]]] = {
    "UNet2DModel": (
        _UNET
        | {
            "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
            "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
        },
        {"sample": _IMAGE, "timestep": ()},
    ),
    "UNet2DConditionModel": (_UNET | _CROSS | _DOWN | _UP, {"sample": _IMAGE, "timestep": ()} | _TEXT),
    "ControlNetModel": (
        _WIDTHS | _CROSS | _DOWN | {"conditioning_embedding_out_channels": (4, 8)},
        {"sample": _IMAGE, "timestep": (), "controlnet_cond": (3, 16, 16)} | _TEXT,
    ),
    "AutoencoderKL": (_VAE, {"sample": (3, 8, 8)}),
    "VQModel": (_VAE | {"num_vq_embeddings": 8}, {"sample": (3, 8, 8)}),
    "DiTTransformer2DModel": (
        _DIT | {"sample_size": 8, "num_embeds_ada_norm": 10},
        {"hidden_states": _IMAGE, "timestep": (), "class_labels": ()},
    ),
    "PixArtTransformer2DModel": (
        _DIT | {"sample_size": 8, "cross_attention_dim": 16, "caption_channels": 12},
        {"hidden_states": _IMAGE, "timestep": ()} | _TEXT,
    ),
    "SanaTransformer2DModel": (
        _DIT
        | {"sample_size": 8, "cross_attention_dim": 16, "caption_channels": 12}
        | {"num_cross_attention_heads": 2, "cross_attention_head_dim": 8},
        {"hidden_states": _IMAGE, "timestep": ()} | _TEXT,
    ),
    "SD3Transformer2DModel": (
        _DIT | _JOINT | {"sample_size": 8, "caption_projection_dim": 16, "pos_embed_max_size": 8},
        {"hidden_states": _IMAGE, "timestep": ()} | _POOLED,
    ),
    "FluxTransformer2DModel": (
        _DIT | _JOINT | {"num_layers": 1, "num_single_layers": 1, "axes_dims_rope": (2, 2, 4)},
        {"hidden_states": (6, 4), "timestep": ()} | _POOLED,
    ),
    "AuraFlowTransformer2DModel": (
        {"num_attention_heads": 2, "attention_head_dim": 8, "num_mmdit_layers": 1, "num_single_dit_layers": 1}
        | {
            "sample_size": 8,
            "joint_attention_dim": 12,
            "caption_projection_dim": 16,
            "pos_embed_max_size": 64,
        },
        {"hidden_states": _IMAGE, "timestep": ()} | _TEXT,
    ),
    "CogVideoXTransformer3DModel": (
        _DIT
        | {"time_embed_dim": 8, "text_embed_dim": 12, "max_text_seq_length": 5}
        | {"sample_width": 8, "sample_height": 8, "sample_frames": 5},
        {"hidden_states": (2, 4, 8, 8), "timestep": ()} | _TEXT,
    ),
    "WanTransformer3DModel": (
        _DIT
        | {"attention_head_dim": 12, "text_dim": 12, "freq_dim": 8, "ffn_dim": 16, "rope_max_seq_len": 8},
        {"hidden_states": _VIDEO, "timestep": ()} | _TEXT,
    ),
}
# Inputs that are the same for all rows, or are no tensors.
_FIXED: dict[str, Callable[[], dict[str, Any]]] = {
    "AutoencoderKL": lambda: {"sample_posterior": True},
    "FluxTransformer2DModel": lambda: {
        "img_ids": torch.arange(18.0).view(6, 3),
        "txt_ids": torch.zeros(5, 3),
    },
}


def diffusion() -> dict[str, Builder]:
    return {name: functools.partial(_build, name) for name in _MODELS}


def _build(name: str) -> Subject:
    arguments, shapes = _MODELS[name]
    example = {key: torch.randn(ROWS, *row) if row else torch.arange(ROWS) for key, row in shapes.items()}
    fixed = _FIXED.get(name, dict)()

    def loss(model: Any, **inputs: Any) -> torch.Tensor:
        parts = [
            part for part in model(**inputs, **fixed, return_dict=False) if isinstance(part, torch.Tensor)
        ]
        return torch.stack([(part - 1).square().mean() for part in parts]).sum()

    return Subject(getattr(diffusers, name)(**arguments), example, loss)
