"""More families than `models` has, and the usual tensor parallel spec of each."""

import torch
from torch import nn
from torch.nn import functional

from tests.support import models
from tests.support.models import (
    TOKENS,
    VOCABULARY,
    decoder_sizes,
    encoder_sizes,
    images,
    padded_labels,
    pretrained_class,
    text,
)

_BUILDERS = {}


def builder(function):
    _BUILDERS[function.__name__] = function
    return function


def build(name, **options):
    """`models.build`, for these families too."""
    return models.build(_BUILDERS.get(name, name), **options)


def _without(sizes, *names):
    return {name: size for name, size in sizes.items() if name not in names}


@builder
def gemma(batch, seq, dropout, config):
    sizes = decoder_sizes(dropout) | {"head_dim": 8, "sliding_window": 4, "query_pre_attn_scalar": 8}
    return pretrained_class("Gemma2ForCausalLM", sizes | config), text(batch, seq), None


@builder
def phi3(batch, seq, dropout, config):
    sizes = decoder_sizes(dropout) | {"num_key_value_heads": 6}
    return pretrained_class("Phi3ForCausalLM", sizes | config), text(batch, seq), None


@builder
def gpt_neox(batch, seq, dropout, config):
    sizes = _without(decoder_sizes(dropout), "num_key_value_heads") | {"num_attention_heads": 3}
    return pretrained_class("GPTNeoXForCausalLM", sizes | config), text(batch, seq), None


@builder
def opt(batch, seq, dropout, config):
    sizes = TOKENS | {"hidden_size": 24, "ffn_dim": 38, "num_hidden_layers": 2, "num_attention_heads": 3}
    sizes |= {"word_embed_proj_dim": 24, "max_position_embeddings": 64, "dropout": dropout, "init_std": 0.2}
    return pretrained_class("OPTForCausalLM", sizes | config), text(batch, seq, masked=True), None


@builder
def falcon(batch, seq, dropout, config):
    sizes = TOKENS | {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 6, "num_kv_heads": 2}
    sizes |= {"new_decoder_architecture": True, "attention_dropout": dropout, "initializer_range": 0.2}
    return pretrained_class("FalconForCausalLM", sizes | config), text(batch, seq), None


@builder
def bloom(batch, seq, dropout, config):
    sizes = TOKENS | {"hidden_size": 24, "n_layer": 2, "n_head": 3, "initializer_range": 0.2}
    return pretrained_class("BloomForCausalLM", sizes | config), text(batch, seq, masked=True), None


@builder
def bart(batch, seq, dropout, config):
    sizes = TOKENS | {"d_model": 24, "max_position_embeddings": 64, "dropout": dropout, "init_std": 0.2}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 3, f"{side}_ffn_dim": 38}
    example = text(batch, seq, masked=True) | {"labels": padded_labels(batch, seq - 1)}
    return pretrained_class("BartForConditionalGeneration", sizes | config), example, None


@builder
def clip(batch, seq, dropout, config):
    tower = _without(encoder_sizes(dropout), "hidden_dropout_prob", "attention_probs_dropout_prob")
    tower |= {"num_hidden_layers": 1}
    sizes = {"text_config": tower | TOKENS, "vision_config": tower | {"image_size": 12, "patch_size": 4}}
    example = {"input_ids": text(batch, seq)["input_ids"], "pixel_values": torch.randn(batch, 3, 12, 12)}
    model = pretrained_class("CLIPModel", sizes | {"projection_dim": 10} | config)
    return model, example | {"return_loss": True}, None


@builder
def swin(batch, seq, dropout, config):
    sizes = {"image_size": 16, "patch_size": 2, "embed_dim": 12, "depths": [2, 1], "num_heads": [3, 3]}
    sizes |= {"window_size": 4, "drop_path_rate": dropout, "num_labels": 7, "initializer_range": 0.2}
    return pretrained_class("SwinForImageClassification", sizes | config), images(batch, 16), None


@builder
def convnext(batch, seq, dropout, config):
    sizes = {"num_stages": 2, "hidden_sizes": [6, 10], "depths": [1, 1], "layer_scale_init_value": 0.5}
    sizes |= {"drop_path_rate": dropout, "num_labels": 7, "initializer_range": 0.2}
    return pretrained_class("ConvNextForImageClassification", sizes | config), images(batch, 16), None


@builder
def wav2vec2(batch, seq, dropout, config):
    sizes = _without(encoder_sizes(dropout), "hidden_dropout_prob", "attention_probs_dropout_prob")
    sizes |= dict.fromkeys(("hidden_dropout", "attention_dropout", "activation_dropout"), dropout)
    sizes |= {"conv_dim": [6, 6], "conv_stride": [3, 2], "conv_kernel": [5, 3], "classifier_proj_size": 10}
    sizes |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 3, "num_labels": 7}
    sizes |= {"layerdrop": 0.0, "apply_spec_augment": False}
    example = {"input_values": torch.randn(batch, 8 * seq), "labels": torch.randint(7, (batch,))}
    return pretrained_class("Wav2Vec2ForSequenceClassification", sizes | config), example, None


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, 10), nn.Linear(14, VOCABULARY)
        self.cells = kind(10, 14, batch_first=True)

    def forward(self, input_ids, labels):
        states, _ = self.cells(self.embed(input_ids))
        return functional.cross_entropy(self.head(states).mT, labels, label_smoothing=0.1)


@builder
def lstm(batch, seq, dropout, config):
    return Recurrent(nn.LSTM), text(batch, seq), None


@builder
def gru(batch, seq, dropout, config):
    return Recurrent(nn.GRU), text(batch, seq), None


def _megatron(columns, rows):
    return f"param **.{{{columns}}}.weight (tp, _)\nparam **.{{{rows}}}.weight (_, tp)"


_LLAMA = _megatron("q_proj,k_proj,v_proj,gate_proj,up_proj", "o_proj,down_proj")
_FAIRSEQ = _megatron("q_proj,k_proj,v_proj,fc1", "out_proj,fc2")
_NEOX = _megatron("query_key_value,dense_h_to_4h", "dense,dense_4h_to_h")
_VIT = _megatron("q_proj,k_proj,v_proj,fc1", "o_proj,fc2")

TENSOR_PARALLEL = {
    "gpt2": "param **.{c_attn,c_fc}.weight (_, tp)\nparam **.c_proj.weight (tp, _)",
    "llama": _LLAMA,
    "qwen3": _LLAMA,
    "gemma": _LLAMA,
    "mixtral": _megatron("q_proj,k_proj,v_proj", "o_proj"),
    "lora": _megatron("base,up,k_proj,gate_proj,up_proj", "o_proj,down_proj"),
    "phi3": _megatron("qkv_proj,gate_up_proj", "o_proj,down_proj"),
    "gpt_neox": _NEOX,
    "falcon": _NEOX,
    "bloom": _NEOX,
    "opt": _FAIRSEQ,
    "bart": _FAIRSEQ,
    "whisper": _FAIRSEQ,
    "clip": _FAIRSEQ,
    "t5": _megatron("q,k,v,wi", "o,wo"),
    "bert": "param **.{query,key,value}.weight (tp, _)\n"
    "param **.intermediate.dense.weight (tp, _)\nparam **.output.dense.weight (_, tp)",
    "vit": _VIT,
    "swin": _VIT,
    "wav2vec2": _megatron("q_proj,k_proj,v_proj,intermediate_dense", "out_proj,output_dense"),
    "convnext": _megatron("pwconv1", "pwconv2"),
    "resnet": "param **.layer.0.convolution.weight (tp, ...)\n"
    "param **.layer.1.convolution.weight (_, tp, ...)",
    "transformer": "param **.in_proj_weight (tp, _)\n" + _megatron("linear1", "out_proj,linear2"),
    "lstm": "param {embed,head}.weight (tp, _)",
    "gru": "param {embed,head}.weight (tp, _)",
    "mlp": _megatron("up", "down"),
}
