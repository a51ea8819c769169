"""transformers' Trainer and TRL's SFTTrainer, beside the stock ones under DDP."""

import functools

import pytest
import torch

import shardfx
from tests.support import ranks
from tests.support.models import VOCABULARY
from tests.support.trainers import CLOSE, LABEL_PADS, PADS, SPECS, Killed, collate, llama, offline, texts

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
STEPS = 4
FSDP = SPECS["fsdp"][0] + PADS + LABEL_PADS


def arguments(folder, rows, **changes):
    return {
        "output_dir": str(folder),
        "use_cpu": True,
        "ddp_backend": "gloo",
        "per_device_train_batch_size": rows,
        "per_device_eval_batch_size": rows,
        "gradient_accumulation_steps": 2,
        "max_steps": STEPS,
        "learning_rate": 0.01,
        "adam_epsilon": 1e-4,
        "weight_decay": 0.1,
        "max_grad_norm": 0.5,
        "logging_steps": 1,
        "eval_strategy": "steps",
        "eval_steps": STEPS,
        "save_steps": 2,
        "include_num_input_tokens_seen": "non_padding",
        "disable_tqdm": True,
        "report_to": [],
        "bf16": False,
    } | changes


def accuracy(prediction):
    guesses, labels = prediction.predictions[:, :-1], prediction.label_ids[:, 1:]
    return {"rows": len(labels), "accuracy": (guesses == labels).sum() / (labels != -100).sum()}


def plain_trainer(spec, options):
    import transformers

    from shardfx.integrations.transformers import Trainer

    kind = functools.partial(Trainer, spec=spec) if spec else transformers.Trainer
    return kind(
        llama(),
        transformers.TrainingArguments(**options),
        collate,
        train_dataset=texts(24),
        eval_dataset=texts(8 if options.get("load_best_model_at_end") else 7, seed=1),
        compute_metrics=accuracy,
        preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1),
    )


def seq2seq_trainer(spec, options):
    import transformers

    from shardfx.integrations.transformers import Seq2SeqTrainer

    def generated(prediction):
        return {"tokens": prediction.predictions.clip(0).sum()}

    options |= {"max_steps": 2, "eval_steps": 2, "save_strategy": "no"}
    return (functools.partial(Seq2SeqTrainer, spec=spec) if spec else transformers.Seq2SeqTrainer)(
        llama(num_hidden_layers=1, pad_token_id=0),
        transformers.Seq2SeqTrainingArguments(**options, predict_with_generate=True, generation_max_length=6),
        collate,
        train_dataset=[{"input_ids": row["input_ids"][:3]} for row in texts(24)],
        eval_dataset=[{"input_ids": row["input_ids"][:3]} for row in texts(4, seed=1)],
        compute_metrics=generated,
    )


def sft_trainer(spec, options):
    import datasets
    import peft
    import tokenizers
    import transformers
    import trl

    from shardfx.integrations.trl import SFTTrainer

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"pad": 0, "bos": 1, "eos": 2}, "pad"))
    kind = functools.partial(SFTTrainer, spec=spec and spec.replace(".weight", ".base_layer.weight"))
    return (kind if spec else trl.SFTTrainer)(
        llama(),
        trl.SFTConfig(**options, pad_to_multiple_of=None),
        train_dataset=datasets.Dataset.from_list(texts(24)),
        eval_dataset=datasets.Dataset.from_list(texts(8, seed=1)),
        processing_class=transformers.PreTrainedTokenizerFast(
            tokenizer_object=words, pad_token="pad", eos_token="eos"
        ),
        peft_config=peft.LoraConfig(r=2, target_modules="all-linear"),
    )


def number_tokenizer():
    import tokenizers
    import transformers

    vocabulary = {"pad": 0, "bos": 1, "eos": 2} | {str(token): token for token in range(3, VOCABULARY)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "pad"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad", eos_token="eos")


SENTENCES = ["".join(f" {token}" for token in row["input_ids"][:4]) + " " for row in texts(48)]


def dpo_trainer(spec, options):
    import datasets
    import trl

    from shardfx.integrations.trl import DPOTrainer

    pairs = {"prompt": SENTENCES[::3], "chosen": SENTENCES[1::3], "rejected": SENTENCES[2::3]}
    options |= {"max_steps": 2, "eval_strategy": "no", "save_strategy": "no", "use_weighting": True}
    options |= {"sync_ref_model": True, "ref_model_sync_steps": 1, "pad_to_multiple_of": 12}
    trainer = (functools.partial(DPOTrainer, spec=spec) if spec else trl.DPOTrainer)(
        llama(),
        llama(),
        trl.DPOConfig(**options),
        train_dataset=datasets.Dataset.from_dict(pairs),
        processing_class=number_tokenizer(),
    )
    if spec:
        assert trainer.sharded.lm_head.weight.placements == trainer.ref_model.lm_head.weight.placements
    return trainer


def grpo_trainer(spec, options):
    """Each generation serves two optimizer steps, so the old policy's scores count."""
    import datasets
    import peft
    import trl

    from shardfx.integrations.trl import GRPOTrainer

    def large_tokens(completion_ids, **_):
        return [sum(ids) / 100 for ids in completion_ids]

    # TRL loads the reference model from where the policy came from.
    llama(num_hidden_layers=1).save_pretrained(base := f"{options['output_dir']}/base")
    torch.distributed.barrier()
    adapter = peft.LoraConfig(r=2, target_modules="all-linear") if options.pop("lora", False) else None
    options |= {
        "max_steps": 3,
        "eval_strategy": "no",
        "save_strategy": "no",
        "include_num_input_tokens_seen": "no",
    }
    options |= {"num_generations": 4, "num_iterations": 2, "max_completion_length": 6, "temperature": 0.8}
    trainer = (functools.partial(GRPOTrainer, spec=spec) if spec else trl.GRPOTrainer)(
        base,
        large_tokens,
        trl.GRPOConfig(**options, beta=0.1, entropy_coef=0.05),
        train_dataset=datasets.Dataset.from_dict({"prompt": SENTENCES}),
        processing_class=number_tokenizer(),
        peft_config=adapter,
    )
    if spec and not adapter:
        assert trainer.sharded.lm_head.weight.placements == trainer.ref_model.lm_head.weight.placements
    return trainer


def _train(make, spec, folder, rows, resume=None, kill=False, **changes):
    """The logs, and the weights as plain libraries load them."""
    offline()
    import accelerate
    import peft
    import transformers

    class Kill(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if kill and state.global_step == 3:
                raise Killed

    # Accelerate keeps what it knows of the process group and the precision in globals.
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()
    trainer = make(spec, arguments(folder, rows, **changes))
    trainer.add_callback(Kill())
    try:
        trainer.train(resume)
    except Killed:
        return None
    trainer.save_model(folder / "final")
    torch.distributed.barrier()
    if (folder / "final/adapter_config.json").exists():
        base = llama(num_hidden_layers=trainer.model.config.num_hidden_layers)
        model = peft.PeftModel.from_pretrained(base, folder / "final")
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder / "final")
    timed = ("runtime", "per_second", "flos", "preparation_time", "step_time")
    logs = [
        {key: float(it) for key, it in log.items() if not key.endswith(timed)}
        for log in trainer.state.log_history
    ]
    return logs, model.state_dict()


def train(*args, **kwargs):
    return ranks.run(2, _train, *args, timeout=280, **kwargs)[0]


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    @functools.cache
    def run(make):
        folder = tmp_path_factory.mktemp("stock")
        return folder, *train(make, None, folder, 2)

    return run


@pytest.mark.parametrize("name", SPECS)
@pytest.mark.parametrize("make", [plain_trainer, sft_trainer])
@pytest.mark.weekly_except("plain_trainer-fsdp", "plain_trainer-pipeline", "sft_trainer-tp")
def test_killed_and_resumed_it_has_the_logs_and_weights_of_the_stock_trainer_under_ddp(
    stock, make, name, tmp_path
):
    spec, rows = SPECS[name]
    if (make, name) != (plain_trainer, "fsdp"):  # which shows that no `pad` is needed
        spec += PADS + LABEL_PADS
    assert train(make, spec, tmp_path, rows, kill=True) is None
    logs, weights = train(make, spec, tmp_path, rows, resume=True)
    _, expected_logs, expected = stock(make)
    torch.testing.assert_close(weights, expected, **CLOSE)
    for log, wanted in zip(logs[:-1], expected_logs[:-1], strict=True):
        # TRL counts tokens from the resume. DDP weighs a short last batch, and TRL's means, by rank.
        keys = wanted.keys() - {"num_tokens", "eval_num_tokens", "eval_loss"}
        assert {key: log[key] for key in keys} == pytest.approx({key: wanted[key] for key in keys}, rel=1e-3)


def test_tensor_finds_its_layouts_from_the_first_batch(stock, tmp_path):
    _, weights = train(plain_trainer, "mesh tp=2\ntensor tp" + PADS + LABEL_PADS, tmp_path, 4)
    torch.testing.assert_close(weights, stock(plain_trainer)[2], **CLOSE)


def test_casting_the_weights_for_evaluation_is_refused_before_training(tmp_path):
    with pytest.raises(shardfx.CompileError, match="leave out bf16_full_eval"):
        plain_trainer("mesh dp=1", arguments(tmp_path, 2, bf16_full_eval=True, ddp_backend=None))


def test_it_resumes_from_a_checkpoint_of_the_stock_trainer(stock, tmp_path):
    folder, _, expected = stock(plain_trainer)
    _, weights = train(plain_trainer, FSDP, tmp_path, 2, resume=str(folder / "checkpoint-2"))
    torch.testing.assert_close(weights, expected, **CLOSE)


def test_bf16_label_smoothing_and_the_best_model_are_as_in_the_stock_trainer(tmp_path):
    options = {"bf16": True, "label_smoothing_factor": 0.1, "max_steps": 2, "eval_steps": 1, "save_steps": 1}
    options |= {"load_best_model_at_end": True, "metric_for_best_model": "loss"}
    (expected, _), (logs, weights) = (
        train(plain_trainer, spec, tmp_path / str(at), 2, **options) for at, spec in enumerate([None, FSDP])
    )
    for key in ("loss", "eval_loss", "grad_norm"):
        assert [it.get(key, 0) for it in logs] == pytest.approx([it.get(key, 0) for it in expected], rel=0.02)
    from safetensors.torch import load_file

    best = min((it for it in logs if "eval_loss" in it), key=lambda it: it["eval_loss"])["step"]
    assert best == 1  # and so not the last
    torch.testing.assert_close(
        weights, load_file(tmp_path / "1/checkpoint-1/model.safetensors"), rtol=0, atol=0
    )


@pytest.mark.parametrize("name", ["fsdp", "tp"])
def test_dpo_shards_the_reference_model_and_ends_at_the_stock_trainer_s_weights(stock, name, tmp_path):
    spec, rows = SPECS[name]
    logs, weights = train(dpo_trainer, spec, tmp_path, rows)
    _, expected_logs, expected = stock(dpo_trainer)
    torch.testing.assert_close(weights, expected, **CLOSE)
    assert logs[1] == pytest.approx(expected_logs[1], rel=1e-3, abs=1e-5)


@pytest.mark.parametrize(
    ("spec", "lora"),
    [(SPECS["fsdp"][0], False), (FSDP, True), ("mesh tp=2\ntensor tp" + PADS + LABEL_PADS, False)],
    ids=["fsdp", "fsdp-lora", "tp"],
)
def test_grpo_samples_the_stock_trainer_s_completions_and_ends_at_its_weights(spec, lora, tmp_path):
    logs, weights = train(grpo_trainer, spec, tmp_path / "ours", 2, lora=lora)
    shards = 2 if "fsdp" in spec else 1
    expected_logs, expected = ranks.run(shards, _train, grpo_trainer, None, tmp_path, 2, lora=lora)[0]
    torch.testing.assert_close(weights, expected, **CLOSE)
    assert expected_logs[2]["kl"] > 0
    for log, wanted in zip(logs[:-1], expected_logs[:-1], strict=True):
        assert log == pytest.approx(wanted, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("name", ["fsdp", "tp"])
def test_seq2seq_ends_at_the_stock_trainer_s_weights_and_metrics(stock, name, tmp_path):
    spec, rows = SPECS[name]
    logs, weights = train(seq2seq_trainer, spec, tmp_path, rows)
    _, expected_logs, expected = stock(seq2seq_trainer)
    torch.testing.assert_close(weights, expected, **CLOSE)
    assert expected_logs[2]["eval_tokens"] > 0
    assert logs[2] == pytest.approx(expected_logs[2], rel=1e-3)


def _generate(spec, folder):
    offline()
    import accelerate
    import transformers

    from shardfx.integrations.transformers import Seq2SeqTrainer

    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()
    model, rows = llama(pad_token_id=0), [{"input_ids": row["input_ids"][:3]} for row in texts(4)]
    # The first rank's rows end at their first new token.
    model.generation_config.eos_token_id = (
        model(collate(rows[:2])["input_ids"]).logits[:, -1].argmax(-1).tolist()
    )
    options = arguments(folder, 2, eval_strategy="no", predict_with_generate=True, generation_max_length=7)
    kind = functools.partial(Seq2SeqTrainer, spec=spec) if spec else transformers.Seq2SeqTrainer
    return (
        kind(model, transformers.Seq2SeqTrainingArguments(**options), collate)
        .predict(rows)
        .predictions.tolist()
    )


def test_seq2seq_generates_the_stock_trainer_s_tokens_when_ranks_stop_apart(tmp_path):
    assert ranks.run(2, _generate, FSDP, tmp_path) == ranks.run(2, _generate, None, tmp_path)
