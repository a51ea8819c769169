"""The example with images on one rank only, on a tiny SmolVLM, against the same script under DDP."""

import functools
import re
from unittest import mock

import pytest

from tests.support import ranks
from tests.support.scripts import run_example
from tests.support.trainers import offline

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]


def save_model(folder):
    import tokenizers
    import transformers

    vocabulary = ["other", "image", "red", "green", "blue", "yellow", "tomato", "grass", "sky", "lemon"]
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: at for at, word in enumerate(vocabulary)}, "other")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.SmolVLMConfig(
        vision_config=sizes | {"image_size": 8, "patch_size": 2},
        text_config=sizes | {"vocab_size": len(vocabulary)},
        image_token_id=1,
        pad_token_id=0,
    )
    transformers.SmolVLMForConditionalGeneration(config).save_pretrained(folder)


def _run(is_stock, *arguments):
    import accelerate
    import transformers

    from shardfx.integrations import transformers as ours

    def stock(model, args, spec, **options):
        args.ddp_find_unused_parameters = True
        return transformers.Trainer(model, args, **options)

    offline()
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    with (
        mock.patch.object(ours, "Trainer", stock if is_stock else ours.Trainer),
        mock.patch("shardfx.eager.modules.warn") as warn,
    ):
        output = run_example("vision_language.py", *arguments)
    assert warn.call_count == (0 if is_stock else 1)
    return [float(number) for number in re.findall(r"'(?:loss|grad_norm)': '?([\d.]+)", output)]


def test_it_learns_as_under_ddp(tmp_path):
    save_model(tmp_path / "model")
    arguments = ("--model", tmp_path / "model", "--output", tmp_path / "tuned", "--steps", 8, "--lr", 0.02)
    run = functools.partial(ranks.run, 2, _run)
    expected, actual = run(True, *arguments)[0], run(False, *arguments)[0]
    assert actual == pytest.approx(expected, rel=2e-3) and len(actual) == 4 and actual[2] < actual[0]
