"""The monitor inside transformers' `Trainer`, Lightning and Accelerate, and into TensorBoard."""

import importlib
import math
from pathlib import Path

import pytest

import arraycheck as ac

from support.accelerators import gpt2
from support.origins import expect, failure
from support.process import run_gloo_job

pytestmark = [
    pytest.mark.needs("trainers"),
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]


def callback_of(library, **options):
    return importlib.import_module(f"arraycheck.integrations.{library}").MonitorCallback(**options)


def hugging_face(torch, folder, callbacks, *, unlabelled=(), **arguments):
    """A trainer of four steps of two micro-batches, which reads its rows in order."""
    import transformers

    model = gpt2(torch, layers=1)[0]
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(1, 50, (32, 8))]
    for row in unlabelled:
        data[row]["labels"] = torch.full((8,), -100)
    settings = {"save_strategy": "no", "num_train_epochs": 1} | arguments
    arguments = transformers.TrainingArguments(
        str(folder),
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        train_sampling_strategy="sequential",
        use_cpu=True,
        disable_tqdm=True,
        **settings,
    )
    return transformers.Trainer(model, arguments, train_dataset=data, callbacks=callbacks)


@pytest.mark.parametrize("options", [{}, {"bf16": True, "gradient_checkpointing": True}])
def test_a_healthy_trainer_gives_the_same_weights(torch, kit, tmp_path, options):
    callback, backward = callback_of("transformers", every=1), torch.autograd.backward
    trainers = []
    for callbacks in ([], [callback]):
        trainers.append(hugging_face(torch, tmp_path, callbacks, **options))
        trainers[-1].train()
    kit.assert_same(*(trainer.model.state_dict() for trainer in trainers))
    assert (callback.monitor.step, callback.monitor.alerts) == (4, [])
    assert (torch.autograd.backward, "training_step" in vars(trainers[1])) == (backward, False)


@pytest.mark.parametrize("on_failure", ["raise", "skip"])
def test_a_trainer_s_failed_step_has_its_line(torch, tmp_path, on_failure):
    callback = callback_of("transformers", on_failure=on_failure)
    trainer = hugging_face(torch, tmp_path, [callback])
    trainer.train_dataset[22]["input_ids"][0] = 0
    inputs = []
    trainer.model.transformer.wte.register_forward_pre_hook(lambda _, args: inputs.append(args[0]))

    def scale(module, args, output):
        return output / inputs[-1][..., None].bool()  # ORIGIN

    trainer.model.transformer.h[0].mlp.register_forward_hook(scale)
    if on_failure == "raise":
        assert failure(trainer.train).step == 2
    else:
        assert trainer.train().global_step == 4
    [alert] = callback.monitor.alerts
    assert (alert.step, alert.micro_batch, alert.rows) == (2, 1, (2,))
    assert (expect(alert.origin).op, ac.all_finite(trainer.model)) == ("div", True)
    assert alert.name.startswith("transformer.h.0")


def test_the_nan_loss_that_a_trainer_hides(torch, tmp_path):
    callback = callback_of("transformers")
    error = failure(hugging_face(torch, tmp_path, [callback], unlabelled=range(8, 16)).train)
    assert (error.step, error.origin.exact) == (1, True)


def test_a_trainer_resumes_the_history(torch, tmp_path):
    whole, resumed = callback_of("transformers"), callback_of("transformers")
    hugging_face(torch, tmp_path, [whole], save_strategy="steps", save_steps=2).train()
    hugging_face(torch, tmp_path, [resumed]).train(str(tmp_path / "checkpoint-2"))
    assert resumed.monitor.state_dict() == whole.monitor.state_dict()


def lightning_job(kit, folder, callbacks, faults=(), *, manual=False, scaler=None, **options):
    import lightning
    import torch

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.automatic_optimization = kit.make(norm=True)[0], not manual

        def training_step(self, batch, index):
            loss = kit.loss_of(self.net, dict(batch))
            self.log("steps", 1.0, on_step=False, on_epoch=True, reduce_fx="sum")
            if not manual:
                return {"loss": loss}
            self.manual_backward(loss)
            for optimizer in self.optimizers():
                optimizer.step()
            return self.zero_grad()

        def configure_optimizers(self):
            first, *others = self.parameters()
            groups = [[first], others] if manual else [[first, *others]]
            return [torch.optim.AdamW(group, 1e-2) for group in groups]

    if scaler is not None:
        options["plugins"] = [lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)]
    if not manual:
        options |= {"accumulate_grad_batches": 2, "gradient_clip_val": 1.0}
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    options = {"max_epochs": 1, "enable_checkpointing": False} | options
    trainer = lightning.Trainer(
        accelerator="cpu", default_root_dir=folder, callbacks=callbacks, **quiet, **options
    )
    module = Module()
    loader = torch.utils.data.DataLoader(kit.batches(8, faults), batch_size=None)
    return trainer, module, lambda **more: trainer.fit(module, loader, **more)


@pytest.mark.parametrize("mode", ["automatic", "manual", "scaled"])
def test_lightning(torch, kit, tmp_path, mode):
    def job(callbacks, faults=()):
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**18) if mode == "scaled" else None
        return lightning_job(
            kit, tmp_path, callbacks, faults, manual=mode == "manual", scaler=scaler
        )

    ends, callback = [], callback_of("lightning", every=1)
    for callbacks in ([], [callback]):
        _, module, fit = job(callbacks)
        fit()
        ends.append(module.state_dict())
    kit.assert_same(*ends)
    assert callback.monitor.alerts == []

    step, micro_batch = (5, 0) if mode == "manual" else (2, 1)
    control, phase = (kit.FORWARD, "forward") if mode == "scaled" else (kit.BACKWARD, "backward")
    callback = callback_of("lightning", on_failure="skip")
    trainer, module, fit = job([callback], [(5, [1], control)])
    fit()
    [alert] = callback.monitor.alerts
    kit.assert_gate(alert, step, phase, [1], micro_batch)
    assert (alert.name, trainer.callback_metrics["steps"]) == ("net.gate", 8)
    assert trainer.global_step == (16 if mode == "manual" else 4)

    backward = torch.autograd.backward
    _, module, fit = job([callback_of("lightning")], [(5, [1], control)])
    assert (failure(fit).step, ac.all_finite(module)) == (step, True)
    assert torch.autograd.backward is backward


def test_lightning_resumes_the_history(kit, tmp_path):
    first, resumed = callback_of("lightning"), callback_of("lightning")
    trainer, _, fit = lightning_job(kit, tmp_path, [first])
    fit()
    trainer.save_checkpoint(tmp_path / "saved.ckpt")
    lightning_job(kit, tmp_path, [resumed], max_epochs=2)[2](ckpt_path=tmp_path / "saved.ckpt")
    losses = [one.monitor.state_dict()["spikes"]["series"]["loss"][0] for one in (first, resumed)]
    assert (resumed.monitor.step, len(losses[1]), losses[1][:4]) == (8, 8, losses[0])


def test_accelerate_and_lightning_on_two_ranks(tmp_path):
    ranks = run_gloo_job(
        """
        import os, sys
        sys.path[:0] = [sys.argv[1], f"{sys.argv[1]}/monitoring"]
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
        os.environ.update(WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1")  # unused: the group exists
        import accelerate, arraycheck as ac
        from support import training as kit

        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
        loader = torch.utils.data.DataLoader(
            kit.batches(16, [(11, [2], kit.BACKWARD)]), collate_fn=lambda rows: rows[0]
        )
        model, optimizer, loader = accelerator.prepare(*kit.make(), loader)
        with ac.monitor(model, optimizer, on_failure="skip") as monitor:
            for batch in monitor.steps(loader):
                with accelerator.accumulate(model):
                    accelerator.backward(kit.loss_of(model, batch))
                    if accelerator.sync_gradients:
                        accelerator.clip_grad_norm_(model.parameters(), 1.0)
                    optimizer.step()
                    optimizer.zero_grad()
        kit.assert_gate(*monitor.alerts, 2, "backward", [2], micro_batch=1, rank=1)
        print(monitor.step, ac.stats(model).norm)

        from test_trainers import callback_of, lightning_job
        os.environ["TORCHELASTIC_RUN_ID"] = "0"  # so that Lightning starts no processes of its own
        callback, faults = callback_of("lightning", on_failure="skip"), [(5, [1], 0.0)] * rank
        options = {"strategy": "ddp", "devices": 2, "use_distributed_sampler": False}
        _, module, fit = lightning_job(kit, sys.argv[2], [callback], faults, **options)
        fit()
        kit.assert_gate(*callback.monitor.alerts, 2, "backward", [1], micro_batch=1, rank=1)
        print(callback.monitor.step, ac.stats(module.net.stem).norm)
        """,
        Path(__file__).parents[1],
        tmp_path,
    )
    assert ranks[0].stdout == ranks[1].stdout
    assert [line.split()[0] for line in ranks[0].stdout.splitlines()] == ["4", "4"]


def test_accelerate_s_scaler_is_found(torch, kit, monitor):
    import accelerate

    accelerator = accelerate.Accelerator(cpu=True)
    accelerator.scaler = torch.amp.GradScaler("cpu")  # as it would have on a GPU
    model, optimizer = accelerator.prepare(*kit.make())
    watching = monitor(model, optimizer)

    def train():
        for batch in watching.steps(kit.batches(30, [(n, [2], 0.0) for n in range(3, 30)])):
            accelerator.backward(kit.loss_of(model, batch))
            optimizer.step()
            optimizer.zero_grad()

    failure(train)
    kit.assert_gate(*watching.alerts, 21, "backward", [2])


def test_tensorboard(kit, monitor, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path) as writer:
        job = kit.make()
        monitor(*job, on_failure="skip", log=writer)
        kit.train(*job, kit.batches(3, [(1, [0], kit.FORWARD)]))
    events = EventAccumulator(str(tmp_path)).Reload()
    assert [math.isnan(x.value) for x in events.Scalars("arraycheck/loss")] == [False, True, False]
    assert [(x.step, x.value) for x in events.Scalars("arraycheck/skipped")] == [
        (0, 0),
        (1, 1),
        (2, 1),
    ]
