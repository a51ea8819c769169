"""The examples of SFT, DPO and GRPO, on a tiny chat model."""

import math
import re

import pytest
import torch

from tests.support import ranks
from tests.support.scripts import EXAMPLES, losses, run_example
from tests.support.trainers import llama, offline

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
CHAT = (
    "{% for it in messages %}{{ it.role }} {{ it.content }} end {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)
WORDS = "pad bos end user assistant the a of is to and in Python statement . ,".split()  # noqa: SIM905


def save_chat_model(folder):
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({it: at for at, it in enumerate(WORDS)}, "bos"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="pad", eos_token="end", chat_template=CHAT
    ).save_pretrained(folder)
    llama(num_hidden_layers=1, vocab_size=len(WORDS)).save_pretrained(folder)
    # One length, so that each kind of call compiles once.
    spec = (
        EXAMPLES / "strategies/fsdp.shard"
    ).read_text() + "pad {input_ids,attention_mask} 0 multiple=192\n"
    (folder / "sft.shard").write_text(spec + "pad labels -100 multiple=192")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_chat_model(made := tmp_path_factory.mktemp("chat"))
    return made


def _run(*arguments):
    import accelerate

    offline()
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    return run_example(*arguments)


def test_sft_learns_generates_and_saves_an_adapter_that_plain_peft_loads(folder, tmp_path):
    import peft
    import transformers

    arguments = ("--model", folder, "--spec", folder / "sft.shard", "--output", tmp_path, "--steps", 5)
    output, other = ranks.run(2, _run, "sft.py", *arguments, timeout=280)
    before, after = map(float, re.search(r"(\S+) before, (\S+) after", output).groups())
    assert after < before
    assert "Answer:" in output
    assert "Answer:" not in other
    base, tokens = transformers.AutoModelForCausalLM.from_pretrained(folder), torch.arange(8)[None]
    untuned = base(tokens).logits
    assert not torch.allclose(
        peft.PeftModel.from_pretrained(base, tmp_path)(tokens).logits, untuned, atol=1e-3
    )


def test_dpo_starts_level_with_its_reference_and_then_moves(folder):
    output, _ = ranks.run(2, _run, "dpo.py", "--model", folder, "--steps", 2, "--lr", 0.01, timeout=280)
    first, second = losses(output)
    assert first == pytest.approx(math.log(2), abs=1e-4)
    assert abs(second - first) > 1e-3


def test_grpo_reports_its_rewards_and_saves_a_changed_model(folder, tmp_path):
    from safetensors.torch import load_file

    arguments = ("--model", folder, "--output", tmp_path, "--steps", 1, "--tokens", 4)
    output, _ = ranks.run(2, _run, "grpo.py", *arguments, timeout=280)
    assert re.search(r"Mean reward: -0\.\d+ in the first step", output)
    before, after = (load_file(place / "model.safetensors")["lm_head.weight"] for place in (folder, tmp_path))
    assert not torch.equal(before, after)


def test_qlora_has_the_stock_trainers_losses_with_half_of_the_packed_bytes(folder, tmp_path):
    arguments = ("qlora.py", "--model", folder, "--output", tmp_path, "--steps", 3, "--length", 8)
    ours, stock = (ranks.run(2, _run, *arguments, *more, timeout=280)[0] for more in ((), ("--stock",)))
    logged = [re.findall(r"'(?:loss|grad_norm)': '?([\d.e-]+)", output) for output in (ours, stock)]
    assert len(logged[0]) == 6
    assert list(map(float, logged[0])) == pytest.approx(list(map(float, logged[1])), rel=2e-3)
    stored, total = map(int, re.search(r"stores (\d+) of (\d+)", ours).groups())
    assert 2 * stored == total > 0
