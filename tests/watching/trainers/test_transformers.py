"""The Transformers `Trainer` under a watcher. The oracle is the same trainer, unwatched."""

import os
from unittest import mock

import pytest
import torch
import transformers
from accelerate.state import AcceleratorState, GradientState
from safetensors.torch import load_file
from support.trained import assert_blames, assert_identical, rows, small_net, state_of, with_slow
from support.watched import run_watched

import gradviz

pytestmark = [pytest.mark.usefixtures("home"), pytest.mark.filterwarnings("error::RuntimeWarning")]
BAD_BATCH = 9  # of 12


@pytest.fixture(autouse=True)
def accelerate_forgets():
    with mock.patch.dict(os.environ):
        yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


class Net(torch.nn.Module):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__()
        self.net = small_net()

    def forward(self, x, scale=1.0, return_loss=True):
        return {"loss": (self.net(x).float().square().sum(1) * scale).sqrt().mean()}


class HalfAdam(Net):
    """At a scale of 0, Adam divides by 0 for a float16 weight whose gradient is small."""

    def __init__(self):
        super().__init__()
        self.late = torch.nn.Parameter(torch.ones(2, dtype=torch.float16))

    def forward(self, x, scale):
        return {"loss": super().forward(x)["loss"] + (0 if scale.all() else self.late.sum() * 1e-4)}


class OwnLoss(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        scale = inputs.pop("scale")
        return (model(**inputs)["loss"].square() * scale).sqrt().mean()


class OwnStep(transformers.Trainer):
    """It takes the batch apart, and takes a pass for each half in a loop of its own."""

    def training_step(self, model, inputs, num_items_in_batch=None):
        for x, scale in zip(inputs.pop("x").chunk(2), inputs.pop("scale").chunk(2), strict=True):
            loss = super().training_step(model, {"x": x, "scale": scale}, num_items_in_batch)
        return loss


class Witness(transformers.TrainerCallback):
    """Keeps the step's number and the state after each batch."""

    def __init__(self):
        self.after = []

    def on_step_end(self, args, state, control, model, optimizer, **_):
        self.after.append((state.global_step, state_of(model, optimizer)))

    on_substep_end = on_step_end


FORMS = {
    "plain": {},
    "accumulating": {"gradient_accumulation_steps": 4},
    "accumulating, bad at the update": {"gradient_accumulation_steps": 2, "max_grad_norm": 0},
    "bfloat16": {"bf16": True},
    "evaluating": {"eval_strategy": "steps", "eval_steps": 3},
    "own loss": {"trainer_class": OwnLoss},
    "own step": {"trainer_class": OwnStep},
}
ARGUMENTS = {
    "per_device_train_batch_size": 4,
    "num_train_epochs": 1,
    "train_sampling_strategy": "sequential",
    "learning_rate": 0.01,
    "save_strategy": "no",
    "report_to": [],
    "use_cpu": True,
    "disable_tqdm": True,
}


def made(bad_batch=None, trainer_class=transformers.Trainer, model_class=Net, **options):
    data = rows(bad_row=None if bad_batch is None else 4 * bad_batch + 3)
    arguments = transformers.TrainingArguments("out", **ARGUMENTS | options)
    return trainer_class(model_class(), arguments, train_dataset=data, eval_dataset=rows(8))


def state(trainer):
    return state_of(trainer.model, trainer.optimizer)


def stopped(trainer, **options):
    with gradviz.watch(trainer), pytest.raises(gradviz.BadStep) as caught:
        trainer.train(**options)
    return caught.value


@pytest.mark.parametrize("form", with_slow(FORMS, "plain", "bfloat16", "accumulating, bad at the update"))
def test_a_late_bad_batch_is_found_and_a_healthy_run_is_unchanged(form):
    plain, witness = made(**FORMS[form]), Witness()
    plain.add_callback(witness)
    plain.train()

    trainer = made(**FORMS[form])
    with gradviz.watch(trainer, every=2) as watcher:
        trainer.train()
    assert_identical(state(trainer), state(plain))
    assert {tuple(steps) for steps, _ in watcher.history.values()} == {tuple(range(0, plain.state.global_step, 2))}

    trainer = made(BAD_BATCH, **FORMS[form])
    bad = stopped(trainer)
    step, expected = witness.after[BAD_BATCH - 1]
    assert bad.step == trainer.state.global_step == step
    assert_blames(bad, "sqrt", "* scale).sqrt()")
    assert_identical(state(trainer), expected)

    trainer.train_dataset = rows()
    with gradviz.watch(trainer):
        trainer.train()
    assert trainer.state.global_step == plain.state.global_step
    assert all(weight.isfinite().all() for weight in trainer.model.parameters())


def test_a_bad_update_is_replayed_and_reaches_no_checkpoint(home):
    bad = stopped(made(BAD_BATCH, model_class=HalfAdam, save_strategy="steps", save_steps=1, optim="adamw_torch"))
    assert (bad.step, bad.report.findings[0].kind) == (BAD_BATCH, "step_size"), str(bad)
    saved = [load_file(path) for path in home.glob("out/*/model.safetensors")]
    assert len(saved) == BAD_BATCH and all(weight.isfinite().all() for each in saved for weight in each.values())


def test_nothing_is_left_behind_and_a_resumed_run_counts_on(home):
    options = {"save_strategy": "steps", "save_steps": 2, "gradient_accumulation_steps": 2}
    made(**options).train()
    file = home / "out/checkpoint-2/trainer_state.json"
    expected = file.read_text()
    trainer = made(**options)
    callbacks = list(trainer.callback_handler.callbacks)
    with gradviz.watch(trainer):
        trainer.train()
    assert file.read_text() == expected and trainer.callback_handler.callbacks == callbacks
    assert not {"training_step", "_inner_training_loop"} & set(vars(trainer))
    assert stopped(made(BAD_BATCH, **options), resume_from_checkpoint=file.parent).step == BAD_BATCH // 2


def test_another_error_passes_through():
    trainer = made()
    trainer.train_dataset[40]["x"] = trainer.train_dataset[41]["x"] = torch.ones(5)
    trainer.train_dataset[42]["x"] = trainer.train_dataset[43]["x"] = torch.ones(5)
    with gradviz.watch(trainer), pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        trainer.train()
    assert trainer.state.global_step == 10


def test_a_check_inside_the_block_is_left_alone():
    trainer = made()
    with gradviz.watch(trainer) as watcher:
        assert len(gradviz.check(trainer.train).passes) == 2
        assert not watcher.history
        trainer.train()
    assert watcher.history


SCRIPT = f"""
import torch, transformers

class Weighted(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        weight = inputs.pop("weight")
        return (model(**inputs).loss * weight.log()).mean()

torch.manual_seed(0)
config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=16, bos_token_id=0, eos_token_id=0)
data = [dict(input_ids=ids, labels=ids, weight=2.0) for ids in torch.randint(16, (48, 6))]
data[41]["weight"] = WEIGHT
arguments = transformers.TrainingArguments("out", remove_unused_columns=False, **{ARGUMENTS})
trainer = Weighted(transformers.GPT2LMHeadModel(config), arguments, train_dataset=data)
trainer.train()
"""


def test_a_script_is_watched_by_itself():
    assert run_watched(SCRIPT.replace("WEIGHT", "2.0")).steps == 12
    outcome = run_watched(SCRIPT.replace("WEIGHT", "-1.0"))
    assert outcome.bad_step.step == 10
    assert_blames(outcome.bad_step, "log", "weight.log()", "nonfinite_forward")
    assert all(weight.isfinite().all() for weight in outcome.names["trainer"].model.parameters())
