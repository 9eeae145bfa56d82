"""Gymnasium's vector and single contracts over a simulation of either world."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, ClassVar

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, iterate

from citynav.envs.simulation import AnySimulation
from citynav.envs.streets import ACTIONS
from citynav.envs.world import ANYWHERE, Placements
from citynav.errors import CitynavError
from citynav.settings import nearest

Arrays = dict[str, np.ndarray]


def check_render_mode(render_mode: str | None, metadata: dict[str, Any]) -> str | None:
    if render_mode not in (None, *metadata["render_modes"]):
        known = ", ".join(metadata["render_modes"])
        raise CitynavError(f"render_mode {render_mode!r} is unknown: use {known}")
    return render_mode


def check_options(options: Mapping[str, Any] | None, known: Iterable[str]) -> Mapping[str, Any]:
    """Those of `reset`."""
    known, options = list(known), {} if options is None else options
    if not isinstance(options, Mapping):
        raise CitynavError(f"options is {options!r}, not a dict")
    for name in options.keys() - known:
        advice = nearest(str(name), known) or f"; it takes {', '.join(known) or 'none'}"
        raise CitynavError(f"{name} is not an option of reset{advice}")
    return options


def episode_length(episode_steps: int | None, max_episode_steps: int | None, default: int) -> int:
    """`make_vec` hands Gymnasium's limit on, and the shorter of the two counts, as in `make`."""
    given = [steps for steps in (episode_steps, max_episode_steps) if steps is not None]
    return min(given, default=default)


def _split_seeds(seed: Any, which: np.ndarray) -> tuple[int | None, dict[int, int]]:
    """The seed of what the agents share, and those of the agents marked in `which` `[B]`."""
    if not isinstance(seed, Sequence | np.ndarray):
        return seed, {}
    valid = [each is None or (isinstance(each, Integral) and int(each) >= 0) for each in seed]
    if valid != [True] * len(which):
        raise CitynavError(f"seed must be a whole number from 0, or {len(which)} such, not {seed}")
    own = {n: int(each) for n, each in enumerate(seed) if which[n] and each is not None}
    if len(own) < len(which):
        return None, own
    return _simulation_seed(np.random.default_rng(list(own.values()))), own


def _simulation_seed(rng: np.random.Generator) -> int:
    return int(rng.integers(2**63))


class BatchEnv(VectorEnv, ABC):
    metadata: dict[str, Any] = {"render_fps": 10, "autoreset_mode": AutoresetMode.NEXT_STEP}  # noqa: RUF012
    placing: ClassVar[tuple[str, ...]] = ()  # the options of `reset` that `_placements` reads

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
        self,
        *,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> tuple[Any, Arrays]:
        """With the option `reset_mask`, bool `[num_envs]`, only those agents start again.

        With a list of seeds, each agent starts as a single environment does from its seed.
        """
        given = check_options(options, ["reset_mask", *self.placing])
        which = np.asarray(given.get("reset_mask", np.ones(self.num_envs, bool)))
        if which.dtype != bool or which.shape != (self.num_envs,):
            raise CitynavError(f"reset_mask must be {self.num_envs} booleans, not {which}")
        seed, own_seeds = _split_seeds(seed, which)
        super().reset(seed=seed)
        drawn = _simulation_seed(self.np_random)
        placed = self._placements(given, which)
        if which.all():
            self.simulation.reset(drawn)
        for agent, own in own_seeds.items():
            self.simulation.seed_alone(agent, _simulation_seed(np.random.default_rng(own)))
        if own_seeds or any(placed) or not which.all():
            self.simulation.restart(which, None if seed is None or own_seeds else drawn, placed)
        return self.simulation.observation(), self._info(which)

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, Arrays]:
        self.simulation.step(np.asarray(actions))
        task_step = self.simulation.task_step
        reward, terminated = task_step.reward.astype(np.float64), task_step.terminal.copy()
        truncated = self.simulation.poses.last & ~terminated
        info = self._info(np.ones(self.num_envs, bool))
        return self.simulation.observation(), reward, terminated, truncated, info

    def render(self) -> tuple[Any, ...] | None:
        return tuple(self._frames()) if self.render_mode else None

    def _placements(self, options: Mapping[str, Any], which: np.ndarray) -> Placements:
        return ANYWHERE

    @abstractmethod
    def _frames(self) -> Iterable[Any]: ...

    def _info_values(self) -> Arrays:
        return {"goal_reward": self.simulation.task_step.goal_reward.astype(np.float64)}

    def _info(self, which: np.ndarray) -> Arrays:
        values = self._info_values()
        return values | {f"_{key}": which.copy() for key in values}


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
        check_options(options, self._batch.placing)
        super().reset(seed=seed)
        self._batch.np_random = self.np_random
        observations, infos = self._batch.reset(options=options)
        self._running = True
        return self._only(observations, infos)

    @property
    def simulation(self) -> AnySimulation:
        return self._batch.simulation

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
