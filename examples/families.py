"""A small model of each family, with a batch of random data. Each has a spec of the same name beside it.

A function gives `(model, batch)`, or `(model, batch, loss)`, which is also what the command line takes:

    shardfx plan examples/families.py:llama examples/llama.shard --world-size 4
"""

import torch
import transformers as hf
from torch import nn
from torch.nn import functional

ROWS, TOKENS, VOCABULARY, CLASSES = 8, 16, 256, 10
WORDS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LAYERS = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = WORDS | LAYERS | {"num_key_value_heads": 2}


def tokens():
    """Rows of different lengths, padded with 0."""
    lengths = torch.randint(TOKENS // 4, TOKENS + 1, (ROWS, 1))
    return torch.randint(3, VOCABULARY, (ROWS, TOKENS)).where(torch.arange(TOKENS) < lengths, 0)


def text():
    ids = tokens()
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.where(ids != 0, -100)}


def images():
    return {"pixel_values": torch.randn(ROWS, 3, 32, 32), "labels": torch.randint(CLASSES, (ROWS,))}


def gpt2():
    return hf.GPT2LMHeadModel(hf.GPT2Config(**WORDS, n_embd=64, n_layer=2, n_head=4)), text()


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER)), text()


def qwen3():
    return hf.Qwen3ForCausalLM(hf.Qwen3Config(**DECODER, head_dim=16, tie_word_embeddings=True)), text()


def mixtral():
    config = hf.MixtralConfig(**DECODER, num_local_experts=4, output_router_logits=True)
    return hf.MixtralForCausalLM(config), text()


def bert():
    batch, masked = text(), torch.rand(ROWS, TOKENS) < 0.15
    batch["input_ids"][masked], batch["labels"][~masked] = 1, -100
    return hf.BertForMaskedLM(hf.BertConfig(**WORDS, **LAYERS)), batch


def t5():
    sizes = {"d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 2, "num_heads": 4}
    return hf.T5ForConditionalGeneration(hf.T5Config(**WORDS, **sizes, decoder_start_token_id=0)), text()


def vit():
    config = hf.ViTConfig(**LAYERS, image_size=32, patch_size=8, num_labels=CLASSES)
    return hf.ViTForImageClassification(config), images()


def resnet():
    sizes = {"embedding_size": 16, "hidden_sizes": [16, 32], "depths": [1, 1], "layer_type": "basic"}
    return hf.ResNetForImageClassification(hf.ResNetConfig(**sizes, num_labels=CLASSES)), images()


def whisper():
    sizes = {"d_model": 64, "num_mel_bins": 16, "max_source_positions": 20}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 2, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 128}
    config = hf.WhisperConfig(**WORDS, **sizes, decoder_start_token_id=1, begin_suppress_tokens=None)
    batch = {"input_features": torch.randn(ROWS, 16, 40), "labels": text()["labels"]}
    return hf.WhisperForConditionalGeneration(config), batch


class LoRA(nn.Module):
    """A trainable low-rank update beside a linear layer."""

    def __init__(self, base, rank=4):
        super().__init__()
        self.base = base
        self.a = nn.Linear(base.in_features, rank, bias=False)
        self.b = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.b.weight)

    def forward(self, x):
        return self.base(x) + self.b(self.a(x))


def lora():
    model, batch = llama()
    model.requires_grad_(False)
    for layer in model.model.layers:
        layer.self_attn.q_proj = LoRA(layer.self_attn.q_proj)
        layer.self_attn.v_proj = LoRA(layer.self_attn.v_proj)
    return model, batch


def transformer():
    """torch's own, which computes no loss. So the loss is a function, which is compiled with the model."""

    def loss(model, source, target):
        mask = nn.Transformer.generate_square_subsequent_mask(target.shape[1] - 1, device=target.device)
        return functional.mse_loss(model(source, target[:, :-1], tgt_mask=mask), target[:, 1:])

    model = nn.Transformer(64, 4, 2, 2, dim_feedforward=128, batch_first=True)
    return model, {"source": torch.randn(ROWS, TOKENS, 64), "target": torch.randn(ROWS, TOKENS, 64)}, loss


ALL = [gpt2, llama, qwen3, mixtral, bert, t5, vit, resnet, whisper, lora, transformer]
