"""Safetensors files and Hugging Face folders, as they really come."""

import re
import sys
import warnings
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import shardfx
from shardfx.runtime.checkpoint.pretrained.matching import match_prefix
from shardfx.runtime.checkpoint.storage import LocalPath
from tests.support import ranks
from tests.support.models import build
from tests.support.training import ALONE, FSDP, FSDP_TP, PIPELINE, assert_same, refusal


def loaded(name, spec, path):
    with shardfx.empty_weights():
        model, example, _ = build(name)
    sharded = shardfx.compile(model, spec, example=example if "pipeline" in spec else None)
    with warnings.catch_warnings(action="error", category=shardfx.ShardfxWarning):
        assert shardfx.load_safetensors(path, sharded) == []
    return sharded.full_state_dict()


@pytest.mark.parametrize(("size", "spec"), [(4, FSDP_TP), (3, PIPELINE)])
def test_a_file_of_another_dtype_loads_under_any_spec(size, spec, tmp_path):
    state = {name: value.bfloat16() for name, value in build("mlp")[0].state_dict().items()}
    save_file(state, tmp_path / "weights.safetensors")
    found = ranks.run(size, loaded, "mlp", spec, tmp_path / "weights.safetensors")[-1]
    assert_same(found, {name: value.float() for name, value in state.items()})


@pytest.mark.parametrize("name", ["qwen3", "bert", "t5", "vit", "resnet", "mixtral"])
def test_an_indexed_folder_loads_with_its_ties_old_names_and_unfused_experts(name, tmp_path):
    model = build(name, seed=1)[0]
    model.save_pretrained(tmp_path, max_shard_size="8KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    assert_same(ranks.run(2, loaded, name, FSDP, tmp_path)[1], model.state_dict())


def test_a_missing_prefix_and_extra_buffers_do_not_matter(tmp_path):
    model = build("gpt2", seed=1)[0]
    save_file(
        model.transformer.state_dict() | {"h.0.attn.bias": torch.ones(4)}, tmp_path / "model.safetensors"
    )
    assert_same(ranks.run(3, loaded, "gpt2", FSDP, tmp_path)[2], model.state_dict())


def shallow_loads(folder):
    deep, messages = build("gpt2", n_layer=3)[0], []
    for saved, loading in ((deep.transformer, lambda model: model), (deep, lambda model: model.transformer)):
        saved.save_pretrained(folder)
        sharded = shardfx.compile(loading(build("gpt2", n_layer=1)[0]), ALONE)
        messages.append(refusal(shardfx.load_safetensors, folder, sharded))
    return messages


def test_layers_beyond_the_models_are_refused_whichever_side_has_the_prefix(tmp_path):
    for message in ranks.run(1, shallow_loads, tmp_path)[0]:
        assert re.search(r"the model lacks:\n  (transformer\.)?h\.1\.", message)


def wrapper_and_optional_buffer(folder):
    import transformers

    def wrapper(seed):
        return shardfx.compile(
            nn.ModuleDict({"lm": build("llama", seed=seed)[0], "norm": nn.LayerNorm(3)}), ALONE
        )

    shardfx.save_safetensors(folder / "wrapper", saved := wrapper(0))
    shardfx.load_safetensors(folder / "wrapper", other := wrapper(1))
    assert_same(other.full_state_dict(), saved.full_state_dict())
    config = transformers.BartConfig(vocab_size=8, d_model=16, encoder_layers=0, decoder_layers=0)
    transformers.BartModel(config).save_pretrained(folder / "bart")
    with pytest.warns(shardfx.ShardfxWarning, match="keep their values:\n  final_logits_bias"):
        shardfx.load_safetensors(
            folder / "bart", shardfx.compile(transformers.BartForConditionalGeneration(config), ALONE)
        )


def test_a_wrappers_own_names_and_an_optional_buffer_load(tmp_path):
    ranks.run(1, wrapper_and_optional_buffer, tmp_path)


def test_nor_does_an_extra_prefix(tmp_path):
    state = build("mlp")[0].state_dict()
    stored = {f"body.{name}": value for name, value in state.items()}
    save_file(stored, tmp_path / "model.safetensors")
    assert_same(ranks.run(2, loaded, "mlp", FSDP, tmp_path)[1], state)


@pytest.mark.parametrize(
    ("given", "wanted", "expected"),
    [
        ("a.w b.w", "body.a.w body.b.w head.w", "body.a.w body.b.w"),
        ("body.a.w body.b.w head.w", "a.w b.w", "a.w b.w head.w"),
        ("a.w head.w", "x.y.a.w head.w", "x.y.a.w head.w"),
        ("w", "w child.w", "w"),
        ("a.w", "student.a.w teacher.a.w", "a.w"),
    ],
)
def test_one_prefix_is_added_or_removed_unless_that_is_a_guess(given, wanted, expected):
    assert list(match_prefix(given.split(), wanted.split()).values()) == expected.split()


def refused(path, name="mlp", tie=False):
    model = build(name)[0]
    if tie:
        model.head.weight = model.embed.weight
    sharded = shardfx.compile(model, FSDP)
    before = sharded.full_state_dict()
    message = refusal(shardfx.load_safetensors, path, sharded)
    assert_same(sharded.full_state_dict(), before)
    return message


def test_all_that_does_not_fit_is_listed_and_nothing_is_loaded(tmp_path):
    state = build("mlp", seed=1)[0].state_dict()
    state["head.offset"], state["layers.0.up.bias"] = state.pop("head.bias"), torch.ones(3)
    state["layers.1.up.weight"] = state["layers.1.up.weight"].to(torch.int8)
    save_file(state, tmp_path / "model.safetensors")
    for message in ranks.run(2, refused, tmp_path, tie=True):
        assert "The files lack:\n  head.bias" in message and "the model lacks:\n  head.offset" in message
        assert "layers.0.up.bias has shape [3] in the files, and [18] in the model" in message
        assert "layers.1.up.weight is torch.int8 in the files" in message
        assert "embed.weight and head.weight differ in the files" in message


def test_a_missing_expert_is_named_by_the_tensor_that_needs_it(tmp_path):
    build("mixtral")[0].save_pretrained(tmp_path / "whole")
    state = load_file(tmp_path / "whole" / "model.safetensors")
    del state["model.layers.1.block_sparse_moe.experts.2.w1.weight"]
    save_file(state, tmp_path / "model.safetensors")
    assert "model.layers.1.mlp.experts.gate_up_proj" in ranks.run(2, refused, tmp_path, "mixtral")[1]


def test_bad_files_are_named(tmp_path):
    def message(path=tmp_path):
        return ranks.run(2, refused, path)[1]

    assert "There is no file or folder" in message(tmp_path / "absent")
    assert "has no .safetensors file" in message()
    for name in "ab":
        save_file(build("mlp")[0].state_dict(), tmp_path / f"{name}.safetensors")
    assert "several sets of weights: a.safetensors, b.safetensors" in message()
    index = tmp_path / "model.safetensors.index.json"
    index.write_text('{"weight_map": {"x": "a.safetensors", "y": "gone.safetensors"}}')
    assert re.search("Cannot read .*gone.safetensors", message())
    index.write_text('{"weight_')
    assert "not valid JSON" in message()
    (tmp_path / "config.json").write_text('["transformers_weights"]')
    assert "config.json does not hold a JSON object" in message()
    (tmp_path / "a.safetensors").write_bytes((tmp_path / "a.safetensors").read_bytes()[:-1])
    assert re.search("Cannot read .*a.safetensors", message(tmp_path / "a.safetensors"))


def with_a_new_head(path):
    with shardfx.empty_weights():
        model = build("mlp")[0]
    sharded = shardfx.compile(model, FSDP)
    missing = shardfx.load_safetensors(path, sharded, strict=False)
    assert "no values yet: head.weight, head.bias" in refusal(sharded.full_state_dict)
    sharded.init_weights(lambda module: module.reset_parameters() if module is model.head else None)
    return missing, sharded.full_state_dict()


def test_without_strict_a_new_head_is_left_to_init_weights(tmp_path):
    body = {name: value for name, value in build("mlp")[0].state_dict().items() if "head" not in name}
    save_file(body, tmp_path / "model.safetensors")
    missing, state = ranks.run(2, with_a_new_head, tmp_path)[1]
    assert missing == ["head.weight", "head.bias"]
    assert_same({name: state[name] for name in body}, body)


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner


def with_leftovers(folder):
    def load(state, model=None, **options):
        save_file(state, file := folder / "model.safetensors")
        model = model or nn.ModuleDict(
            {"layers": nn.Sequential(nn.Linear(2, 2, bias=False), nn.LayerNorm(2))}
        )
        shardfx.load_safetensors(file, shardfx.compile(model, ALONE), **options)
        return model

    state = {
        "layers.0.weight": torch.eye(2),
        "layers.1.weight": torch.ones(2),
        "layers.1.bias": torch.ones(2),
    }
    for name in ("layers.0.bias", "layers.0.weight_scale", "layers.0.lora_A.weight", "layers.2.weight"):
        assert f"the model lacks:\n  {name}\n" in refusal(load, state | {name: torch.ones(2)})
        with pytest.warns(shardfx.ShardfxWarning, match=f"were not loaded.*\n  {name}\n"):
            load(state | {name: torch.ones(2)}, strict=False)
    with pytest.warns(shardfx.ShardfxWarning, match="were not loaded.*\n  head.weight\n"):
        load(state | {"head.weight": torch.ones(2)})
    assert "The files lack:\n  running_mean" in refusal(
        load, dict(nn.BatchNorm1d(2).named_parameters()), nn.BatchNorm1d(2)
    )

    def wrapped(wrap):
        return nn.ModuleDict({"layers": nn.Sequential(wrap(nn.Linear(2, 2, bias=False)), nn.LayerNorm(2))})

    assert "layers.0.weight may be layers.0.inner.weight" in refusal(
        load, state, wrapped(Wrapper), strict=False
    )
    renamed = load(state, wrapped(Wrapper), rename=lambda name: name.replace("0.", "0.inner."))
    from_compiled = load({name.replace("0.", "0._orig_mod."): value for name, value in state.items()})
    assert (
        renamed.layers[0].inner.weight.tolist() == from_compiled.layers[0].weight.tolist() == [[1, 0], [0, 1]]
    )


def test_no_tensor_stays_unused_or_unfilled_without_a_report(tmp_path):
    ranks.run(1, with_leftovers, tmp_path)


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_folder_with_only_pytorch_model_bin_and_macos_companions_loads(is_zip, tmp_path):
    state = build("gpt2", seed=1)[0].state_dict()
    torch.save(state, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=is_zip)
    torch.save({}, tmp_path / "training_args.bin")
    for name in ("._pytorch_model.bin", "._model.safetensors"):
        (tmp_path / name).write_bytes(b"\0\5\26\7")
    assert_same(ranks.run(2, loaded, "gpt2", FSDP, tmp_path)[1], state)


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin", "model.safetensors.index.json"])
def test_a_git_lfs_pointer_is_named(name, tmp_path):
    (tmp_path / name).write_text(
        "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 548105171\n"
    )
    assert f"{name} is a Git LFS pointer" in ranks.run(1, refused, tmp_path)[0]


def bytes_read(folder, count):
    sharded, read, lengths = (
        shardfx.compile(nn.ParameterList(torch.ones(2) for _ in range(count)), ALONE),
        LocalPath.read,
        [],
    )
    shardfx.save_safetensors(folder, sharded)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LocalPath, "read", lambda *args: lengths.append(len(data := read(*args))) or data)
        shardfx.load_safetensors(folder, sharded)
    return sum(lengths)


def test_a_files_header_is_read_once_however_many_tensors_it_has(tmp_path):
    (total,) = ranks.run(1, bytes_read, tmp_path, 100)
    assert 0.9 < total / (tmp_path / "model.safetensors").stat().st_size < 1.1


def resident_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def peak_of_loading(folder):
    import transformers

    def fill(config):
        with shardfx.empty_weights():
            model = transformers.AutoModelForCausalLM.from_config(config)
        shardfx.load_safetensors(folder, shardfx.compile(model, FSDP))
        return model

    config = transformers.AutoConfig.from_pretrained(folder)
    before = resident_bytes("VmRSS")
    model = fill(config)
    peak = resident_bytes("VmHWM") - before
    sums = {name: it.to_local().detach().double().sum() for name, it in model.named_parameters()}
    shards = sum(it.to_local().nbytes for it in model.parameters())
    return peak, shards + max(it.numel() * it.itemsize for it in model.parameters()), sums


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak of resident memory from /proc")
def test_loading_pretrained_gpt2_holds_no_more_than_the_shards_and_the_largest_tensor():
    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download(
            "openai-community/gpt2", allow_patterns=["config.json", "model.safetensors"]
        )
    except OSError as error:
        pytest.skip(f"GPT-2 cannot be downloaded: {error}")
    outcomes = ranks.launch(4, peak_of_loading, folder)
    assert not any(outcome.traceback for outcome in outcomes), outcomes
    peaks, bounds, sums = zip(*(outcome.value for outcome in outcomes), strict=True)
    assert all(peak <= bound for peak, bound in zip(peaks, bounds, strict=True))
    stored = load_file(Path(folder, "model.safetensors"))
    for name in sums[0]:
        expected = stored[name.removeprefix("transformer.")].sum(dtype=torch.float64)
        torch.testing.assert_close(sum(of_rank[name] for of_rank in sums), expected)
