"""The trainers' checkpoints hold all that changes, and one that is complete survives any failed save."""

import argparse
import copy
import os
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardfx
from shardfx.runtime.checkpoint import index, write
from shardfx.runtime.checkpoint.storage import locate
from tests.support import ranks
from tests.support.trainers import llama, offline
from tests.support.training import FSDP, assert_same, refusal

pytestmark = pytest.mark.slow
ROWS = [{"input_ids": ids, "labels": ids} for ids in torch.arange(3, 43).view(8, 5)]


def with_lora(model):
    import peft

    torch.manual_seed(0)
    return peft.get_peft_model(
        model, peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    )


def saved_names(folder):
    items = index.decode(index.sealed_text(locate(folder)), locate(folder))
    return {key[1] for key in items if key[0] == "model"}


def watch_writers(patch, failing_name=""):
    """Return a list that gets, for each save, whether it ran in the background."""
    in_background, write_data = [], write._write_data

    def watched(draft, *args):
        in_background.append(threading.current_thread() is not threading.main_thread())
        if failing_name and failing_name in draft.target.text and dist.get_rank() == 1:
            raise OSError(28, "No space left on device")
        write_data(draft, *args)

    patch.setattr(write, "_write_data", watched)
    return in_background


def fit(steps, callbacks=(), start=None, **options):
    offline()
    import lightning
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment

    from shardfx.integrations.lightning import ShardfxStrategy

    class Module(lightning.LightningModule):
        def __init__(self, settings):
            super().__init__()
            self.save_hyperparameters()
            self.backbone, self.head = with_lora(llama().model), nn.Linear(llama().config.hidden_size, 2)
            self.average = copy.deepcopy(self.head).requires_grad_(False)

        def training_step(self, batch):
            return self.head(self.backbone(input_ids=batch["input_ids"]).last_hidden_state).square().mean()

        def on_train_batch_start(self, *_):
            self.average.weight.lerp_(self.head.weight.detach(), 0.5)
            self.backbone.layers[0].input_layernorm.weight.detach().mul_(0.9)

        def configure_optimizers(self):
            return torch.optim.SGD([one for one in self.parameters() if one.requires_grad], 0.1, momentum=0.9)

    trainer = lightning.Trainer(
        strategy=ShardfxStrategy(FSDP, cluster_environment=TorchElasticEnvironment()),
        accelerator="cpu",
        devices=2,
        max_steps=steps,
        callbacks=list(callbacks),
        enable_checkpointing=any("Checkpoint" in type(callback).__name__ for callback in callbacks),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    module = Module({"options": argparse.Namespace(width=4)})
    # Equal rows, because Lightning does not restore a loader's position.
    trainer.fit(module, torch.utils.data.DataLoader(ROWS[:1] * 8, 2), ckpt_path=start, **options)
    return trainer


def lightning_after_a_failed_save(folder):
    from lightning.pytorch.callbacks import ModelCheckpoint

    def every_two_steps():
        return [ModelCheckpoint(folder, "{step}", every_n_train_steps=2)]

    expected = fit(6).strategy.sharded.full_state_dict()
    with pytest.MonkeyPatch.context() as patch:
        in_background = watch_writers(patch, "step=4")
        assert "No space left" in refusal(fit, 6, every_two_steps())
        assert in_background == [True, True] and shardfx.has_checkpoint(folder / "step=2.ckpt")
    with pytest.raises(Exception, match="Weights only load failed"):
        fit(6, start=folder / "step=2.ckpt")
    resumed = fit(6, every_two_steps(), folder / "step=2.ckpt", weights_only=False)
    assert_same(resumed.strategy.sharded.full_state_dict(), expected)
    return saved_names(folder / "step=6.ckpt")


def test_lightning_keeps_the_older_checkpoint_and_every_frozen_weight_that_it_could_not_load_again(tmp_path):
    names = ranks.run(2, lightning_after_a_failed_save, tmp_path, timeout=280)[0]
    assert sorted(os.listdir(tmp_path)) == ["step=2.ckpt", "step=6.ckpt"]  # it keeps what it resumed from
    base = "backbone.base_model.model."
    assert {"average.weight", f"{base}embed_tokens.weight", f"{base}layers.0.input_layernorm.weight"} <= names
    assert not any("base_layer" in name or "mlp" in name for name in names)


def lightning_with_averaging(path):
    from lightning.pytorch.callbacks import WeightAveraging

    expected = fit(4, [WeightAveraging()]).strategy.sharded.full_state_dict()

    class Saving(WeightAveraging):
        def on_train_epoch_end(self, trainer, module):
            super().on_train_epoch_end(trainer, module)
            trainer.save_checkpoint(path / str(trainer.global_step))

    fit(2, [Saving()])
    resumed = fit(4, [Saving()], path / "2", weights_only=False)
    torch.testing.assert_close(resumed.strategy.sharded.full_state_dict(), expected)


def test_a_lightning_callback_that_swaps_the_state_dict_resumes(tmp_path):
    ranks.run(2, lightning_with_averaging, tmp_path, timeout=280)


def trainer_for(folder, adapt=with_lora, **options):
    offline()
    import accelerate
    import transformers

    from shardfx.integrations.transformers import Trainer

    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()
    options = {"max_steps": 6, "save_steps": 2, "save_total_limit": 1, "learning_rate": 0.01} | options
    arguments = transformers.TrainingArguments(
        str(folder),
        use_cpu=True,
        ddp_backend="gloo",
        per_device_train_batch_size=2,
        report_to=[],
        disable_tqdm=True,
        **options,
    )
    return Trainer(adapt(llama()), arguments, train_dataset=ROWS, spec=FSDP)


def trainer_after_a_failed_save(folder):
    (unbroken := trainer_for(folder / "unbroken", save_strategy="no")).train()
    with pytest.MonkeyPatch.context() as patch:
        in_background = watch_writers(patch, "checkpoint-4")
        assert "No space left" in refusal(trainer_for(folder / "run").train)
    assert in_background == [True, True]
    with pytest.warns(shardfx.ShardfxWarning, match="checkpoint-4 is incomplete, so .* from .*checkpoint-2"):
        (resumed := trainer_for(folder / "run")).train(str(folder / "run" / "checkpoint-4"))
    assert_same(resumed.sharded.full_state_dict(), unbroken.sharded.full_state_dict())
    return saved_names(folder / "run" / "checkpoint-6" / "shardfx")


def test_the_trainer_resumes_from_the_last_complete_checkpoint(tmp_path):
    names = ranks.run(2, trainer_after_a_failed_save, tmp_path, timeout=280)[0]
    assert os.listdir(tmp_path / "run") == ["checkpoint-6"]
    assert "base_model.model.lm_head.weight" in names and not any("base_layer" in name for name in names)


def signalled_on_one_rank(folder):
    from shardfx.integrations.trainer_checkpoints import SaveOnSigterm, is_complete

    trainer = trainer_for(folder, lambda model: model, save_strategy="no", enable_jit_checkpoint=True)
    (callback,) = (own for own in trainer.callback_handler.callbacks if isinstance(own, SaveOnSigterm))
    callback._original.jit_manager.is_checkpoint_requested = dist.get_rank() == 1
    step = trainer.train().global_step
    exported = type(trainer.model).from_pretrained(folder / "checkpoint-1")
    assert_same(exported.state_dict(), trainer.sharded.full_state_dict())
    return step, is_complete(folder / "checkpoint-1")


def test_all_ranks_save_and_stop_when_one_gets_sigterm_and_the_folder_has_the_exported_weights(tmp_path):
    assert ranks.run(2, signalled_on_one_rank, tmp_path, timeout=280) == [(1, True)] * 2
