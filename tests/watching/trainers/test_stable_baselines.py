"""Stable-Baselines3 under a watcher. The oracle is the same agent, unwatched."""

import zipfile

import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.torch_layers import FlattenExtractor
from support.trained import assert_blames, assert_identical, state_of, with_slow
from support.watched import run_watched

import gradviz

pytestmark = [pytest.mark.usefixtures("home"), pytest.mark.filterwarnings("error::RuntimeWarning")]
OFF_POLICY = {"learning_starts": 8, "batch_size": 4, "buffer_size": 64}
FORMS = {
    "PPO": (sb3.PPO, "CartPole-v1", {"n_steps": 8, "batch_size": 4, "n_epochs": 2}),
    "A2C": (sb3.A2C, "CartPole-v1", {"n_steps": 2}),
    "DQN": (sb3.DQN, "CartPole-v1", OFF_POLICY | {"train_freq": 1}),
    "SAC": (sb3.SAC, "Pendulum-v1", OFF_POLICY),
    "SAC, several steps at once": (sb3.SAC, "Pendulum-v1", OFF_POLICY | {"train_freq": 4, "gradient_steps": 4}),
    "TD3": (sb3.TD3, "Pendulum-v1", OFF_POLICY),
    "TD3, several steps at once": (sb3.TD3, "Pendulum-v1", OFF_POLICY | {"train_freq": 4, "gradient_steps": 4}),
}
BAD_STEP = 9


class Features(FlattenExtractor):
    """Its gradient is NaN whenever `is_good` says no."""

    def __init__(self, space):
        super().__init__(space)
        self.gain = torch.nn.Parameter(torch.ones(()))
        self.is_good = lambda: True

    def forward(self, observations):
        return super().forward(observations) * (self.gain * self.is_good()).sqrt()


def made(form, bad_step=None):
    algorithm, environment, options = FORMS[form]
    policy = {"net_arch": [8], "features_extractor_class": Features}
    agent = algorithm("MlpPolicy", environment, policy_kwargs=policy, seed=0, **options)
    if bad_step is not None:
        # An actor-critic's actor is made bad: the critic has then had its update, which must be undone.
        net = getattr(agent, "actor", getattr(agent, "q_net", agent.policy))
        clock, is_late = optimizers(agent)[0], algorithm is sb3.TD3  # TD3 runs its actor after the critic's update
        net.features_extractor.is_good = lambda: not torch.is_grad_enabled() or updates(clock) < bad_step + is_late
    return agent


def updates(optimizer):
    return max((int(state["step"]) for state in optimizer.state.values()), default=0)


def optimizers(agent):
    if not hasattr(agent, "critic"):
        return [agent.policy.optimizer]
    return [agent.critic.optimizer, agent.actor.optimizer, *filter(None, [getattr(agent, "ent_coef_optimizer", None)])]


def moments(agent):
    return state_of(agent.policy, *optimizers(agent))


class Enough(Exception):
    pass


def before_step(form, step):
    """The state of an unwatched agent when it is about to make the first update of this step."""
    agent = made(form)

    def stop(*_):
        if updates(optimizers(agent)[0]) == step:
            raise Enough

    (getattr(agent, "ent_coef_optimizer", None) or optimizers(agent)[0]).register_step_pre_hook(stop)
    with pytest.raises(Enough):
        agent.learn(24)
    return moments(agent)


@pytest.mark.parametrize("form", with_slow(FORMS, "SAC, several steps at once", "TD3"))
def test_a_late_bad_step_is_found_and_a_healthy_run_is_unchanged(form):
    plain = made(form).learn(24)
    agent = made(form)
    with gradviz.watch(agent, every=4) as watcher:
        agent.learn(24)
    assert_identical(moments(agent), moments(plain))
    assert max(steps[-1] for steps, _ in watcher.history.values()) == updates(optimizers(plain)[0]) - 4

    expected = before_step(form, BAD_STEP)
    agent = made(form, BAD_STEP)
    with gradviz.watch(agent), pytest.raises(gradviz.BadStep) as caught:
        agent.learn(24)
    assert caught.value.step == BAD_STEP
    assert_blames(caught.value, "sqrt", "self.is_good()).sqrt()")
    assert_identical(moments(agent), expected)
    assert set(caught.value.report.parameters) & set(dict(agent.policy.named_parameters()))

    for module in agent.policy.modules():
        module.is_good = lambda: True
    with gradviz.watch(agent):
        agent.learn(8, reset_num_timesteps=False)
    assert updates(optimizers(agent)[0]) > BAD_STEP and all(each.isfinite().all() for each in agent.policy.parameters())


@pytest.mark.parametrize("form", ["PPO", "SAC, several steps at once"])
def test_a_bad_step_that_is_the_first_after_a_rollout(form):
    agent = made(form, 8)
    with gradviz.watch(agent), pytest.raises(gradviz.BadStep) as caught:
        agent.learn(24)
    assert caught.value.step == 8 and caught.value.report.exception is None
    assert_blames(caught.value, "sqrt", "self.is_good()).sqrt()")
    assert_identical(moments(agent), before_step(form, 8))


@pytest.mark.parametrize("form", ["PPO", "DQN"])
def test_an_agent_that_has_trained_counts_on_and_saves_nothing_of_the_watcher(form):
    agent = made(form, BAD_STEP).learn(16)
    with gradviz.watch(agent):
        with pytest.raises(gradviz.BadStep) as caught:
            agent.learn(16, reset_num_timesteps=False)
        agent.save("agent.zip")
    assert caught.value.step == BAD_STEP
    assert b"gradviz" not in zipfile.ZipFile("agent.zip").read("data")


SCRIPT = """
import gymnasium, stable_baselines3

class Rewards(gymnasium.RewardWrapper):
    count = 0

    def reward(self, reward):
        self.count += 1
        return REWARD if self.count == 20 else reward

environment = Rewards(gymnasium.make("CartPole-v1"))
agent = stable_baselines3.PPO("MlpPolicy", environment, n_steps=8, batch_size=4, n_epochs=2, seed=0)
for _ in range(4):
    agent.learn(8, reset_num_timesteps=False)
"""


def test_a_script_is_watched_by_itself():
    assert run_watched(SCRIPT.replace("REWARD", "1.0")).steps == 16
    outcome = run_watched(SCRIPT.replace("REWARD", "float('nan')"))
    assert outcome.bad_step.step == 8 and outcome.bad_step.report.findings[0].kind == "nonfinite_forward"
    assert all(weight.isfinite().all() for weight in outcome.names["agent"].policy.parameters())
