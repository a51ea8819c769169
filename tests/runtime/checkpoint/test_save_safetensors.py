"""What `save_safetensors` writes is what the libraries write themselves, and load."""

import json
import weakref

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

import shardfx
from shardfx.runtime.checkpoint.pretrained import save as exporting
from tests.support import ranks
from tests.support.models import build
from tests.support.training import FSDP, FSDP_TP, PIPELINE, Run, assert_same, disk_full_after, refusal


def stored(folder):
    return {key: it for file in folder.glob("*.safetensors") for key, it in load_file(file).items()}


def export(name, spec, path, **options):
    model, example, _ = build(name, seed=1)
    sharded = shardfx.compile(model, spec, example=example if "pipeline" in spec else None)
    shardfx.save_safetensors(path, sharded, **options)


@pytest.mark.parametrize(("size", "spec"), [(4, FSDP_TP), (3, PIPELINE)])
def test_a_plain_model_is_written_as_its_state_dict(size, spec, tmp_path):
    ranks.run(size, export, "mlp", spec, tmp_path / "new" / "folder")
    assert_same(load_file(tmp_path / "new/folder/model.safetensors"), build("mlp", seed=1)[0].state_dict())


@pytest.mark.parametrize("name", ["gpt2", "t5", "vit", "resnet", "mixtral"])
def test_a_transformers_model_has_the_tensors_and_config_that_save_pretrained_writes(name, tmp_path):
    ranks.run(2, export, name, FSDP, tmp_path / "ours", max_file_bytes=8000)
    model = build(name, seed=1)[0]
    model.save_pretrained(tmp_path / "theirs")
    assert_same(stored(tmp_path / "ours"), stored(tmp_path / "theirs"))
    ours, theirs = (json.loads((tmp_path / it / "config.json").read_text()) for it in ("ours", "theirs"))
    assert ours == theirs and len(list((tmp_path / "ours").glob("*.safetensors"))) > 1
    assert_same(type(model).from_pretrained(tmp_path / "ours").state_dict(), model.state_dict())


def denoiser():
    from diffusers import DiTTransformer2DModel

    torch.manual_seed(0)
    return DiTTransformer2DModel(num_attention_heads=2, attention_head_dim=4, num_layers=1, sample_size=4)


def export_denoiser(path):
    shardfx.save_safetensors(path, shardfx.compile(denoiser(), FSDP), max_file_bytes=20_000)


@pytest.mark.slow
def test_diffusers_loads_its_model(tmp_path):
    kind = pytest.importorskip("diffusers").DiTTransformer2DModel
    ranks.run(2, export_denoiser, tmp_path)
    assert_same(kind.from_pretrained(tmp_path).state_dict(), denoiser().state_dict())


def with_odd_tensors(path):
    model = nn.Sequential(nn.Linear(3, 5, dtype=torch.bfloat16), nn.BatchNorm1d(5), nn.Linear(3, 5))
    model.scale, model.tied = nn.Parameter(torch.tensor(1.5)), model[2].weight
    model.register_buffer("mask", torch.tensor([[True, False, True]]).expand(3, 3))
    model.register_buffer("nothing", torch.ones(0, 2))
    sharded = shardfx.compile(model, FSDP)
    shardfx.save_safetensors(path, sharded)
    return sharded.full_state_dict()


def test_mixed_dtypes_ties_and_empty_tensors_are_written(tmp_path):
    expected = ranks.run(2, with_odd_tensors, tmp_path)[0]
    assert_same(stored(tmp_path), expected)


def most_held_at_once(path):
    gather, alive, counts = exporting.gather_on_rank_0, weakref.WeakValueDictionary(), []

    def counting(shards, entry):
        alive[entry.name] = whole = gather(shards, entry)
        counts.append(sum(not it.is_meta for it in alive.values()))
        return whole

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(exporting, "gather_on_rank_0", counting)
        shardfx.save_safetensors(path, Run(FSDP).sharded)
    return max(counts)


def test_rank_0_holds_one_full_tensor_at_a_time_and_the_others_none(tmp_path):
    assert ranks.run(2, most_held_at_once, tmp_path) == [1, 0]


def over_earlier_weights(path):
    for seed, limit in enumerate((10**6, 1000, 2000, 10**6)):
        run = Run(FSDP, seed=seed)
        shardfx.save_safetensors(path, run.sharded, max_file_bytes=limit)
        assert_same(stored(path), run.weights())
    with disk_full_after(3000):
        for target in (path, path / "new"):
            assert "File too large" in refusal(shardfx.save_safetensors, target, Run(FSDP).sharded)
    dist.barrier()
    assert_same(stored(path), run.weights())
    return sorted(file.name for file in path.iterdir())


def test_earlier_weights_are_replaced_whole_or_not_at_all(tmp_path):
    (tmp_path / "tokenizer.json").touch()
    assert ranks.run(2, over_earlier_weights, tmp_path)[0] == ["model.safetensors", "tokenizer.json"]


def adapted(kind):
    import peft

    model = build("llama", seed=1)[0]
    torch.manual_seed(0)
    lora = {"r": 2, "init_lora_weights": False, "target_modules": ["q_proj", "up_proj"]}
    if kind == "add_adapter":
        model.add_adapter(peft.LoraConfig(**lora))
        return model
    config = {
        "lora": peft.LoraConfig(**lora, modules_to_save=["norm"]),
        "embeddings": peft.LoraConfig(**lora | {"target_modules": ["embed_tokens"]}),
        "prompt": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    }
    return peft.get_peft_model(model, config[kind])


def export_adapters(kinds, folder):
    for kind in kinds:
        sharded = shardfx.compile(adapted(kind), FSDP)
        shardfx.save_safetensors(folder / kind, sharded)
        assert sharded.full_state_dict().keys() == sharded.state_dict().keys()


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_of_a_peft_model_the_adapter_is_written_as_peft_does(tmp_path):
    peft, kinds = pytest.importorskip("peft"), ["lora", "embeddings", "prompt", "add_adapter"]
    ranks.run(2, export_adapters, kinds, tmp_path)
    for kind in kinds:
        adapted(kind).save_pretrained(tmp_path / "theirs" / kind)
        assert_same(stored(tmp_path / kind), stored(tmp_path / "theirs" / kind))
    loaded = peft.PeftModel.from_pretrained(build("llama", seed=1)[0], tmp_path / "lora")
    assert_same(loaded.state_dict(), adapted("lora").state_dict())
