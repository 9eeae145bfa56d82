"""The task: turns poses into goals and rewards."""

import numpy as np

from citynav.city.store import open_city
from citynav.envs.courier import CourierTask
from citynav.envs.seeding import Stream, stream_seed
from citynav.ros import topics
from citynav.ros.nodes.base import StepNode
from citynav.ros.parameters import CourierParameters


class CourierNode(StepNode):
    def __init__(self) -> None:
        super().__init__("courier")
        given = self._given = self.declare(CourierParameters)
        self._city = open_city(given.city)
        self._task: CourierTask | None = None
        self._send_goal = self.publisher_of(topics.GOAL, given.queue_depth)
        self._send_reward = self.publisher_of(topics.REWARD, given.queue_depth)
        self._send_destination = self.publisher_of(topics.DESTINATION, given.queue_depth)
        self._poses = self.join([topics.POSE], given.queue_depth, self._judge)

    def _judge(self) -> None:
        step, poses = self._poses.step, topics.read_poses(self._poses.pop()["pose"])
        if self._task is None:
            given = self._given
            seed = stream_seed(given.seed, Stream.GOALS, given.start_step)
            self._task = CourierTask(
                self._city, given, len(poses.node), seed, given, given.start_step
            )
        goal_node, goal_code, reward, goal_reward = self._task.step(poses)
        self._send_goal(step, goal_code)
        self._send_reward(step, np.column_stack([reward, goal_reward, poses.first]))
        self._send_destination(step, np.column_stack([self._city.graph.xy_m[goal_node], goal_node]))
