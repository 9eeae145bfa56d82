"""Gymnasium's vector and single contracts over a simulation of either world."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, iterate

from citynav.envs.simulation import AnySimulation
from citynav.envs.streets import ACTIONS
from citynav.errors import CitynavError

Arrays = dict[str, np.ndarray]


def check_render_mode(render_mode: str | None, metadata: dict[str, Any]) -> str | None:
    if render_mode not in (None, *metadata["render_modes"]):
        known = ", ".join(metadata["render_modes"])
        raise CitynavError(f"render_mode {render_mode!r} is unknown: use {known}")
    return render_mode


class BatchEnv(VectorEnv, ABC):
    metadata: dict[str, Any] = {"render_fps": 10, "autoreset_mode": AutoresetMode.NEXT_STEP}  # noqa: RUF012

    def __init__(
        self, simulation: AnySimulation, space: gymnasium.Space, render_mode: str | None
    ) -> None:
        self.simulation = simulation
        self.render_mode = check_render_mode(render_mode, self.metadata)
        self.num_envs = len(simulation.poses.node)
        self.single_action_space = gymnasium.spaces.Discrete(ACTIONS)
        self.single_observation_space = space
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self.observation_space = batch_space(space, self.num_envs)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, Arrays]:
        super().reset(seed=seed)
        self.simulation.reset(int(self.np_random.integers(2**63)))
        return self._observation(), self._info()

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, Arrays]:
        self.simulation.step(np.asarray(actions))
        task_step = self.simulation.task_step
        reward, terminated = task_step.reward.astype(np.float64), task_step.terminal.copy()
        truncated = self.simulation.poses.last & ~terminated
        return self._observation(), reward, terminated, truncated, self._info()

    def render(self) -> tuple[Any, ...] | None:
        return tuple(self._frames()) if self.render_mode else None

    @abstractmethod
    def _observation(self) -> Any: ...

    @abstractmethod
    def _frames(self) -> Iterable[Any]: ...

    def _info_values(self) -> Arrays:
        return {"goal_reward": self.simulation.task_step.goal_reward.astype(np.float64)}

    def _info(self) -> Arrays:
        values = self._info_values()
        return values | {f"_{key}": np.ones(self.num_envs, bool) for key in values}


class OneOfBatch(gymnasium.Env):
    """A batch of one as a single environment."""

    metadata: dict[str, Any] = {"render_fps": 10}  # noqa: RUF012

    def __init__(self, batch: BatchEnv) -> None:
        self._batch, self._running = batch, False
        self.render_mode = batch.render_mode
        self.action_space = batch.single_action_space
        self.observation_space = batch.single_observation_space

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, float]]:
        super().reset(seed=seed)
        self._batch.np_random, self._running = self.np_random, True
        return self._only(*self._batch.reset())

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, float]]:
        if not self._running:
            raise gymnasium.error.ResetNeeded("no episode is running: call reset()")
        observations, reward, terminated, truncated, infos = self._batch.step([action])
        observation, info = self._only(observations, infos)
        self._running = not (terminated[0] or truncated[0])
        return observation, float(reward[0]), bool(terminated[0]), bool(truncated[0]), info

    def render(self) -> Any:
        frames = self._batch.render()
        return frames[0] if frames else None

    def _only(self, observations: Any, infos: Arrays) -> tuple[Any, dict[str, float]]:
        info = {key: float(values[0]) for key, values in infos.items() if not key.startswith("_")}
        return next(iterate(self._batch.observation_space, observations)), info
