"""The courier task under Gymnasium's contracts."""

from os import PathLike
from typing import Any

import numpy as np
from gymnasium import spaces

from citynav.city.store import open_city
from citynav.city.views.projection import FIELD_OF_VIEW_DEG, VIEW_SIZE, ViewSettings
from citynav.envs.gym.bases import Arrays, BatchEnv, OneOfBatch
from citynav.envs.simulation import Simulation
from citynav.envs.tasks.courier import TaskSettings
from citynav.envs.world import WorldSettings
from citynav.settings import validate


class CourierVectorEnv(BatchEnv):
    """`num_envs` couriers in one city. `task` takes the fields of `TaskSettings`."""

    metadata = BatchEnv.metadata | {"render_modes": ["rgb_array"]}
    simulation: Simulation

    def __init__(
        self,
        city: str | PathLike[str],
        num_envs: int = 1,
        episode_steps: int = 1000,
        render_mode: str | None = None,
        *,
        view_size_px: int = VIEW_SIZE,
        view_field_of_view_deg: float = FIELD_OF_VIEW_DEG,
        **task: Any,
    ) -> None:
        world = validate(WorldSettings, {"agents": num_envs, "episode_steps": episode_steps})
        view = validate(
            ViewSettings, {"size_px": view_size_px, "field_of_view_deg": view_field_of_view_deg}
        )
        simulation = Simulation(open_city(city, view), world, validate(TaskSettings, task), seed=0)
        space = spaces.Dict(
            view=spaces.Box(0, 255, view.shape, np.uint8),
            goal=spaces.Box(0, 1, simulation.task_step.goal_code.shape[1:]),
        )
        super().__init__(simulation, space, render_mode)

    def _observation(self) -> Arrays:
        return {"view": self.simulation.views(), "goal": self.simulation.task_step.goal_code}

    def _frames(self) -> np.ndarray:
        return self.simulation.views()

    def _info_values(self) -> Arrays:
        graph, poses = self.simulation.city.graph, self.simulation.poses
        goal_node = self.simulation.task_step.goal_node
        return super()._info_values() | {
            "lat": graph.lat_deg[poses.node],
            "lng": graph.lng_deg[poses.node],
            "bearing_deg": poses.bearing_deg.copy(),
            "goal_lat": graph.lat_deg[goal_node],
            "goal_lng": graph.lng_deg[goal_node],
        }


class CourierEnv(OneOfBatch):
    """One courier. Takes the vector environment's arguments, but for `num_envs`."""

    metadata = OneOfBatch.metadata | {"render_modes": ["rgb_array"]}

    def __init__(self, city: str | PathLike[str], **options: Any) -> None:
        super().__init__(CourierVectorEnv(city, 1, **options))
