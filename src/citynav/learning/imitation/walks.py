"""The survey's walks, on which the goal pathway learns to add up what it sees. Not in the paper.

They are led by the oracle and not by the policy, so they need neither nodes nor the policy LSTM.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from typing_extensions import Unpack

from citynav.agents.devices import upload
from citynav.agents.networks.citynav import HIDDEN, CityNav, Inputs
from citynav.city.store import City
from citynav.envs.planner import Planner, action_regrets
from citynav.envs.roaming import RoamingSettings
from citynav.envs.simulation import Simulation
from citynav.envs.streets import ACTIONS, heading_bin
from citynav.envs.tasks.task import TaskSettings
from citynav.envs.world import Poses, WorldSettings
from citynav.learning.imitation.drill import Questions
from citynav.learning.imitation.survey import Shard
from citynav.learning.imitation.teacher import Teacher
from citynav.learning.impala.losses import label_loss
from citynav.perception.training_views import TrainingViews

_COSTS = {"walk_direction": 3.0, "walk_place": 3.0, "walk_heading": 1.0, "walk_drill": 1.0}
_UNROLL_STEPS = 16
_EPISODE_UNROLLS = 8
_STRAY_CHANCE = 0.2  # of a random action, since a learner's route is not the oracle's


class _Walk(NamedTuple):
    """One unroll of B walkers. The arrays lead with `[T, B]`."""

    seen: np.ndarray
    inputs: Inputs
    node: np.ndarray
    bearing_deg: np.ndarray
    turn_regrets: np.ndarray
    questions: Questions  # about the last step


class Walkers:
    """In the city of the network's `pathway`. Shards' losses must be taken in their order."""

    def __init__(
        self,
        network: CityNav,
        pathway: int,
        teacher: Teacher,
        city: City,
        task: TaskSettings,
        roaming: RoamingSettings | None,
        views: TrainingViews,
        count: int,
        seed: int,
    ) -> None:
        self._encode, self._pathway = (
            partial(network.encode, pathway=pathway),
            network.pathway(pathway),
        )
        self._teacher, self._views, self._rng = teacher, views, np.random.default_rng(seed)
        # With its last observation an episode is whole unrolls, so none starts inside one.
        steps = _EPISODE_UNROLLS * _UNROLL_STEPS - 1
        world = WorldSettings(agents=count, episode_steps=steps, stagger_steps=_UNROLL_STEPS)
        self._now = Simulation(city, world, task, seed, roaming=roaming)
        self._planner, self._action = Planner(city.graph, task, count), np.zeros(count, np.int64)
        self._state = torch.zeros(count, 2, HIDDEN, device=self._pathway.code_mean.device)

    def draw(self) -> Shard:
        poses, *columns = zip(*(self._step() for _ in range(_UNROLL_STEPS)), strict=True)
        seen, goal, last_action, last_reward, regrets = map(np.stack, columns)
        node, bearing_deg, first = map(np.stack, zip(*(each[:3] for each in poses), strict=True))
        told = (
            upload(each, self._state.device) for each in (goal, last_action, last_reward, first)
        )
        questions = self._teacher.drill.ask(
            node[-1], bearing_deg[-1], self._teacher.ways(poses[-1].xy_m, bearing_deg[-1])
        )
        walk = _Walk(seen, Inputs(*told), node, bearing_deg, regrets, questions)
        return Shard(node.size, partial(self._losses, walk), _COSTS)

    def _losses(self, walk: _Walk) -> dict[str, Tensor]:
        """Each is `[B]`, a mean over the steps."""
        teacher, device = self._teacher, self._state.device
        seen = upload(walk.seen, device)
        features = self._encode(seen.flatten(0, 1)).unflatten(0, seen.shape[:2])
        hidden, state = self._pathway(features, walk.inputs, walk.inputs.past(), self._state)
        self._state = state.detach()
        message = self._pathway.bottleneck(hidden)
        losses = teacher.pathway_losses(hidden, message, walk.node, walk.turn_regrets)
        if head := self._pathway.heading:
            losses["heading"] = label_loss(
                head(hidden), upload(heading_bin(walk.bearing_deg), device)
            )
        losses = {name: loss.mean(dim=0) for name, loss in losses.items()}
        losses["drill"] = teacher.mark(features[-1], walk.questions)
        return {f"walk_{name}": loss for name, loss in losses.items()}

    def _step(self) -> tuple[Poses, Unpack[tuple[np.ndarray, ...]]]:
        now, last_action = self._now, self._action
        poses, told = now.poses, now.task_step
        seen = self._views.of_episodes(poses, now.views)
        ways = self._teacher.ways(poses.xy_m, poses.bearing_deg)
        regrets = self._planner.follow(
            poses.node, poses.bearing_deg, poses.first, told.goal_node, ways
        )
        ties = self._rng.random((len(last_action), ACTIONS)) / 2
        strays = self._rng.random(len(last_action)) < _STRAY_CHANCE
        self._action = np.where(strays[:, None], ties, action_regrets(regrets) + ties).argmin(
            axis=1
        )
        now.step(self._action)
        return poses, seen, told.goal_code, last_action, told.reward, regrets
