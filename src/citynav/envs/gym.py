"""The courier task and GridWorld under Gymnasium's vector and single contracts."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from numbers import Integral
from os import PathLike
from typing import Any, ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, iterate

from citynav.city.projection import FIELD_OF_VIEW_DEG, VIEW_SIZE, ViewSettings
from citynav.city.store import open_city
from citynav.envs.goals import NO_GOAL, Curriculum, start_nodes
from citynav.envs.grid import Board, draw_board
from citynav.envs.simulation import AnySimulation, GridSimulation, Simulation
from citynav.envs.tasks import TaskSettings
from citynav.envs.waypoints import Streets
from citynav.envs.world import ACTIONS, ANYWHERE, Placements, WorldSettings
from citynav.errors import CitynavError
from citynav.settings import nearest, validate
from citynav.user_classes import trusting

Arrays = dict[str, np.ndarray]
_OPTIONS = ("episode_steps", "render_mode")
_COURIER_OPTIONS = (*_OPTIONS, "view_size_px", "view_field_of_view_deg", "curriculum")


def check_render_mode(render_mode: str | None, metadata: dict[str, Any]) -> str | None:
    if render_mode not in (None, *metadata["render_modes"]):
        known = ", ".join(metadata["render_modes"])
        raise CitynavError(f"render_mode {render_mode!r} is unknown: use {known}")
    return render_mode


def _check_options(options: Mapping[str, Any] | None, known: Iterable[str]) -> Mapping[str, Any]:
    """Return the options of `reset`, and raise if any is unknown."""
    known, options = list(known), {} if options is None else options
    if not isinstance(options, Mapping):
        raise CitynavError(f"options is {options!r}, not a dict")
    for name in options.keys() - known:
        advice = nearest(str(name), known) or f"; it takes {', '.join(known) or 'none'}"
        raise CitynavError(f"{name} is not an option of reset{advice}")
    return options


def view_settings(size_px: int, field_of_view_deg: float) -> ViewSettings:
    return validate(ViewSettings, {"size_px": size_px, "field_of_view_deg": field_of_view_deg})


def _world_settings(agents: int, limits: Sequence[int | None], default_steps: int) -> WorldSettings:
    """Build the world's settings. Of our episode limit and Gymnasium's, the shorter counts."""
    steps = min((each for each in limits if each is not None), default=default_steps)
    return validate(WorldSettings, {"agents": agents, "episode_steps": steps})


def _split_seeds(seed: Any, which: np.ndarray) -> tuple[int | None, dict[int, int]]:
    """Split `seed` into one for the batch and, from a list, those of the agents in `which`."""
    if not isinstance(seed, Sequence | np.ndarray):
        return seed, {}
    valid = [each is None or (isinstance(each, Integral) and int(each) >= 0) for each in seed]
    if valid != [True] * len(which):
        raise CitynavError(f"seed must be a whole number from 0, or {len(which)} such, not {seed}")
    own = {n: int(each) for n, each in enumerate(seed) if which[n] and each is not None}
    if len(own) < len(which):
        return None, own
    return _simulation_seed(np.random.default_rng(list(own.values()))), own


def _numbers(name: str, option: Any, shape: tuple[int, ...], what: str) -> np.ndarray:
    """An option as finite numbers of `shape` `[B, ...]`, from a value for all or one each."""
    try:
        values = np.asarray(option, float)
    except (TypeError, ValueError):
        values = np.array(np.nan)
    if values.shape not in (shape, shape[1:]) or not np.isfinite(values).all():
        raise CitynavError(f"{name} is {option!r}: give {what}, or that for each agent")
    return np.broadcast_to(values, shape)


def _simulation_seed(rng: np.random.Generator) -> int:
    return int(rng.integers(2**63))


class BatchEnv(VectorEnv, ABC):
    """A simulation as a vector environment."""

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
        known_options = _check_options(options, ["reset_mask", *self.placing])
        which = np.asarray(known_options.get("reset_mask", np.ones(self.num_envs, bool)))
        if which.dtype != bool or which.shape != (self.num_envs,):
            raise CitynavError(f"reset_mask must be {self.num_envs} booleans, not {which}")
        seed, own_seeds = _split_seeds(seed, which)
        super().reset(seed=seed)
        drawn = _simulation_seed(self.np_random)
        placed = self._placements(known_options, which)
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
        _check_options(options, self._batch.placing)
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


class CourierVectorEnv(BatchEnv):
    """`num_envs` couriers in one city. `task` takes the keys of the setting `task`.

    `curriculum` takes those of the setting `curriculum`, and counts the steps of all the agents
    since the environment was made.
    """

    metadata = BatchEnv.metadata | {"render_modes": ["rgb_array"]}
    placing = ("start", "goal", "bearing_deg")
    simulation: Simulation

    def __init__(
        self,
        city: str | PathLike[str],
        num_envs: int = 1,
        episode_steps: int | None = None,
        render_mode: str | None = None,
        *,
        view_size_px: int = VIEW_SIZE,
        view_field_of_view_deg: float = FIELD_OF_VIEW_DEG,
        max_episode_steps: int | None = None,
        curriculum: Mapping[str, float] | None = None,
        **task: Any,
    ) -> None:
        world = _world_settings(num_envs, [episode_steps, max_episode_steps], 1000)
        view = view_settings(view_size_px, view_field_of_view_deg)
        rules = validate(TaskSettings, task, _COURIER_OPTIONS)
        schedule = validate(Curriculum, curriculum or {})
        with trusting([] if rules.kind == "courier" else [rules.kind]):
            simulation = Simulation(open_city(city, view), world, rules, 0, schedule)
        space = spaces.Dict(
            view=spaces.Box(0, 255, view.shape, np.uint8),
            goal=spaces.Box(0, 1, simulation.task_step.goal_code.shape[1:]),
        )
        super().__init__(simulation, space, render_mode)

    def _placements(self, options: Mapping[str, Any], which: np.ndarray) -> Placements:
        """Read the chosen starts and goals. With only a goal, the start is random but in reach."""
        start, goal, bearing_deg = map(options.get, self.placing)
        graph, radius_m = self.simulation.city.graph, self.simulation.task_settings.goal_radius_m
        starts, goals = self._nodes("start", start, which), self._nodes("goal", goal, which)
        for agent, node in goals.items():
            joined = graph.piece == graph.piece[node]
            far = graph.distances_m(graph.xy_m[node]) > radius_m
            if agent not in starts:
                starts[agent] = int(self.np_random.choice(np.flatnonzero(joined & far)))
            if not joined[starts[agent]]:
                raise CitynavError("no street leads from the start to the goal")
            if not far[starts[agent]]:
                raise CitynavError(
                    f"the start is within {radius_m:g} m of the goal: it has arrived"
                )
        if bearing_deg is None:
            return Placements(starts, {}, goals)
        bearings = _numbers("bearing_deg", bearing_deg, which.shape, "a finite number") % 360
        return Placements(starts, dict(enumerate(bearings.tolist())), goals)

    def _nodes(self, name: str, option: Any, which: np.ndarray) -> dict[int, int]:
        """The node of each agent marked in `which`, from one id or position or from one each."""
        if option is None:
            return {}
        city, agents = self.simulation.city, np.flatnonzero(which).tolist()
        nodes = start_nodes(city, self.simulation.task_settings)
        ids = [option] * len(which) if isinstance(option, str) else option
        if isinstance(ids, Collection) and [isinstance(n, str) for n in ids] == [True] * len(which):
            ids, rows = list(ids), {city.graph.ids[node]: int(node) for node in nodes}
            if unknown := [ids[agent] for agent in agents if ids[agent] not in rows]:
                raise CitynavError(
                    f"{name}: {city.path} has no node {unknown[0]} that an agent can use"
                )
            return {agent: rows[ids[agent]] for agent in agents}
        places = _numbers(
            name, option, (len(which), 2), "a node's id or a latitude and a longitude"
        )
        try:
            return {agent: Streets(city, nodes).node_at(*places[agent]) for agent in agents}
        except CitynavError as error:
            raise CitynavError(f"{name}: {error}") from error

    def _frames(self) -> np.ndarray:
        return self.simulation.views()

    def _info_values(self) -> Arrays:
        graph, poses = self.simulation.city.graph, self.simulation.poses
        goal_node = self.simulation.task_step.goal_node
        return super()._info_values() | {
            "lat": graph.lat_deg[poses.node],
            "lng": graph.lng_deg[poses.node],
            "bearing_deg": poses.bearing_deg.copy(),
            "goal_lat": np.where(goal_node == NO_GOAL, np.nan, graph.lat_deg[goal_node]),
            "goal_lng": np.where(goal_node == NO_GOAL, np.nan, graph.lng_deg[goal_node]),
        }


class CourierEnv(OneOfBatch):
    """One courier. Takes the vector environment's arguments, but for `num_envs`."""

    metadata = OneOfBatch.metadata | {"render_modes": ["rgb_array"]}

    def __init__(self, city: str | PathLike[str], **options: Any) -> None:
        super().__init__(CourierVectorEnv(city, 1, **options))


class GridVectorEnv(BatchEnv):
    """`num_envs` boards. `board` takes the fields of `Board`."""

    metadata = BatchEnv.metadata | {"render_modes": ["ansi"]}
    simulation: GridSimulation

    def __init__(
        self,
        num_envs: int = 1,
        episode_steps: int | None = None,
        render_mode: str | None = None,
        *,
        max_episode_steps: int | None = None,
        **board: Any,
    ) -> None:
        layout = validate(Board, board, _OPTIONS)
        world = _world_settings(num_envs, [episode_steps, max_episode_steps], 50)
        space = spaces.Box(*layout.state_range, (layout.state_size,), np.int64)
        super().__init__(GridSimulation(layout, world, seed=0), space, render_mode)

    def _frames(self) -> list[str]:
        return [draw_board(self.simulation.batch, row) for row in range(self.num_envs)]


class GridEnv(OneOfBatch):
    """One board. Takes the vector environment's arguments, but for `num_envs`."""

    metadata = OneOfBatch.metadata | {"render_modes": ["ansi"]}

    def __init__(self, **options: Any) -> None:
        super().__init__(GridVectorEnv(1, **options))
