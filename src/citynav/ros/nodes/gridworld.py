"""GridWorld: a world that has its own goals and rewards, and so needs no courier."""

from citynav.envs.grid.simulation import GridSimulation, cell_xy_m
from citynav.ros import topics
from citynav.ros.nodes.base import StepNode
from citynav.ros.parameters import GridWorldParameters


class GridWorldNode(StepNode):
    def __init__(self) -> None:
        super().__init__("gridworld")
        given = self.declare(GridWorldParameters)
        self._xy_m = cell_xy_m(given.board)
        self._now = GridSimulation(given.board, given, given.seed, given.start_step)
        self._send_pose = self.publisher_of(topics.POSE, given.queue_depth)
        self._send_views = self.publisher_of(topics.OBSERVATION, given.queue_depth)
        self._send_deliveries = self.deliveries_publisher(self._xy_m, given.queue_depth)
        self._send_obstacles = self.optional_publisher_of(topics.OBSTACLES)
        move = self.paced(given.step_s, self._move)
        self._actions = self.join([topics.ACTION], given.queue_depth, move)
        self._publish()

    def _move(self) -> None:
        self._now.step(self._actions.pop()["action"])
        self._publish()

    def _publish(self) -> None:
        step, now = self._actions.step, self._now
        self._send_views(step, now.views())
        self._send_deliveries(step, now.deliveries, now.poses.first)
        self._send_obstacles(step, now.obstacles)
        self._send_pose(step, topics.pose_rows(self._xy_m, now.poses))
