"""Lightning's habits, as docs/lightning.md lists them, on every task. Each test checks the habit's effect."""

import itertools
import sys
from datetime import timedelta
from pathlib import Path

import lightning
import pytest
import torch
import yaml
from lightning.pytorch import callbacks as stock
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger
from lightning.pytorch.tuner import Tuner
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import DataLoader

import lit_tasks
from tests.conformance.workloads import RATE, STEPS, Spy, trained_weights
from tests.helpers import differing, rows_of, trainer


def fit(workload, task=None, *extras, data=None, ckpt_path=None, **options):
    task, spy = task or workload.task(), Spy()
    options = {"max_epochs": 2, "enable_checkpointing": False, "num_sanity_val_steps": 0} | options
    loop = trainer(callbacks=[spy, *extras], **options)
    loop.fit(task, data or workload.data(), ckpt_path=ckpt_path)
    return task, spy, loop


def rates_after_the_probe(workload, spy):
    return spy.rates[workload.probe_epochs * STEPS :]


def test_own_training_step(workload):
    losses = []

    def training_step(self, batch, batch_idx):
        loss = workload.own_loss(self, batch)
        losses.append(float(loss.detach()))
        if not self.automatic_optimization:
            self.zero_grad()
            self.manual_backward(loss)
            self.optimizers()[0].step()
        return loss

    task, spy, _ = fit(workload, workload.task(workload.subclass(training_step=training_step)))
    assert spy.rates == fit(workload)[1].rates and min(spy.rates[STEPS:]) > 0
    assert spy.moved(since=STEPS)
    assert task.history[-1]["train/loss"] == pytest.approx(sum(losses[STEPS:]) / STEPS)


def test_own_configure_optimizers(workload):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.003)

    _, spy, _ = fit(workload, workload.task(workload.subclass(configure_optimizers=configure_optimizers)))
    assert spy.kinds == {torch.optim.SGD} and spy.rates == [0.003] * 2 * STEPS
    assert spy.moved(since=STEPS)


@pytest.mark.parametrize("interval", ["step", "epoch"])
def test_own_scheduler(workload, interval):
    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.004)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": interval}}

    _, spy, _ = fit(workload, workload.task(workload.subclass(configure_optimizers=configure_optimizers)))
    halvings = [step // (STEPS if interval == "epoch" else 1) for step in range(2 * STEPS)]
    assert spy.rates == pytest.approx([0.004 / 2**count for count in halvings])


def test_own_scheduler_on_a_plateau(workload):
    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.004)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "min", 0.5, 0, 1e9, "abs")
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": self.monitor}}

    task = workload.task(workload.subclass(configure_optimizers=configure_optimizers))
    assert fit(workload, task, max_epochs=3)[1].rates[::STEPS] == [0.004, 0.004, 0.002]


def test_own_validation_step(workload):
    def validation_step(self, batch, batch_idx):
        self.log(self.monitor, float(self.current_epoch), batch_size=1)

    task, _, _ = fit(workload, workload.task(workload.subclass(validation_step=validation_step)))
    assert [row[task.monitor] for row in task.history] == [0, 1]


def test_hooks_without_super(workload):
    calls = []
    hooks = ("setup", "on_train_start", "on_validation_epoch_end", "on_save_checkpoint", "configure_callbacks")
    members = {name: lambda *_, name=name, **__: calls.append(name) for name in hooks}
    (task, _, loop), (usual, _, _) = fit(workload, workload.task(workload.subclass(**members))), fit(workload)
    loop.save_checkpoint("mine.ckpt")
    assert set(calls) == set(hooks) and "lit_tasks" in torch.load("mine.ckpt", weights_only=True)
    assert task.history == usual.history


def test_a_parameter_of_ones_own_trains_and_is_saved(workload):
    class Mine(workload.kind):
        def __init__(self, **options):
            super().__init__(**options)
            self.gain = torch.nn.Parameter(torch.ones(1))

        def on_after_backward(self):
            self.gain.grad = torch.ones(1)

    task, spy, loop = fit(workload, workload.task(Mine))
    loop.save_checkpoint("mine.ckpt")
    assert "gain" in spy.moved(since=STEPS) and Mine.load_from_checkpoint("mine.ckpt").gain == task.gain


def test_unfrozen_weights_train_and_are_saved(workload):
    task = fit(workload, max_epochs=1)[0]
    task.unfreeze()
    _, spy, loop = fit(workload, task)
    loop.save_checkpoint("mine.ckpt")
    assert any("lora" not in name for name in spy.moved(since=STEPS))
    assert not differing(lit_tasks.load("mine.ckpt").state_dict(), task.state_dict())


def test_lr_find(workload):
    task, used, spy = workload.task(), [], Spy()
    loop = trainer(max_epochs=4, callbacks=[spy], enable_checkpointing=False)

    def note(optimizer, *_):
        if optimizer in loop.optimizers:  # the probe has a solver of its own
            used.append(optimizer.param_groups[0]["lr"])

    with register_optimizer_step_pre_hook(note):
        found = Tuner(loop).lr_find(
            task, datamodule=workload.data(), num_training=14, max_lr=0.01, early_stop_threshold=None
        )
    plotted = found.results["lr"]
    assert len(plotted) == 14 and used == pytest.approx(plotted) and plotted[-1] / plotted[0] > 1e4
    assert task.hparams["lr"] == found.suggestion() != RATE

    loop.fit(task, workload.data())
    untuned, usual, _ = fit(workload, workload.task(lr=found.suggestion()), max_epochs=4)
    assert spy.rates == usual.rates
    assert not differing(trained_weights(task), trained_weights(untuned))


def test_scale_batch_size(workload):
    task, data, spy = workload.task(), workload.data(), Spy()
    loop = trainer(max_epochs=2, callbacks=[spy], enable_checkpointing=False)
    size = Tuner(loop).scale_batch_size(task, datamodule=data, init_val=3, max_trials=2, steps_per_trial=STEPS + 1)
    loop.fit(task, data)
    untuned, usual, _ = fit(workload, data=workload.data(batch_size=size))
    assert data.hparams["batch_size"] == size != workload.data_options["batch_size"] and spy.rates == usual.rates
    assert not differing(trained_weights(task), trained_weights(untuned))


def test_a_rate_set_in_hparams(workload):
    task = workload.task()
    task.hparams.lr = 2 * RATE
    _, spy, loop = fit(workload, task)
    assert spy.rates == pytest.approx([2 * rate for rate in fit(workload)[1].rates])
    loop.save_checkpoint("tuned.ckpt")
    assert lit_tasks.load("tuned.ckpt").hparams.lr == 2 * RATE


def assert_close(weights, expected):
    torch.testing.assert_close(weights, expected, rtol=1e-4, atol=1e-6)


def test_stochastic_weight_averaging(workload):
    averaging = stock.StochasticWeightAveraging(0.005, swa_epoch_start=3, annealing_epochs=1)
    task, spy, _ = fit(workload, None, averaging, max_epochs=4)
    assert spy.rates[3 * STEPS : 4 * STEPS] == pytest.approx([0.005] * STEPS)
    # Lightning averages the weights with which the epochs begin.
    third, fourth = spy.weights[2 * STEPS - 1], spy.weights[3 * STEPS - 1]
    assert differing(third, fourth)
    assert_close(trained_weights(task), {name: (third[name] + fourth[name]) / 2 for name in third})


def test_ema_weight_averaging(workload):
    saver = stock.ModelCheckpoint("saved", "last")
    task, spy, _ = fit(workload, None, stock.EMAWeightAveraging(decay=0.5), saver, enable_checkpointing=True)
    # The probe's solution is put into the average too.
    average, *later = spy.weights[max(workload.probe_epochs * STEPS - 1, 0) :]
    for weights in later:
        average = {name: (average[name] + weights[name]) / 2 for name in average}
    assert differing(average, spy.weights[-1])
    assert_close(trained_weights(task), average)
    assert_close(trained_weights(lit_tasks.load("saved/last.ckpt")), average)


def test_overfit_batches(workload):
    _, spy, _ = fit(workload, overfit_batches=2, max_epochs=3)
    first, second = spy.batches[::2], spy.batches[1::2]
    assert len(spy.batches) == 6 and not first[0].equal(second[0])
    assert all(batch.equal(same[0]) for same in (first, second) for batch in same)
    assert spy.moved(since=2)


def test_barebones(workload):
    task = workload.task()
    lightning.Trainer(barebones=True, accelerator="cpu", max_epochs=2).fit(task, workload.data())
    usual, _, _ = fit(workload)
    assert task.history == usual.history and not differing(trained_weights(task), trained_weights(usual))


def test_fitting_again_with_more_epochs(workload):
    task, data = workload.task(), workload.data()
    _, spy, loop = fit(workload, task, data=data)
    loop.fit_loop.max_epochs = 4
    loop.fit(task, data)
    _, unbroken, _ = fit(workload, max_epochs=4)
    assert [row["epoch"] for row in task.history] == [0, 1, 2, 3]
    assert spy.rates[2 * STEPS :] == unbroken.rates[2 * STEPS :] and spy.moved(since=2 * STEPS)
    assert all(ours.equal(theirs) for ours, theirs in zip(spy.batches, unbroken.batches, strict=True))


def test_several_validation_loaders(workload):
    class Two(workload.data_kind):
        def val_dataloader(self):
            whole = super().val_dataloader()
            return [whole, DataLoader(list(itertools.islice(whole, 1)), batch_size=None)]

    size = 1 if workload.name in ("codec", "voice-gpt") else 2  # so that the first batch is not the whole set
    task, _, loop = fit(workload, data=workload.data(Two, batch_size=size))
    usual, _, _ = fit(workload, data=workload.data(batch_size=size))
    first, second = (float(loop.callback_metrics[f"val/loss/dataloader_idx_{place}"]) for place in range(2))
    assert first == pytest.approx(usual.history[-1]["val/loss"]) and first != second
    assert task.history[-1]["val/loss/dataloader_idx_1"] == pytest.approx(second)
    assert task.best["scores"][task.monitor] == usual.best["scores"][task.monitor]


def test_stock_lightning_cli(workload, monkeypatch, run):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    flags = ["--optimizer=SGD", "--optimizer.lr=0.003", "--lr_scheduler=ExponentialLR", "--lr_scheduler.gamma=0.5"]
    arguments = ["fit", "--config", workload.config(), *flags, "--trainer.enable_progress_bar=false"]
    LightningCLI(args=arguments, trainer_defaults={"callbacks": [spy := Spy()]}, seed_everything_default=0)
    assert spy.kinds == {torch.optim.SGD} and spy.rates == [0.003] * STEPS + [0.0015] * STEPS
    assert spy.moved(since=STEPS)
    (saved,) = Path("lightning_logs").rglob("*.ckpt")
    task = lit_tasks.load(saved)
    assert f"{task.history[-1][task.monitor]:.4g}"[:-1] in run("validate", "--ckpt_path", saved).out


class Remembering(Logger):
    """Stands for MLflow's and wandb's, which take the options through the same call."""

    name = version = "remembering"

    def log_hyperparams(self, params):
        self.options = dict(params)

    def log_metrics(self, metrics, step=None):
        pass


def test_hyperparameters_and_rates_in_any_logger(workload):
    loggers = [CSVLogger("csv", "", ""), TensorBoardLogger("board", "", ""), Remembering()]
    _, spy, _ = fit(workload, None, stock.LearningRateMonitor("step"), logger=loggers, log_every_n_steps=1)
    files = [yaml.safe_load(Path(folder, "hparams.yaml").read_text(encoding="utf-8")) for folder in ("csv", "board")]
    for options in (*files, loggers[2].options):
        assert options["lr"] == RATE and options["batch_size"] == workload.data_options["batch_size"]
    rows = rows_of("csv/metrics.csv")
    column = min(name for name in rows[0] if name.startswith("lr-"))
    assert {int(row["step"]): float(row[column]) for row in rows if row[column]} == pytest.approx(
        dict(enumerate(spy.rates))
    )


def test_stock_checkpoints_and_early_stopping(workload):
    task, monitor = workload.task(), fit(workload, max_epochs=1)[0].monitor
    timed = stock.ModelCheckpoint("timed", train_time_interval=timedelta(microseconds=1), save_top_k=-1)
    mode = "max" if task.higher_is_better else "min"
    best = stock.ModelCheckpoint("best", monitor=monitor, mode=mode)
    stopping = stock.EarlyStopping(monitor, min_delta=1e9, patience=1, mode=mode)
    fit(workload, task, timed, best, stopping, max_epochs=5, enable_checkpointing=True)
    assert len(task.history) == 2 and len(list(Path("timed").iterdir())) == 2 * STEPS
    assert float(best.best_model_score) == pytest.approx(task.best["scores"][task.monitor])
    loaded = workload.kind.load_from_checkpoint(best.best_model_path)
    assert not differing(loaded.state_dict(), lit_tasks.load(best.best_model_path).state_dict())


def test_unseeded_fits_differ_and_leave_the_random_numbers_free(workload, monkeypatch):
    monkeypatch.delenv("PL_GLOBAL_SEED", raising=False)
    results = []
    for _ in range(3):
        task, _, _ = fit(workload, workload.kind(**workload.options), max_epochs=1 + workload.probe_epochs)
        results.append((task.history[-1]["train/loss"], float(torch.rand(()))))
    assert all(len(set(column)) == 3 for column in zip(*results, strict=True))


def test_a_failed_fit_leaves_the_trainer_as_it_was(workload):
    class Prune(lightning.Callback):
        def on_train_batch_end(self, *_):
            raise ZeroDivisionError

    task, loop = workload.task(), trainer(max_epochs=6, check_val_every_n_epoch=3, callbacks=[Prune()])
    automatic = task.automatic_optimization
    with pytest.raises(ZeroDivisionError):
        loop.fit(task, workload.data())
    assert loop.check_val_every_n_epoch == 3 and task.automatic_optimization == automatic
    assert loop._accelerator_connector.use_distributed_sampler
