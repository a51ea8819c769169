"""What some transformers configs need beyond `tiny_config` to make a model that runs in plain PyTorch."""

from __future__ import annotations

from typing import Any

_GEMMA4 = {"global_head_dim": 16}
_QWEN4 = {
    **{"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 4},
    **{"indexer_compress_ratio": 2, "hc_lowrank": 8},
}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_HYBRID = {"mamba_d_head": 16}

CHANGES: dict[str, dict[str, Any]] = {
    "bamba": _HYBRID | {"attn_layer_indices": [1]},
    "bit": {"num_groups": 2},
    "cohere_asr_v2": {"alignment_head_config": {"word_timestamp_layer": 1}},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE}},
    "cvt": {"depth": [1, 2, 3]},
    "data2vec-audio": {"mask_time_prob": 0.0},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "donut-swin": {"window_size": 2},
    "dots1": {"n_shared_experts": 1},
    "dots3_note": {"text_config": {"per_layer_config": {}}},
    "dots3_note_text": {"per_layer_config": {}},
    "efficientnet": {"width_coefficient": 0.1, "depth_coefficient": 1.0, "hidden_dim": 128},
    "esmc": {"vocab_size": 96},
    "falcon_h1": _HYBRID | {"mamba_d_ssm": 64},
    "gemma4": {"text_config": _GEMMA4},
    "gemma4_text": _GEMMA4,
    "gemma4_unified": {"text_config": _GEMMA4},
    "gemma4_unified_text": _GEMMA4,
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granite_speech5_ctc": {"encoder_config": {"context_size": 8}},
    "granitemoehybrid": _HYBRID | {"layer_types": ["linear_attention", "full_attention"]},
    "hgnet_v2": {"hidden_sizes": [256, 512, 1024, 2048]},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16, "num_experts": 4, "moe_topk": 2},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_attention_heads": 4},
    "ministral": {"head_dim": 16},
    "mobilenet_v1": {"depth_multiplier": 0.25},
    "mobilevitv2": {"width_multiplier": 0.25},
    "perceiver": {"max_position_embeddings": 8},
    "qwen2_5_omni_thinker": {"vision_start_token_id": 93},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 93},
    "qwen4_exp": _QWEN4,
    "qwen4_exp_text": _QWEN4,
    "reformer": {"axial_pos_shape": (2, 4), "axial_pos_embds_dim": (16, 16), "attn_layers": ["local", "lsh"]},
    "roc_bert": {"shape_embed_dim": 8, "pronunciation_embed_dim": 8},
    "swin": {"window_size": 2},
    "tapas": {"type_vocab_sizes": [3] * 7},
    "textnet": {"hidden_sizes": [64, 64, 128, 256, 512], "image_size": [32, 32]},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "attention_hidden_size": 64,
        "attention_head_dim": 32,
        "num_hidden_layers": 3,
        "layers_block_type": ["hybrid", "linear_attention", "hybrid"],
    },
}
