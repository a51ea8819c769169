"""A base model's folder and an adapter's folder both load into a PEFT model."""

import re
import warnings

import pytest
import torch

import shardfx
from shardfx.runtime.checkpoint.pretrained.publish import Staging
from shardfx.runtime.checkpoint.storage import locate
from tests.support import ranks
from tests.support.models import build
from tests.support.scripts import ROOT
from tests.support.training import FSDP, assert_same, refusal

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")


def adapted(kind, seed, **changes):
    model = build("mixtral" if kind == "experts" else "llama", seed=seed)[0]
    lora = {"r": 2, "init_lora_weights": False, "target_modules": ["q_proj", "o_proj"]} | changes
    if kind == "add_adapter":
        model.add_adapter(peft.LoraConfig(**lora))
        return model
    configs = {
        "experts": peft.LoraConfig(**lora),
        "dora and a head": peft.LoraConfig(**lora, use_dora=True, modules_to_save=["norm"]),
        "embeddings": peft.LoraConfig(**lora | {"target_modules": ["embed_tokens"]}),
        "prompt": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    }
    return peft.get_peft_model(model, configs[kind])


def base_and_adapter(kinds, folder):
    states = {}
    for kind in kinds:
        for order in (["base", "adapter"], ["adapter", "base"]):
            sharded = shardfx.compile(adapted(kind, seed=2), FSDP)
            with warnings.catch_warnings(action="error", category=shardfx.ShardfxWarning):
                left = [set(shardfx.load_safetensors(folder / kind / name, sharded)) for name in order]
            assert not set.intersection(*left)
            states[kind, order[0]] = sharded.full_state_dict()
    other = shardfx.compile(adapted("add_adapter", seed=2, lora_alpha=3), FSDP)
    adapter, plain = folder / "add_adapter" / "adapter", shardfx.compile(build("llama")[0], FSDP)
    assert "lora_alpha is 8 there, and 3 in" in refusal(shardfx.load_safetensors, adapter, other)
    assert "is a PEFT adapter, and the model has none" in refusal(shardfx.load_safetensors, adapter, plain)
    return states


def test_a_base_folder_and_an_adapter_folder_load_in_either_order(tmp_path):
    trained = {
        kind: adapted(kind, seed=1)
        for kind in ("dora and a head", "add_adapter", "embeddings", "prompt", "experts")
    }
    for kind, model in trained.items():
        build("mixtral" if kind == "experts" else "llama", seed=1)[0].save_pretrained(
            tmp_path / kind / "base"
        )
        for name, parameter in model.named_parameters():
            parameter.data += "default" in name
        model.save_pretrained(tmp_path / kind / "adapter", safe_serialization=kind != "embeddings")
    for (kind, _), state in ranks.run(2, base_and_adapter, list(trained), tmp_path)[1].items():
        assert_same(state, trained[kind].state_dict())


def follow_the_docs(folder):
    import transformers

    section = (ROOT / "docs/pretrained.md").read_text().partition("## Adapters")[2]
    names = {"shardfx": shardfx, "peft": peft, "folder": folder, "spec": FSDP}
    names |= {
        "AutoConfig": transformers.AutoConfig,
        "AutoModelForCausalLM": transformers.AutoModelForCausalLM,
    }
    exec(re.findall(r"```python\n(.*?)```", section, re.DOTALL)[0], names)
    return names["sharded"](input_ids=build("llama", seed=1)[1]["input_ids"], use_cache=False).logits


def test_the_recipe_for_new_adapters_starts_from_the_base_models_outputs(tmp_path):
    base, batch, _ = build("llama", seed=1)
    base.save_pretrained(tmp_path)
    torch.testing.assert_close(ranks.run(2, follow_the_docs, tmp_path)[1], base(batch["input_ids"]).logits)


def export_named_adapter(folder):
    config = peft.LoraConfig(r=2, init_lora_weights=False, target_modules=["q_proj"])
    model = peft.get_peft_model(build("llama")[0], config, adapter_name="style")
    model.save_pretrained(folder / f"expected {torch.distributed.get_rank()}")
    shardfx.save_safetensors(folder / "exported", shardfx.compile(model, FSDP))


def test_an_adapter_with_a_name_of_its_own_is_exported_to_its_subfolder(tmp_path):
    ranks.run(2, export_named_adapter, tmp_path)
    exported, expected = (tmp_path / name for name in ("exported", "expected 0"))
    assert {file.name for file in exported.iterdir()} == {file.name for file in expected.iterdir()}
    assert_same(*(peft.load_peft_weights(str(folder / "style"), "cpu") for folder in (exported, expected)))


def test_an_adapter_in_a_subfolder_never_has_the_config_of_another_export(tmp_path):
    config, weights = "style/adapter_config.json", "style/adapter_model.safetensors"

    def check():
        if (tmp_path / config).exists():
            assert (tmp_path / config).read_bytes() == (tmp_path / weights).read_bytes()

    for contents, progress in ((b'{"r": 2}', lambda: None), (b'{"r": 4}', check)):
        staging = Staging(locate(tmp_path), "adapter_model", progress)
        staging.add({config: contents, weights: contents})
        staging.publish()
        assert (tmp_path / config).read_bytes() == contents
