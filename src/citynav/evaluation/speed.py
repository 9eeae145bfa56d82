"""Measuring the speed of a run's parts, in agent steps a second.

`python -m citynav.evaluation.speed PART RUN SECONDS [TRUSTED...]` prints one.
"""

import sys
import time
from collections.abc import Callable

import numpy as np
import torch

from citynav.agents.actor import Actor
from citynav.agents.devices import pick_device
from citynav.envs.world import ACTIONS
from citynav.learning.in_process import World
from citynav.learning.run import Run, open_run
from citynav.learning.trainer import Trainer
from citynav.machine import keep_large_blocks, use_one_core
from citynav.user_classes import trusting

_WARM_UP_SHARE = 0.25


def simulator(run: Run, seconds: float) -> float:
    """Time the simulator on the CPU, with random actions, and rewards and a view at every step."""
    world, rng = World(run, 0, torch.device("cpu")), np.random.default_rng(0)
    for city in run.open_cities():
        city.panoramas[:, 0, ::8].max()  # a long run has mapped every page
    agents = run.config.world.agents

    def step() -> None:
        world.now.step(rng.integers(ACTIONS, size=agents))
        world.views()

    return agents / _mean_s(lambda: _timed(step), seconds)


def inference(run: Run, seconds: float) -> float:
    """Time an untrained policy on its own rollouts, with new weights after each unroll."""
    device, config = pick_device(run.config.device), run.config
    trainer, world = Trainer(run, device), World(run, 0, device)
    actor, now = Actor(trainer.first_weights(), device, 0, training=True), world.now
    weights = trainer.weights()

    def lap() -> float:
        total_s = _timed(lambda: actor.load(weights))
        for _ in range(config.learner.unroll_steps):
            views, task_step, start_s = world.views(), now.task_step, time.perf_counter()
            policy_output = actor.act(views, task_step.goal_code, task_step.reward, now.poses.first)
            total_s += time.perf_counter() - start_s
            now.step(policy_output.action.numpy())
        return total_s

    return config.batch_steps / _mean_s(lap, seconds)


def learner(run: Run, seconds: float) -> float:
    """Time the learner's updates on an untrained policy's rollouts."""
    device, config = pick_device(run.config.device), run.config
    trainer, world = Trainer(run, device), World(run, 0, device)
    actor = Actor(trainer.first_weights(), device, 0, training=True)

    def lap() -> float:
        steps = [world.step(actor, trainer.needs_views) for _ in range(config.learner.unroll_steps)]
        return _timed(lambda: [trainer.add([step]) for step in steps])

    with trainer.session():
        trainer.add([world.step(actor, trainer.needs_views)])
        return config.batch_steps / _mean_s(lap, seconds)


_PARTS = {"simulator": simulator, "inference": inference, "learner": learner}


def _timed(work: Callable[[], object]) -> float:
    start_s = time.perf_counter()
    work()
    return time.perf_counter() - start_s


def _mean_s(lap: Callable[[], float], seconds: float) -> float:
    """The mean of the times that `lap` returns, after a first lap and a warm-up."""
    lap()
    for span_s in (_WARM_UP_SHARE * seconds, seconds):
        end_s, laps_s = time.monotonic() + span_s, [lap()]
        while time.monotonic() < end_s:
            laps_s.append(lap())
    return float(np.mean(laps_s))


if __name__ == "__main__":
    keep_large_blocks()
    use_one_core()
    torch.set_num_threads(1)
    with trusting(sys.argv[4:]):
        print(_PARTS[sys.argv[1]](open_run(sys.argv[2]), float(sys.argv[3])))
