"""Stable-Baselines3: a step is one iteration of the loop in `train`, of which its callbacks hear nothing."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from gradviz.record.cpython.patches import Patches
from gradviz.record.readings import StepCall
from gradviz.record.request import Target
from gradviz.record.run import is_checking
from gradviz.watching.loops import LoopWatcher
from gradviz.watching.steps import Steps


def adapt(agent: Any, steps: Steps, patches: Patches) -> None:
    """Patch the class, and not the agent, whose attributes `save` pickles."""

    def train(original: Callable[..., Any], owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if owner is not agent or is_checking():
            return original(owner, *args, **kwargs)
        steps.count = _updates_made(agent, steps.count)
        names = partial(dict[str, object], policy=agent.policy, model=agent)
        go_back = partial(setattr, agent, "_n_updates", agent._n_updates)
        call = StepCall(original, (agent, *args), kwargs, names, go_back)
        if kwargs.get("gradient_steps") == 1:  # as by default, when finding the loop each time would be slow
            return steps.run(call)
        call.target = Target(partial(original, agent, *args, **kwargs), names=names)  # for a bad first iteration
        return LoopWatcher(steps, call).run()

    patches.wrap(type(agent), "train", train)


def _updates_made(agent: Any, seen: int) -> int:
    """Count the agent's updates. One that trains in epochs counts only those, so there its optimizer is asked."""
    if not hasattr(agent, "n_epochs"):
        return int(agent._n_updates)
    states = getattr(getattr(agent.policy, "optimizer", None), "state", {}).values()
    return next((int(state["step"]) for state in states if "step" in state), seen)
