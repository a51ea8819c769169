"""The demo and the script that it starts, on a tiny model in place of distilgpt2."""

import re
import runpy
import sys

import pytest
import torch

import shardfx
from tests.support import ranks
from tests.support.scripts import EXAMPLES, losses, run_command, run_example

STRATEGIES = {"ddp": 2, "fsdp": 2, "hybrid": 4, "fsdp_tp": 4, "sequence": 4, "pipeline": 2, "pp_dp_tp": 8}
WORDS = ["one", "two", "three", "four", "five", "six", "seven"]
DEMO = [sys.executable, EXAMPLES / "demo.py"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    import tokenizers
    import transformers

    folder = tmp_path_factory.mktemp("model")
    (folder / "text.txt").write_text("\n\n".join(" ".join(WORDS[: 2 + at % 6]) for at in range(13)))
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "one")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=7, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return folder


def finetune(size, strategy, folder, *options):
    spec = EXAMPLES / "strategies" / f"{strategy}.shard"
    options = [
        "--model",
        folder,
        "--text",
        folder / "text.txt",
        "--batch=4",
        "--steps=4",
        "--lr=0.01",
        *options,
    ]
    return ranks.run(size, run_example, "finetune.py", spec, *options)[0]


def held_out(output):
    return [float(loss) for loss in re.search(r"(\S+) before, (\S+) after", output).groups()]


@pytest.fixture(scope="module")
def alone(folder):
    return finetune(1, "ddp", folder)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", sorted(spec.stem for spec in EXAMPLES.glob("strategies/*.shard")))
@pytest.mark.weekly_except("fsdp_tp", "pipeline")
def test_every_strategy_gives_the_losses_of_one_rank(strategy, folder, alone):
    output = finetune(STRATEGIES[strategy], strategy, folder)
    # They are printed with three decimals.
    assert losses(output) + held_out(output) == pytest.approx(losses(alone) + held_out(alone), abs=1.5e-3)
    assert len(losses(output)) == 4 and held_out(output)[1] < held_out(output)[0]


@pytest.mark.slow
def test_a_resumed_run_goes_on_with_the_same_losses(folder, alone, tmp_path):
    first, second = (
        finetune(1, "ddp", folder, "--checkpoint", tmp_path, f"--steps={steps}") for steps in (2, 4)
    )
    assert (losses(first), losses(second)) == (losses(alone)[:2], losses(alone)[2:])
    assert held_out(second) == held_out(alone)


@pytest.mark.slow
def test_from_pretrained_loads_the_exported_model(folder, tmp_path):
    import transformers

    output = finetune(2, "fsdp", folder, "--export", tmp_path)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    sentences = (folder / "text.txt").read_text().split("\n\n")
    rows = transformers.AutoTokenizer.from_pretrained(tmp_path)(sentences).input_ids
    torch.manual_seed(0)
    held = [torch.tensor([rows[at]]) for at in torch.randperm(len(rows))[:4]]
    # Each row by itself, with no padding.
    total = sum(model(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in held)
    assert not any(report.values())
    assert total / sum(ids.numel() - 1 for ids in held) == pytest.approx(held_out(output)[1], abs=1e-3)
    assert len(set(re.findall(r"\d+ x \d+ tokens", output))) > 1


@pytest.mark.parametrize(
    ("mesh", "expected"), [("dp=2 tp=2", 4), ("pp=3", 3), ("dp=*", 4), ("pp=3 dp=*", 3), ("dp=* tp=8", 8)]
)
def test_the_rank_count_follows_from_the_mesh(mesh, expected):
    assert runpy.run_path(EXAMPLES / "demo.py")["count_ranks"](shardfx.parse(f"mesh {mesh}")) == expected


@pytest.mark.slow
def test_without_the_model_the_demo_offers_one_from_scratch_that_learns(tmp_path):
    refusal = run_command(*DEMO, cwd=tmp_path, expect=1, HF_HOME=str(tmp_path), HF_HUB_CACHE=str(tmp_path))
    assert "Cannot get distilbert/distilgpt2" in refusal and "--scratch" in refusal
    spec = EXAMPLES / "strategies" / "pipeline.shard"
    output = run_command(*DEMO, "--scratch", "--spec", spec, "--steps=3", cwd=tmp_path)
    assert "Starting 2 ranks" in output and held_out(output)[1] < held_out(output)[0]
    assert {".txt", ".dot"} <= {file.suffix for file in (tmp_path / "dumps").iterdir()}


@pytest.mark.parametrize(
    ("option", "content", "expected"),
    [
        ("--spec", b"mesh dp=2\nfsdp pd", "given:2:6: unknown axis pd"),
        ("--spec", None, "No such file"),
        ("--text", b"\xff", "given is not UTF-8"),
    ],
)
def test_a_bad_file_is_reported_before_any_rank_starts(option, content, expected, tmp_path):
    if content:
        (tmp_path / "given").write_bytes(content)
    output = run_command(*DEMO, option, "given", cwd=tmp_path, expect=2)
    assert expected in output and "Traceback" not in output
