"""Lightning under a watcher. The oracle is the same trainer, unwatched."""

import math
import pickle

import lightning
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.tuner import Tuner
from support.outside import run_python
from support.trained import assert_blames, assert_identical, rows, small_net, state_of, with_slow
from support.watched import run_watched

import gradviz

pytestmark = [pytest.mark.usefixtures("home"), pytest.mark.filterwarnings("error::RuntimeWarning")]
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
BAD_BATCH = 9  # of 12


class Training:
    """A LightningModule's methods. It keeps its state before each batch."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__()
        self.net = small_net()
        self.before = []

    def loss(self, batch):
        scale = batch.pop("scale")
        return (self.net(batch["x"]).float().square().sum(1) * scale).sqrt().mean()

    def on_train_batch_start(self, batch, batch_idx):
        self.before.append((self.global_step, state_of(self, *self.trainer.optimizers)))

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss, batch_size=4, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), batch_size=4)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.01)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}]


class Net(Training, lightning.LightningModule):
    pass


class OldNet(Training, pytorch_lightning.LightningModule):
    pass


class TwoOptimizers(Net):
    """The second update is the one that goes bad."""

    def __init__(self):
        super().__init__()
        self.critic = torch.nn.Linear(4, 1)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        losses = lambda: self.critic(batch["x"]).square().mean(), lambda: self.loss(batch)
        for optimizer, loss in zip(self.optimizers(), losses, strict=True):
            self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(loss())
            optimizer.step()
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters(), 0.01) for part in (self.critic, self.net)]


class OwnUpdate(Net):
    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        optimizer.param_groups[0]["lr"] = 0.001 * (batch_idx + 1)
        optimizer.step(closure=optimizer_closure)


class FetchesByItself(Net):
    def training_step(self, dataloader_iter):
        batch, _, _ = next(dataloader_iter)
        return self.loss(batch)


class HalfAdam(Net):
    """From the bad batch on, Adam divides by 0 for a float16 weight whose gradient is small."""

    def __init__(self):
        super().__init__()
        self.late = torch.nn.Parameter(torch.ones(2, dtype=torch.float16))

    def training_step(self, batch, batch_idx):
        return self.loss(batch) + (self.late.sum() * 1e-4 if batch_idx >= BAD_BATCH else 0)


def scaled():
    return {"plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0**18))}


FORMS = {
    "plain": (Net, dict),
    "pytorch_lightning": (OldNet, dict),
    "accumulating": (Net, lambda: {"accumulate_grad_batches": 4, "gradient_clip_val": 0.1}),
    "accumulating, bad at the update": (Net, lambda: {"accumulate_grad_batches": 2}),
    "bfloat16": (Net, lambda: {"precision": "bf16-mixed"}),
    "validating": (Net, lambda: {"val_check_interval": 4, "limit_val_batches": 1}),
    "two optimizers": (TwoOptimizers, lambda: {"profiler": "simple"}),
    "own update": (OwnUpdate, dict),
    "fetches by itself": (FetchesByItself, dict),
}


def made(model_class=Net, **options):
    library = pytorch_lightning if model_class is OldNet else lightning
    return model_class(), library.Trainer(**QUIET | {"max_epochs": 1, "limit_val_batches": 0} | options)


def fit(model, trainer, bad_batch=None, **options):
    bad_row = None if bad_batch is None else 4 * bad_batch + 1
    loaders = (torch.utils.data.DataLoader(each, batch_size=4) for each in (rows(bad_row=bad_row), rows()))
    trainer.fit(model, *loaders, **options)
    return state_of(model, *trainer.optimizers)


def stopped(model, trainer, bad_batch=None, **options):
    with gradviz.watch(trainer), pytest.raises(gradviz.BadStep) as caught:
        fit(model, trainer, bad_batch, **options)
    return caught.value


@pytest.mark.parametrize("form", with_slow(FORMS, "own update", "accumulating, bad at the update"))
def test_a_late_bad_batch_is_found_and_a_healthy_run_is_unchanged(form):
    model_class, options = FORMS[form]
    plain, trainer = made(model_class, **options())
    expected = fit(plain, trainer)

    model, trainer = made(model_class, **options())
    with gradviz.watch(trainer, every=2) as watcher:
        assert_identical(fit(model, trainer), expected)
    assert all(len(steps) > 1 and steps == sorted(set(steps)) for steps, _ in watcher.history.values())
    assert watcher.history

    model, trainer = made(model_class, **options())
    bad = stopped(model, trainer, BAD_BATCH)
    step, state = plain.before[BAD_BATCH]
    assert bad.step == trainer.global_step == step
    assert_blames(bad, "sqrt", "* scale).sqrt()")
    assert_identical(state_of(model, *trainer.optimizers), state)
    assert all(weight.requires_grad for weight in model.parameters())

    with gradviz.watch(trainer):
        weights, *_ = fit(model, trainer)
    assert trainer.global_step > step and all(each.isfinite().all() for each in weights.values())


def test_a_loss_scaler_may_skip_steps():
    expected = fit(*made(**scaled()))
    model, trainer = made(**scaled())
    with gradviz.watch(trainer):
        assert_identical(fit(model, trainer), expected)
    assert 0 < trainer.optimizers[0].state[model.net[0].weight]["step"] < 12


def test_a_bad_update_is_replayed_and_reaches_no_checkpoint(home):
    saver = ModelCheckpoint("saved", every_n_train_steps=1, save_top_k=-1, save_on_exception=True)
    bad = stopped(*made(HalfAdam, callbacks=saver, enable_checkpointing=True))
    assert (bad.step, bad.report.findings[0].kind) == (BAD_BATCH, "step_size"), str(bad)
    saved = [torch.load(path) for path in (home / "saved").iterdir()]
    assert max(each["global_step"] for each in saved) == BAD_BATCH
    assert all(weight.isfinite().all() for each in saved for weight in each["state_dict"].values())


def test_nothing_is_left_behind_and_a_resumed_run_counts_on(home):
    def saving(folder):
        return made(callbacks=ModelCheckpoint("saved"), enable_checkpointing=True, logger=CSVLogger(folder, version=0))

    fit(*saving("plain"))
    (checkpoint,) = (home / "saved").iterdir()
    expected = torch.load(checkpoint)
    checkpoint.unlink()
    model, trainer = saving("watched")
    loop = type(trainer.fit_loop.epoch_loop.automatic_optimization)
    before = loop.run, lightning.Trainer.fit
    with gradviz.watch(trainer):
        assert b"gradviz" not in pickle.dumps(trainer)
        fit(model, trainer)
    assert (loop.run, lightning.Trainer.fit) == before
    assert all(torch.load(checkpoint)[key] == expected[key] for key in ("loops", "callbacks"))
    logs = [(home / name / "lightning_logs/version_0/metrics.csv").read_text() for name in ("plain", "watched")]
    assert logs[0] == logs[1]
    assert stopped(*made(max_epochs=2), BAD_BATCH, ckpt_path=checkpoint).step == 12 + BAD_BATCH


def test_a_search_for_the_learning_rate_may_diverge():
    model, trainer = made()
    loader = torch.utils.data.DataLoader(rows(bad_row=13), batch_size=4)
    with gradviz.watch(trainer):
        finder = Tuner(trainer).lr_find(model, loader, num_training=6, update_attr=False)
        fit(model, trainer)
    assert math.isnan(finder.results["loss"][-1]) and trainer.global_step == 12


def test_a_toggle_works_after_the_trainer_has_ended():
    report = stopped(*made(), BAD_BATCH).report
    assert "nonfinite_backward" not in [each.kind for each in report.rerun(stop=[report.findings[0].node]).findings]


def test_another_trainer_is_not_watched_and_that_is_said_at_once():
    (_, watched), (model, other) = made(), made()
    with gradviz.watch(watched), pytest.warns(RuntimeWarning, match="not what the watcher was given") as caught:
        weights, *_ = fit(model, other, BAD_BATCH)
    assert weights["net.0.weight"].isnan().all()
    assert [each.filename for each in caught if each.category is RuntimeWarning] == [__file__]


def test_a_block_without_training_says_so():
    with pytest.warns(RuntimeWarning, match="nothing was watched: call its `fit`"), gradviz.watch(made()[1]):
        pass


def test_what_is_no_step_is_refused():
    model, trainer = made()
    for target, words in ((trainer.fit, "whole training"), (lightning.Trainer, "The class"), (model, "is a module")):
        with pytest.raises(TypeError, match=words):
            gradviz.watch(target)


@pytest.mark.parametrize("strategy", ["ddp_spawn", "ddp_notebook"])
def test_a_strategy_that_cannot_be_watched_is_named_before_the_training(strategy):
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy, **QUIET)
    with pytest.raises(RuntimeWarning, match="spawned or forked"), gradviz.watch(trainer):
        pytest.fail("The block began without a warning.")


SCRIPT = f"""
import contextlib, torch, lightning, gradviz

class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, x, index):
        return (self.layer(x).square().mean() * (index != bad_index)).sqrt()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

for bad_index in BAD_INDICES:
    model, trainer = Net(), lightning.Trainer(max_epochs=1, **{QUIET})
    with BLOCK:
        trainer.fit(model, torch.utils.data.DataLoader(torch.randn(40, 4), batch_size=4))
"""


@pytest.mark.parametrize("block", ["contextlib.nullcontext()", "gradviz.watch(trainer)"])
def test_a_script_is_watched_by_itself(block):
    script = SCRIPT.replace("BLOCK", block)
    assert run_watched(script.replace("BAD_INDICES", "[None, None]")).steps == 20
    outcome = run_watched(script.replace("BAD_INDICES", "[None, 7]"))
    assert outcome.bad_step.step == 7 and "index != bad_index" in outcome.culprit
    assert outcome.names["model"].layer.weight.isfinite().all()


@pytest.mark.slow
def test_the_workers_that_lightning_starts_are_watched_too(home):
    script = SCRIPT.replace("BLOCK", "contextlib.nullcontext()").replace("BAD_INDICES", "[3]")
    script = script.replace("max_epochs=1", "max_epochs=1, accelerator='cpu', devices=2, strategy='ddp'")
    (home / "train.py").write_text(script.replace("!= bad_index", "!= bad_index * self.global_rank or not index"))
    done = run_python("-m", "gradviz", "run", "--watch", "train.py", folder=home)
    assert done.returncode == 1 and done.stdout.count("Step 3, worker 1") == 1, done.stdout + done.stderr
