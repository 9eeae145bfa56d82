"""The courier task under Gymnasium's contracts."""

from collections.abc import Collection, Mapping
from os import PathLike
from typing import Any

import numpy as np
from gymnasium import spaces

from citynav.city.store import City, open_city
from citynav.city.views.projection import FIELD_OF_VIEW_DEG, VIEW_SIZE, ViewSettings
from citynav.envs.gym.bases import Arrays, BatchEnv, OneOfBatch, episode_length
from citynav.envs.roaming import RoamingSettings
from citynav.envs.simulation import Simulation
from citynav.envs.tasks.goals import Curriculum, start_nodes
from citynav.envs.tasks.task import NO_GOAL, TaskSettings
from citynav.envs.tasks.waypoints import Streets
from citynav.envs.world import ANYWHERE, Placements, WorldSettings
from citynav.errors import CitynavError
from citynav.settings import validate
from citynav.user_classes import trusting

_OPTIONS = (
    "episode_steps",
    "render_mode",
    "view_size_px",
    "view_field_of_view_deg",
    "curriculum",
    "roaming",
)
_PLACE = "a node's id or a latitude and a longitude"


class CourierVectorEnv(BatchEnv):
    """`num_envs` couriers in one city. `task` takes the keys of the setting `task`.

    `curriculum` and `roaming` take those of the settings of their names; `roaming=True` takes the
    defaults. The curriculum counts the steps of all the agents since the environment was made.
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
        roaming: Mapping[str, float] | bool | None = None,
        **task: Any,
    ) -> None:
        episode_steps = episode_length(episode_steps, max_episode_steps, 1000)
        world = validate(WorldSettings, {"agents": num_envs, "episode_steps": episode_steps})
        view = validate(
            ViewSettings, {"size_px": view_size_px, "field_of_view_deg": view_field_of_view_deg}
        )
        rules, schedule = (
            validate(TaskSettings, task, _OPTIONS),
            validate(Curriculum, curriculum or {}),
        )
        moves = None
        if roaming is not None and roaming is not False:
            moves = validate(RoamingSettings, {} if roaming is True else roaming)
        with trusting([] if rules.kind == "courier" else [rules.kind]):
            simulation = Simulation(open_city(city, view), world, rules, 0, schedule, roaming=moves)
        space = spaces.Dict(
            view=spaces.Box(0, 255, view.shape, np.uint8),
            goal=spaces.Box(0, 1, simulation.task_step.goal_code.shape[1:]),
        )
        super().__init__(simulation, space, render_mode)

    def _placements(self, options: Mapping[str, Any], which: np.ndarray) -> Placements:
        now = self.simulation
        return read_placements(now.city, now.task_settings, options, which, self.np_random)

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


def read_placements(
    city: City,
    task: TaskSettings,
    options: Mapping[str, Any],
    which: np.ndarray,
    rng: np.random.Generator,
) -> Placements:
    """For the agents marked in `which` `[B]`. Each option is one for all, or one for each.

    An agent that is given only its goal gets a random start from which that can be reached.
    """
    start, goal, bearing_deg = (options.get(name) for name in ("start", "goal", "bearing_deg"))
    if start is None and goal is None and bearing_deg is None:
        return ANYWHERE
    graph, nodes = city.graph, start_nodes(city, task)
    starts = {} if start is None else _nodes("start", start, which, city, nodes)
    goals = {} if goal is None else _nodes("goal", goal, which, city, nodes)
    for agent, node in goals.items():
        joined = graph.piece == graph.piece[node]
        far = graph.distances_m(graph.xy_m[node]) > task.goal_radius_m
        if agent not in starts:
            starts[agent] = int(rng.choice(np.flatnonzero(joined & far)))
        if not joined[starts[agent]]:
            raise CitynavError("no street leads from the start to the goal")
        if not far[starts[agent]]:
            raise CitynavError(
                f"the start is within {task.goal_radius_m:g} m of the goal: it has arrived"
            )
    if bearing_deg is None:
        return Placements(starts, {}, goals)
    bearings = _each("bearing_deg", bearing_deg, which, (), "a finite number") % 360
    return Placements(starts, dict(enumerate(bearings.tolist())), goals)


def _nodes(
    name: str, given: Any, which: np.ndarray, city: City, nodes: np.ndarray
) -> dict[int, int]:
    ids, agents = city.graph.ids, np.flatnonzero(which).tolist()
    names = [given] * len(which) if isinstance(given, str) else given
    if isinstance(names, Collection) and [isinstance(n, str) for n in names] == [True] * len(which):
        names = list(names)
        rows = {ids[node]: int(node) for node in nodes}
        if unknown := [names[agent] for agent in agents if names[agent] not in rows]:
            raise CitynavError(
                f"{name}: {city.path} has no node {unknown[0]} that an agent can use"
            )
        return {agent: rows[names[agent]] for agent in agents}
    places, streets = _each(name, given, which, (2,), _PLACE), Streets(city, nodes)
    try:
        return {agent: streets.node_at(*places[agent]) for agent in agents}
    except CitynavError as error:
        raise CitynavError(f"{name}: {error}") from error


def _each(
    name: str, given: Any, which: np.ndarray, shape: tuple[int, ...], what: str
) -> np.ndarray:
    """Finite numbers `[B, *shape]`."""
    try:
        values = np.asarray(given, float)
    except (TypeError, ValueError):
        values = np.array(np.nan)
    if values.shape not in (shape, which.shape + shape) or not np.isfinite(values).all():
        raise CitynavError(f"{name} is {given!r}: give {what}, or that for each agent")
    return np.broadcast_to(values, which.shape + shape)
