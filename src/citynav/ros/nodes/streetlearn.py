"""The world: turns each step's actions into the next step's views and poses."""

import numpy as np

from citynav.city.store import open_city
from citynav.envs.goals import start_nodes
from citynav.envs.seeding import Stream, stream_seed
from citynav.envs.simulation import street_world
from citynav.ros import topics
from citynav.ros.nodes.world import WorldNode
from citynav.ros.parameters import StreetLearnParameters


class StreetLearnNode(WorldNode):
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
        self.start(given)

    def reset(self, seed: int) -> None:
        self._world.reset(seed)

    def step(self, actions: np.ndarray) -> None:
        self._world.step(actions)

    def publish(self, step: int) -> None:
        # The pose goes first, so that the courier works while the views are cut.
        self._send_pose(step, topics.pose_rows(self._city.graph.xy_m, self._world.poses))
        self._send_views(step, self._world.views(self._city))
