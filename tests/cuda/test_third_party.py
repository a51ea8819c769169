"""Libraries of Triton kernels launch in a steady step what they launch in eager PyTorch."""

import copy
import re
import sys
from collections import Counter

import pytest
import torch
import transformers
from triton.runtime import Autotuner

import shardfx
from tests.cuda.calls import logged
from tests.cuda.jobs import one_rank_of

FSDP = "mesh dp=2\ninput ** (dp, ...)\nfsdp dp"
SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}


def triton_launches(step):
    for _ in range(2):
        with logged() as calls:
            step()
    # torch's own kernels have C++ names.
    names = (call.name for call in calls.of("kernel"))
    return Counter(name for name in names if re.fullmatch(r"(?!_Z|memset)\w+", name))


def assert_same_launches(model, *words):
    tokens = torch.zeros(2, 16, dtype=torch.int64)
    batch = {"input_ids": tokens, "labels": tokens}
    with one_rank_of(2):
        sharded = shardfx.compile(copy.deepcopy(model), FSDP, per_rank=True, strict=True)
        ours = triton_launches(lambda: sharded.forward_backward(**batch))
        batch = {name: tensor.cuda() for name, tensor in batch.items()}
        model.cuda()
        eager = triton_launches(lambda: model(**batch).loss.backward())
    print(ours)
    assert ours == eager
    assert all(any(word in name for name in ours) for word in words), ours


def test_a_llama_with_ligers_kernels(monkeypatch):
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    # Liger replaces classes and functions of transformers, which other tests must get back.
    module = sys.modules[transformers.LlamaForCausalLM.__module__]
    for name in ("LlamaRMSNorm", "LlamaMLP", "apply_rotary_pos_emb"):
        monkeypatch.setattr(module, name, getattr(module, name))
    monkeypatch.setattr(module.LlamaForCausalLM, "forward", module.LlamaForCausalLM.forward)
    apply_liger_kernel_to_llama()
    # Its loss skips a kernel if the gradient equals 1. A null device would answer from stale memory.
    monkeypatch.setattr(torch, "equal", lambda left, right: not left.is_cuda and left.equal(right))
    config = transformers.LlamaConfig(**SIZES, num_hidden_layers=2, use_cache=False)
    words = (
        "rms_norm_forward",
        "rms_norm_backward",
        "swiglu_forward",
        "swiglu_backward",
        "rope",
        "cross_entropy",
        "element_mul",
    )
    assert_same_launches(transformers.LlamaForCausalLM(config), *words)


@pytest.mark.slow
def test_a_qwen3_5_with_fla(monkeypatch):
    pytest.importorskip("fla", reason="where it is installed, transformers uses it in every test")
    # Tuning would compile each kernel dozens of times.
    prune = Autotuner.prune_configs
    monkeypatch.setattr(Autotuner, "prune_configs", lambda self, kwargs: prune(self, kwargs)[:1])
    config = transformers.Qwen3_5TextConfig(
        **SIZES,
        num_hidden_layers=2,
        layer_types=["linear_attention", "full_attention"],
        num_key_value_heads=2,
        linear_num_key_heads=1,
        linear_num_value_heads=1,
        linear_key_head_dim=32,
        linear_value_head_dim=32,
        use_cache=False,
    )
    assert_same_launches(transformers.Qwen3_5ForCausalLM(config).bfloat16(), "chunk_fwd", "chunk_bwd")
