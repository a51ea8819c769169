"""Steps of models at their real sizes, on null devices, without ever touching the memory of their weights."""

import contextlib
import dataclasses
import time
from unittest import mock

import torch
import transformers

import shardfx
from shardfx import compiling
from shardfx.runtime.model import shards
from tests.cuda.calls import logged

_LLAMA = {"num_key_value_heads": 8, "vocab_size": 128256}
MODELS = {
    "Llama-3-8B": ("Llama", _LLAMA | {"intermediate_size": 14336}),
    "Llama-3-70B": (
        "Llama",
        _LLAMA
        | {
            "hidden_size": 8192,
            "intermediate_size": 28672,
            "num_hidden_layers": 80,
            "num_attention_heads": 64,
        },
    ),
    "Qwen3-1.7B": (
        "Qwen3",
        {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28, "num_attention_heads": 16}
        | {"num_key_value_heads": 8, "tie_word_embeddings": True},
    ),
    "GPT-2-large": (
        "GPT2",
        {"n_embd": 1280, "n_layer": 36, "n_head": 20, "n_positions": 8192, "attn_pdrop": 0.0},
    ),
}


def on_meta(name, layers=None):
    family, sizes = MODELS[name]
    config = getattr(transformers, f"{family}Config")(**sizes, use_cache=False)
    config.num_hidden_layers = layers or config.num_hidden_layers
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).train()


def text(rows, length=8192):
    tokens = torch.zeros(rows, length, dtype=torch.long)
    return {"input_ids": tokens, "labels": tokens.clone()}


@contextlib.contextmanager
def on_a_large_host(real=compiling.hardware_at_hand):
    """Inside, `compile` finds 250 GB of host memory a rank, and does not fill the shards."""
    with (
        mock.patch.object(
            compiling, "hardware_at_hand", lambda it: dataclasses.replace(real(it), host_gb=250)
        ),
        mock.patch.object(shards, "_filled", lambda tensor, values: tensor),
    ):
        yield


def train(parameters, backward, steps=3):
    """Return the allocator's peaks, and the calls of the last step. AdamW steps what is on the device."""
    parameters = list(parameters)
    optimizer = torch.optim.AdamW([{"params": [it for it in parameters if it.is_cuda]}], fused=True)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    for _ in range(steps):
        with logged() as calls:
            backward()
        optimizer.step()
        for parameter in parameters:
            parameter.grad = None
    return {
        "allocated": torch.cuda.max_memory_allocated(),
        "reserved": torch.cuda.max_memory_reserved(),
        "copied": sum(it.nbytes for it in calls.of("copy") if it.name != "device to device"),
        "early waits": _early_waits(calls),
    }


def _early_waits(calls):
    last = max(at for at, call in enumerate(calls) if call.kind == "kernel")
    return sum(call.kind == "sync" for call in calls[:last])


def train_sharded(model, spec, batch, **options):
    began = time.process_time()
    with on_a_large_host():
        sharded = shardfx.compile(model, spec, example=batch, **options)
    seconds = time.process_time() - began
    sharded._shards.mark_filled(sharded._shards.unfilled())

    def backward():
        if options.get("autograd"):
            outputs = sharded(**batch)  # alive through backward, as plans assume
            outputs.loss.backward()
        else:
            sharded.forward_backward(**batch)

    return train(sharded.parameters(), backward) | {
        "planned": sharded.plan.needed_bytes(),
        "choices": [str(it) for it in (*sharded.plan.spec.recompute, *sharded.plan.spec.offload)],
        "compile seconds": seconds,
    }
