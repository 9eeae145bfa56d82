"""The courier task under Gymnasium's contracts."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

import numpy as np
from gymnasium import spaces

from citynav.city.store import open_city
from citynav.city.views.projection import FIELD_OF_VIEW_DEG, VIEW_SIZE, ViewSettings
from citynav.envs.gym.bases import Arrays, BatchEnv, OneOfBatch, episode_length
from citynav.envs.gym.placements import read_placements
from citynav.envs.roaming import RoamingSettings
from citynav.envs.simulation import Simulation
from citynav.envs.tasks.curriculum import Curriculum
from citynav.envs.tasks.task import NO_GOAL, TaskSettings
from citynav.envs.world import Placements, WorldSettings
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
