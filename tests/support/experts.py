"""Tiny mixtures of experts, and specs that split them."""

from collections import Counter

import torch

from shardfx.plans import Plan
from tests.support.models import build, decoder_sizes, pretrained_class, text
from tests.support.simulated import compile_call

_FAMILIES = {
    "mixtral": ("MixtralForCausalLM", {"intermediate_size": 40}),
    "qwen3_moe": (
        "Qwen3MoeForCausalLM",
        {"moe_intermediate_size": 16, "head_dim": 4, "norm_topk_prob": True},
    ),
    "deepseek_v3": (
        "DeepseekV3ForCausalLM",
        {"moe_intermediate_size": 16, "first_k_dense_replace": 0, "n_group": 1, "topk_group": 1}
        | {"num_key_value_heads": 6, "q_lora_rank": 8, "kv_lora_rank": 8, "v_head_dim": 4}
        | {"qk_rope_head_dim": 4, "qk_nope_head_dim": 4},
    ),
    "gpt_oss": (
        "GptOssForCausalLM",
        {"intermediate_size": 16, "head_dim": 4, "sliding_window": 4, "max_position_embeddings": 131072},
    ),
}
FAMILIES = list(_FAMILIES)

EP = "mesh ep=2\ninput ** (ep, ...)\nparam **.experts.* (ep, ...)\n"
METHODS = ("experts method=gather\n", "experts method=all_to_all\n")


def moe(family, *, batch=4, seq=7, experts=5, k=2, seed=0, **config):
    """`(model, example, None)`, with biases that are not zero."""
    name, sizes = _FAMILIES[family]
    routing = {"num_local_experts": experts, "num_experts_per_tok": k}
    sizes = decoder_sizes(0.0) | sizes | routing | config

    def make(batch, seq, dropout, config):
        model = pretrained_class(name, sizes)
        for key, parameter in model.named_parameters():
            if key.endswith("proj_bias"):
                torch.nn.init.normal_(parameter, std=0.1)
        return model, text(batch, seq), None

    return build(make, batch=batch, seq=seq, seed=seed)


def to_one_expert(model):
    """Every route goes to the last expert."""
    for name, module in model.named_modules():
        if name.endswith(("mlp.gate", "mlp.router")):
            module.register_forward_hook(
                lambda router, _, out: (*out[:2], out[2] * 0 + router.num_experts - 1)
            )
    return model


def tensor_parallel(family):
    """Experts over ep, and the hidden dim of each over tp."""
    layouts = {"gate_up_proj": "(ep, tp, _)", "down_proj": "(ep, _, tp)"}
    if family == "gpt_oss":
        layouts = {"gate_up_proj": "(ep, _, tp)", "down_proj": "(ep, tp, _)"}
        layouts |= {"gate_up_proj_bias": "(ep, tp)", "down_proj_bias": "(ep, _)"}
    params = "".join(f"param **.experts.{name} {layout}\n" for name, layout in layouts.items())
    return f"mesh ep=2 tp=2\ninput ** (ep, ...)\n{params}"


def activations_sent(run, rank=0):
    """How many collectives of each kind carry no parameter and no gradient of one."""
    return Counter(it.kind for it in run.plan.collectives(rank) if not it.params)


def share_of_flops(run, model, example):
    """The busiest rank's."""
    alone = Plan(compile_call(model, "mesh dp=1", example)[1]).flops()
    return max(map(run.plan.flops, range(run.partition.mesh.world_size))) / alone
