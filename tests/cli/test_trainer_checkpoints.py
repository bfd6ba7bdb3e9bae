"""What Lightning and the Trainer of transformers leave in a directory."""

import argparse

import pytest

from support.command import arraycheck, scanned

pytestmark = [pytest.mark.needs("trainers"), pytest.mark.filterwarnings("ignore")]


def test_a_lightning_run_is_sound_until_a_weight_is_not(tmp_path):
    import lightning
    import torch
    from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
    from lightning.pytorch.loggers import CSVLogger

    class Model(lightning.LightningModule):
        def __init__(self, args):
            super().__init__()
            self.save_hyperparameters()
            self.layer = torch.nn.Linear(3, 1)

        def training_step(self, batch):
            self.log("loss", loss := self.layer(batch).square().mean())
            return loss

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters())
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
            return [optimizer], [{"scheduler": plateau, "monitor": "loss"}]

    model = Model(argparse.Namespace(rate=0.1, limit=float("inf")))
    trainer = lightning.Trainer(
        max_epochs=1,
        accelerator="cpu",
        logger=CSVLogger(tmp_path),
        callbacks=[ModelCheckpoint(every_n_train_steps=1), EarlyStopping("loss")],
        enable_progress_bar=False,
    )
    trainer.fit(model, torch.utils.data.DataLoader(torch.ones(4, 3), batch_size=2))
    done = arraycheck("scan", tmp_path)
    assert (done.status, "state_dict.layer.weight" in done.out) == (0, True), done.out + done.err
    for key in ("kth_value", "best_score", "mode_worse", "limit"):
        assert f".{key}': it is infinite" in done.out

    model.layer.weight.data[0, 1] = float("inf")
    trainer.save_checkpoint(tmp_path / "bad.ckpt")
    status, rows = scanned(tmp_path / "bad.ckpt")
    assert (status, [n for n, row in rows.items() if not row["ok"]]) == (
        1,
        ["state_dict.layer.weight"],
    )


def test_a_checkpoint_of_transformers_is_sound(tmp_path):
    import torch
    import transformers

    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=4, vocab_size=9, n_positions=4)
    arguments = transformers.TrainingArguments(tmp_path, max_steps=1, use_cpu=True, report_to=[])
    data = [{"input_ids": torch.arange(4), "labels": torch.arange(4)}]
    transformers.Trainer(
        transformers.GPT2LMHeadModel(config), arguments, train_dataset=data
    ).train()
    done = arraycheck("scan", tmp_path, "--json")
    files = {row["file"].rpartition("checkpoint-1")[2][1:] for row in done.objects}
    assert done.status == 0, done.err
    assert files >= {"model.safetensors", "optimizer.pt", "rng_state.pth", "training_args.bin"}
