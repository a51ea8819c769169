"""Shrinks a transformers config by the names of its fields. Dropout and layerdrop stay as they are."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import torch

VOCABULARY = 96
_MOST_PARAMETERS = 30_000_000

_SIZES = {
    VOCABULARY: "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size vocab_size_per_layer_input "
    "entity_vocab_size pronunciation_vocab_size shape_vocab_size true_vocab_size "
    "encoder_hash_byte_group_vocab unpadded_vocab_size t2u_vocab_size",
    64: "max_position_embeddings n_positions max_seq_len max_target_positions image_size "
    "max_2d_position_embeddings max_encoder_position_embeddings max_decoder_position_embeddings",
    48: "intermediate_size ffn_dim d_ff n_inner d_inner dff encoder_ffn_dim decoder_ffn_dim ffn_hidden_size "
    "intermediate_size_mlp dense_intermediate_size feed_forward_size mlp_dim hidden_dim ffn_dim_size "
    "prefix_dense_intermediate_size mlp_only_intermediate_size shared_experts_intermediate_size "
    "speech_encoder_intermediate_size",
    32: "hidden_size d_model n_embd embed_dim emb_dim dim embedding_size word_embed_proj_dim lru_width "
    "attention_hidden_size d_embed input_embedding_size output_embedding_size output_hidden_size "
    "embedding_dim pooler_hidden_size cross_attention_hidden_size hidden_size_global "
    "d_latents audio_hidden_size downsample_hidden_size",
    16: "head_dim d_kv d_head kv_channels attention_head_dim moe_intermediate_size shared_intermediate_size "
    "shared_expert_intermediate_size moe_shared_expert_intermediate_size expert_ffn_hidden_size q_lora_rank "
    "kv_lora_rank o_lora_rank v_head_dim global_head_dim swa_head_dim swa_v_head_dim index_head_dim "
    "linear_key_head_dim linear_value_head_dim linear_head_dim hidden_size_per_layer_input entity_emb_size "
    "classifier_proj_size proj_codevector_dim codevector_dim projection_dim projection_size",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim state_size mamba_d_state ssm_state_size chunk_size "
    "mamba_chunk_size time_step_rank mamba_dt_rank num_conv_pos_embeddings laurel_rank adapter_rank "
    "index_topk num_latents mamba_head_dim attention_head_size",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num sliding_window "
    "mamba_n_heads mamba_num_heads attention_window attention_chunk_size attention_window_size",
    2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_encoder_layers "
    "num_decoder_layers num_blocks num_attention_heads n_head n_heads num_heads encoder_attention_heads "
    "decoder_attention_heads num_encoder_attention_heads num_decoder_attention_heads num_key_value_heads "
    "num_kv_heads encoder_num_attention_heads decoder_num_attention_heads encoder_num_hidden_layers "
    "decoder_num_hidden_layers encoder_num_key_value_heads decoder_num_key_value_heads "
    "swa_num_attention_heads "
    "swa_num_key_value_heads num_global_key_value_heads linear_num_key_heads linear_num_value_heads "
    "linear_num_heads index_n_heads num_experts_per_tok num_experts_per_token moe_k moe_topk top_k_experts "
    "num_conv_pos_embedding_groups o_groups index_num_heads num_self_attends_per_block "
    "speech_encoder_layers speech_encoder_attention_heads",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers",
    0: "num_kv_shared_layers",
}
_TINY = {name: size for size, names in _SIZES.items() for name in names.split()}
_LAYER_COUNTS = ("num_hidden_layers", "num_layers", "n_layer")
_BLOCK_COUNTS = ("depths", "depth", "num_block_repeats", "num_layers_per_block")
_WIDTHS = ("conv_dim", "tdnn_dim", "hidden_sizes", "embed_dim")
_HEADS = ("num_heads", "num_attention_heads")
# SpecAugment draws from numpy inside `forward`, which is refused. It would hide all else about such a model.
_OFF = ("use_cache", "apply_spec_augment")
# These have no default in some configs, and their models need one.
_NEEDED = {"vocab_size", "num_key_value_heads", "n_routed_experts", "num_experts_per_tok"}


def tiny_config(
    kind: Any,
    changes: dict[str, Any],
    adjust: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
    default: Any = None,
) -> Any:
    """`changes` are for what the names of the fields do not tell. Those of a nested config are a dict.

    `adjust` takes the fields of each config, nested ones too, and returns more changes.
    """
    default = default or kind()
    default.allow_global_per_layer_attribute_access = True
    fields = {
        field.name: getattr(default, field.name, None) for field in dataclasses.fields(kind) if field.init
    }
    layers = next((fields[name] for name in _LAYER_COUNTS if isinstance(fields.get(name), int)), None)
    # Lists with an entry for each layer keep one layer of each kind.
    by_layer = {
        name: value
        for name, value in fields.items()
        if _is_list(value) and len(value) == layers and layers > 2
    }
    by_layer = {name: value for name, value in by_layer.items() if name not in _BLOCK_COUNTS}
    kept = _one_of_each_kind(list(by_layer.values()))
    tiny: dict[str, Any] = {}
    for name, value in fields.items():
        if name in kind.sub_configs and value is not None:
            tiny[name] = tiny_config(type(value), changes.get(name, {}), adjust, value)
        elif name in by_layer:
            tiny[name] = [_TINY.get(name, value[at]) for at in kept]
        elif name in _LAYER_COUNTS and by_layer:
            tiny[name] = len(kept)
        elif name in _TINY and type(value) is int:
            tiny[name] = min(value, _TINY[name]) if value > 0 else value
        elif name in _NEEDED and value is None:
            tiny[name] = _TINY[name]
        elif name.endswith(("_token_id", "_token_index")) and type(value) is int and value >= VOCABULARY:
            tiny[name] = 1 if name.startswith(("pad", "bos", "eos", "decoder")) else VOCABULARY - 1
        elif name in _BLOCK_COUNTS and _is_list(value):
            tiny[name] = [1] * len(value)
        elif name in _WIDTHS and _is_list(value):
            tiny[name] = [32] * len(value)
        elif name in _HEADS and _is_list(value):
            tiny[name] = [2] * len(value)
        elif name in _OFF:
            tiny[name] = False
        elif name in ("pad_token_id", "decoder_start_token_id") and value is None:
            tiny[name] = 0
    if default.is_encoder_decoder and not hasattr(default, "decoder_start_token_id"):
        tiny["decoder_start_token_id"] = 0
    tiny |= adjust(fields | tiny) if adjust else {}
    own = {name: value for name, value in changes.items() if name not in kind.sub_configs}
    return kind(**copy.deepcopy(tiny | own))


def tiny_model(model_class: Any, config: Any) -> Any:
    with torch.device("meta"):
        sizes = {name: parameter.numel() for name, parameter in model_class(config).named_parameters()}
    if sum(sizes.values()) > _MOST_PARAMETERS:
        raise ValueError(f"it is not tiny: {max(sizes, key=sizes.__getitem__)} is its largest parameter")
    return model_class(config)


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)


def _one_of_each_kind(lists: list[Any]) -> list[int]:
    """The fewest layers, but two at least, in which every value of every list occurs. Four at most."""
    seen: set[tuple[int, str]] = set()
    kept = []
    for at, row in enumerate(zip(*lists, strict=True)):
        if not seen >= (kinds := {(column, str(value)) for column, value in enumerate(row)}):
            seen |= kinds
            kept.append(at)
    return kept[:4] if len(kept) > 1 else [0, 1]
