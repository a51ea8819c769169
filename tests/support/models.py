"""Tiny models of many families. `build(name)` gives `(model, example kwargs, loss or None)`.

Models are in train mode without dropout, unless `dropout` is given. Biases and norm weights are random,
labels are padded unevenly, and sizes differ from each other and mostly do not divide by 2 or 4.
"""

import torch
from torch import nn
from torch.nn import functional

BUILDERS = {}
VOCABULARY = 53


def builder(function):
    BUILDERS[function.__name__] = function
    return function


def build(name, *, batch=5, seq=7, dropout=0.0, seed=0, **config):
    """`name` may also be a builder. `config` overrides sizes, under the constructor's names for them."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model, example, loss = BUILDERS.get(name, name)(batch, seq, dropout, config)
        with torch.no_grad():
            for parameter in model.parameters():
                if parameter.dim() < 2:
                    parameter.add_(torch.randn_like(parameter) * 0.1)
    return model.train(), example, loss


def padded_labels(batch, seq):
    """Each row has another count of labels."""
    labels = torch.randint(3, VOCABULARY, (batch, seq))
    for row in range(batch):
        labels[row, max(2, seq - row % seq) :] = -100
    return labels


def text(batch, seq, masked=False):
    example = {"input_ids": torch.randint(3, VOCABULARY, (batch, seq)), "labels": padded_labels(batch, seq)}
    if masked:
        example["attention_mask"] = (example["labels"] != -100).long()
    return example


def pretrained_class(name, config):
    import transformers

    kind = getattr(transformers, name)
    return kind(kind.config_class(**config))


TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}


def decoder_sizes(dropout):
    return TOKENS | {
        "hidden_size": 24,
        "intermediate_size": 38,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "max_position_embeddings": 64,
        "attention_dropout": dropout,
        "initializer_range": 0.2,
    }


@builder
def gpt2(batch, seq, dropout, config):
    sizes = TOKENS | {"n_embd": 24, "n_layer": 2, "n_head": 3, "n_positions": 64, "initializer_range": 0.2}
    sizes |= dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    return pretrained_class("GPT2LMHeadModel", sizes | config), text(batch, seq), None


@builder
def llama(batch, seq, dropout, config):
    sizes = decoder_sizes(dropout) | {"attention_bias": True, "mlp_bias": True}
    return pretrained_class("LlamaForCausalLM", sizes | config), text(batch, seq), None


@builder
def qwen3(batch, seq, dropout, config):
    sizes = decoder_sizes(dropout) | {"head_dim": 8, "tie_word_embeddings": True}
    return pretrained_class("Qwen3ForCausalLM", sizes | config), text(batch, seq, masked=True), None


@builder
def mixtral(batch, seq, dropout, config):
    sizes = decoder_sizes(dropout) | {"intermediate_size": 40, "num_local_experts": 3}
    sizes |= {"output_router_logits": True, "experts_implementation": "grouped_mm"}
    return pretrained_class("MixtralForCausalLM", sizes | config), text(batch, seq), None


def encoder_sizes(dropout):
    return {
        "hidden_size": 24,
        "intermediate_size": 38,
        "num_hidden_layers": 2,
        "num_attention_heads": 3,
        "hidden_dropout_prob": dropout,
        "attention_probs_dropout_prob": dropout,
        "initializer_range": 0.2,
    }


@builder
def bert(batch, seq, dropout, config):
    sizes = TOKENS | encoder_sizes(dropout) | {"max_position_embeddings": 64}
    return pretrained_class("BertForMaskedLM", sizes | config), text(batch, seq, masked=True), None


@builder
def t5(batch, seq, dropout, config):
    sizes = TOKENS | {"d_model": 20, "d_kv": 8, "d_ff": 38, "num_layers": 2, "num_heads": 3}
    sizes |= {"dropout_rate": dropout, "decoder_start_token_id": 0}
    example = text(batch, seq, masked=True) | {"labels": padded_labels(batch, seq - 1)}
    return pretrained_class("T5ForConditionalGeneration", sizes | config), example, None


def images(batch, size):
    return {"pixel_values": torch.randn(batch, 3, size, size), "labels": torch.randint(7, (batch,))}


@builder
def vit(batch, seq, dropout, config):
    sizes = encoder_sizes(dropout) | {"image_size": 12, "patch_size": 3, "num_labels": 7}
    return pretrained_class("ViTForImageClassification", sizes | config), images(batch, 12), None


@builder
def resnet(batch, seq, dropout, config):
    sizes = {"embedding_size": 6, "hidden_sizes": [10, 14], "depths": [1, 1], "layer_type": "basic"}
    model = pretrained_class("ResNetForImageClassification", sizes | {"num_labels": 7} | config)
    return model, images(batch, 18), None


@builder
def whisper(batch, seq, dropout, config):
    sizes = TOKENS | {"d_model": 24, "num_mel_bins": 10, "max_source_positions": 9, "init_std": 0.2}
    sizes |= {"max_target_positions": 64, "decoder_start_token_id": 1, "begin_suppress_tokens": None}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 2, f"{side}_attention_heads": 3, f"{side}_ffn_dim": 38}
    model = pretrained_class("WhisperForConditionalGeneration", sizes | {"dropout": dropout} | config)
    return model, {"input_features": torch.randn(batch, 10, 18), "labels": padded_labels(batch, seq)}, None


def transformer_loss(model, src, tgt, labels):
    mask = nn.Transformer.generate_square_subsequent_mask(tgt.shape[1], device=tgt.device)
    return functional.cross_entropy(model(src, tgt, tgt_mask=mask).flatten(0, 1), labels.flatten())


@builder
def transformer(batch, seq, dropout, config):
    sizes = {"d_model": 24, "nhead": 3, "num_encoder_layers": 2, "num_decoder_layers": 2}
    sizes |= {"dim_feedforward": 38, "dropout": dropout, "batch_first": True} | config
    width, labels = sizes["d_model"], padded_labels(batch, seq)
    example = {"src": torch.randn(batch, seq + 2, width), "tgt": torch.randn(batch, seq, width)}
    return (
        nn.Transformer(**sizes),
        example | {"labels": labels.where(labels < 0, labels % width)},
        transformer_loss,
    )


class Adapter(nn.Module):
    """A low-rank update beside a frozen layer."""

    def __init__(self, base, dropout, rank=3):
        super().__init__()
        self.base, self.dropout = base, nn.Dropout(dropout)
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(self.dropout(x))) * 0.5


@builder
def lora(batch, seq, dropout, config):
    model, example, loss = llama(batch, seq, 0.0, config)
    for layer in model.requires_grad_(False).model.layers:
        attention = layer.self_attn
        attention.q_proj, attention.v_proj = (
            Adapter(x, dropout) for x in (attention.q_proj, attention.v_proj)
        )
    return model, example, loss


class Block(nn.Module):
    def __init__(self, width, hidden, dropout):
        super().__init__()
        self.norm, self.dropout = nn.LayerNorm(width), nn.Dropout(dropout)
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x):
        return x + self.dropout(self.down(functional.gelu(self.up(self.norm(x)))))


class Mlp(nn.Module):
    """A language model without attention, which needs no transformers and compiles quickest."""

    def __init__(self, dropout=0.0, width=10, hidden=18, depth=2):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, width)
        self.layers = nn.ModuleList(Block(width, hidden, dropout) for _ in range(depth))
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, input_ids, labels):
        x = self.embed(input_ids)
        for layer in self.layers:
            x = layer(x)
        return functional.cross_entropy(self.head(x).flatten(0, 1), labels.flatten())


@builder
def mlp(batch, seq, dropout, config):
    return Mlp(dropout, **config), text(batch, seq), None
