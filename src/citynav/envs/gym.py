"""The courier task under Gymnasium's contracts."""

from os import PathLike
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from citynav.city.projection import VIEW_SHAPE
from citynav.city.store import open_city
from citynav.envs.courier import TaskSettings
from citynav.envs.simulation import Simulation
from citynav.envs.streets import ACTIONS
from citynav.envs.world import WorldSettings
from citynav.errors import CitynavError
from citynav.settings import validate

Arrays = dict[str, np.ndarray]


class CourierVectorEnv(VectorEnv):
    """`num_envs` couriers in one city. `task` takes the fields of `TaskSettings`."""

    metadata = {  # noqa: RUF012
        "render_modes": ["rgb_array"],
        "render_fps": 10,
        "autoreset_mode": AutoresetMode.NEXT_STEP,
    }

    def __init__(
        self,
        city: str | PathLike[str],
        num_envs: int = 1,
        episode_steps: int = 1000,
        render_mode: str | None = None,
        **task: float,
    ) -> None:
        if render_mode not in (None, "rgb_array"):
            raise CitynavError(f"render_mode {render_mode!r} is unknown: use 'rgb_array'")
        world = validate(WorldSettings, {"agents": num_envs, "episode_steps": episode_steps})
        self._simulation = Simulation(open_city(city), world, validate(TaskSettings, task), seed=0)
        goal_shape = self._simulation.deliveries.goal_code.shape[1:]
        self.num_envs, self.render_mode = num_envs, render_mode
        self.single_action_space = spaces.Discrete(ACTIONS)
        self.single_observation_space = spaces.Dict(
            view=spaces.Box(0, 255, VIEW_SHAPE, np.uint8), goal=spaces.Box(0, 1, goal_shape)
        )
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.observation_space = batch_space(self.single_observation_space, num_envs)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Arrays, Arrays]:
        super().reset(seed=seed)
        self._simulation.reset(int(self.np_random.integers(2**63)))
        return self._observation(), self._info()

    def step(self, actions: Any) -> tuple[Arrays, np.ndarray, np.ndarray, np.ndarray, Arrays]:
        self._simulation.step(np.asarray(actions))
        reward = self._simulation.deliveries.reward.astype(np.float64)
        truncated = self._simulation.poses.last.copy()
        return self._observation(), reward, np.zeros_like(truncated), truncated, self._info()

    def render(self) -> tuple[Any, ...] | None:
        return tuple(self._simulation.views()) if self.render_mode else None

    def _observation(self) -> Arrays:
        return {"view": self._simulation.views(), "goal": self._simulation.deliveries.goal_code}

    def _info(self) -> Arrays:
        graph, poses = self._simulation.city.graph, self._simulation.poses
        deliveries = self._simulation.deliveries
        info = {
            "goal_reward": deliveries.goal_reward.astype(np.float64),
            "lat": graph.lat_deg[poses.node],
            "lng": graph.lng_deg[poses.node],
            "bearing_deg": poses.bearing_deg.copy(),
            "goal_lat": graph.lat_deg[deliveries.goal_node],
            "goal_lng": graph.lng_deg[deliveries.goal_node],
        }
        return info | {f"_{key}": np.ones(self.num_envs, bool) for key in info}


class CourierEnv(gymnasium.Env):
    """One courier. Takes the vector environment's arguments, but for `num_envs`."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, city: str | PathLike[str], **options: Any) -> None:
        self._batch = CourierVectorEnv(city, 1, **options)
        self._running = False
        self.render_mode = self._batch.render_mode
        self.action_space = self._batch.single_action_space
        self.observation_space = self._batch.single_observation_space

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Arrays, dict[str, float]]:
        super().reset(seed=seed)
        self._batch.np_random, self._running = self.np_random, True
        return _only(*self._batch.reset())

    def step(self, action: Any) -> tuple[Arrays, float, bool, bool, dict[str, float]]:
        if not self._running:
            raise gymnasium.error.ResetNeeded("no episode is running: call reset()")
        observations, reward, _, truncated, infos = self._batch.step([action])
        observation, info = _only(observations, infos)
        self._running = not truncated[0]
        return observation, float(reward[0]), False, bool(truncated[0]), info

    def render(self) -> Any:
        frames = self._batch.render()
        return frames[0] if frames else None


def _only(observations: Arrays, infos: Arrays) -> tuple[Arrays, dict[str, float]]:
    info = {key: float(values[0]) for key, values in infos.items() if not key.startswith("_")}
    return {key: values[0] for key, values in observations.items()}, info
