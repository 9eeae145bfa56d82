"""GridWorld: a world that has its own goals and rewards, and so needs no courier."""

import numpy as np

from citynav.envs.simulation import GridSimulation, cell_xy_m
from citynav.ros.components.world_node import WorldNode
from citynav.ros.interfaces import topics
from citynav.ros.interfaces.parameters import GridWorldParameters


class GridWorldNode(WorldNode):
    def __init__(self) -> None:
        super().__init__("gridworld")
        given = self.declare(GridWorldParameters)
        self._now = GridSimulation(given.board, given, given.seed, given.start_step)
        self._send_task_step = self.task_publisher(cell_xy_m(given.board), given.queue_depth)
        self._send_obstacles = self.optional_publisher_of(topics.OBSTACLES)
        self.start(given)

    def reset(self, seed: int) -> None:
        self._now.reset(seed)

    def step(self, inputs: dict[str, np.ndarray]) -> None:
        self._now.step(inputs["action"])

    def publish(self, step: int) -> None:
        now = self._now
        self._send_views(step, now.views())
        self._send_task_step(step, now.task_step, now.poses.first)
        self._send_obstacles(step, now.obstacles)
        self._send_pose(step, topics.pose_rows(now.poses))
