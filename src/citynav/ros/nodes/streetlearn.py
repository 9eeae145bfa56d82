"""The world: turns each step's actions into the next step's views and poses."""

from citynav.city.store import open_city
from citynav.envs.goals import start_nodes
from citynav.envs.seeding import Stream, stream_seed
from citynav.envs.simulation import street_world
from citynav.ros import topics
from citynav.ros.nodes.base import StepNode
from citynav.ros.parameters import StreetLearnParameters


class StreetLearnNode(StepNode):
    def __init__(self) -> None:
        super().__init__("streetlearn")
        given = self.declare(StreetLearnParameters)
        self._city = open_city(given.city)
        self._world = street_world(
            self._city,
            given,
            start_nodes(self._city, given),
            stream_seed(given.seed, Stream.WORLD, given.start_step),
            given.forward,
            given.roaming,
        )
        self._send_pose = self.publisher_of(topics.POSE, given.queue_depth)
        self._send_views = self.publisher_of(topics.OBSERVATION, given.queue_depth)
        move = self.paced(given.step_s, self._move)
        self._actions = self.join([topics.ACTION], given.queue_depth, move)
        self._publish()

    def _move(self) -> None:
        self._world.step(self._actions.pop()["action"])
        self._publish()

    def _publish(self) -> None:
        step, poses = self._actions.step, self._world.poses
        # The pose goes first, so that the courier works while the views are cut.
        self._send_pose(step, topics.pose_rows(self._city.graph.xy_m, poses))
        self._send_views(step, self._world.views(self._city))
