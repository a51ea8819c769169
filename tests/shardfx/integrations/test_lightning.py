"""The Lightning strategy, beside Lightning's DDP."""

import pytest
import torch

from tests.support import ranks
from tests.support.trainers import CLOSE, PADS, SPECS, Killed, collate, llama, offline, texts

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def _fit(spec, folder, rows, resume=None, kill=False, precision="32-true", adapters=False):
    offline()
    import lightning
    import peft
    import torchmetrics
    import transformers
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment
    from lightning.pytorch.strategies import DDPStrategy

    import shardfx
    from shardfx.integrations.lightning import ShardfxStrategy

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.seen, self.losses = llama(), torchmetrics.MeanMetric(), []
            self.rows = torchmetrics.SumMetric()
            if adapters:
                self.model = peft.get_peft_model(
                    self.model, peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM")
                )

        def loss(self, batch):
            logits = self.model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits[:, :-1]
            labels = batch["labels"][:, 1:]
            scored = labels != -100
            return torch.nn.functional.cross_entropy(logits[scored], labels[scored], reduction="sum") / len(
                labels
            )

        def training_step(self, batch):
            if kill and self.current_epoch == 1:
                raise Killed
            self.losses.append(loss := self.loss(batch))
            self.seen(loss.detach())
            return loss

        def validation_step(self, batch):
            self.rows.update(len(batch["labels"]))
            self.log("rows", self.rows)
            assert self.all_gather(len(batch["labels"])).sum() == 4
            self.log("loss", self.loss(batch), sync_dist=True, batch_size=rows)
            self.log(
                "tokens",
                batch["attention_mask"].sum().float(),
                sync_dist=True,
                reduce_fx="sum",
                batch_size=rows,
            )

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=0.01, eps=1e-4)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    # The pool's processes are started already, and keep their process group.
    environment = TorchElasticEnvironment()
    strategy = (
        ShardfxStrategy(spec + PADS, cluster_environment=environment)
        if spec
        else DDPStrategy(cluster_environment=environment)
    )
    trainer = lightning.Trainer(
        strategy=strategy,
        accelerator="cpu",
        devices=2,
        precision=precision,
        max_epochs=2,
        accumulate_grad_batches=2,
        gradient_clip_val=0.5,
        num_sanity_val_steps=0,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)],
    )
    module = Module()
    loaders = [
        torch.utils.data.DataLoader(it, rows, collate_fn=collate) for it in (texts(16), texts(8, seed=1))
    ]
    try:
        trainer.fit(module, *loaders, ckpt_path=resume and resume / "epoch=0.ckpt")
    except Killed:
        return None
    metrics = {key: it.item() for key, it in trainer.callback_metrics.items()}
    if not spec:
        return metrics, module.model.state_dict()
    shardfx.save_safetensors(folder / "final", strategy.sharded, module="model")
    if adapters:
        return metrics, peft.PeftModel.from_pretrained(llama(), folder / "final").state_dict()
    return metrics, transformers.AutoModelForCausalLM.from_pretrained(folder / "final").state_dict()


def fit(*args, **kwargs):
    return ranks.run(2, _fit, *args, timeout=280, **kwargs)[0]


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    return folder, fit(None, folder, 2)


@pytest.mark.parametrize("name", SPECS)
def test_killed_and_resumed_it_has_the_metrics_and_weights_of_ddp(stock, name, tmp_path):
    spec, rows = SPECS[name]
    assert fit(spec, tmp_path, rows, kill=True) is None
    torch.testing.assert_close(fit(spec, tmp_path, rows, resume=tmp_path), stock[1], **CLOSE)


def test_it_resumes_from_a_checkpoint_of_ddp(stock, tmp_path):
    folder, expected = stock
    torch.testing.assert_close(fit(SPECS["fsdp"][0], tmp_path, 2, resume=folder), expected, **CLOSE)


def test_adapters_train_in_bf16_as_under_ddp(tmp_path):
    (expected, before), (metrics, weights) = (
        fit(spec, tmp_path / str(at), 2, precision="bf16-mixed", adapters=True)
        for at, spec in enumerate([None, SPECS["fsdp"][0]])
    )
    assert metrics == pytest.approx(expected, rel=0.01)
    for name in (name for name in before if "lora_B" in name):
        assert (weights[name] - before[name]).norm() < 0.2 * before[name].norm()


def test_tensor_finds_its_layouts_from_the_first_step(stock, tmp_path):
    torch.testing.assert_close(fit("mesh tp=2\ntensor tp", tmp_path, 4), stock[1], **CLOSE)
