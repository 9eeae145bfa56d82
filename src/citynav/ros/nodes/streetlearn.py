"""The world: turns each step's actions into the next step's views and poses."""

from functools import partial
from pathlib import Path

import numpy as np

from citynav.city.store import open_city
from citynav.city.visits import open_visit
from citynav.envs.goals import start_nodes
from citynav.envs.seeding import Stream, stream_seed
from citynav.envs.world import StreetWorld
from citynav.errors import CitynavError
from citynav.perception.features import CityFeatures
from citynav.perception.training_views import TrainingViews
from citynav.ros.components.world_node import WorldNode
from citynav.ros.interfaces import topics
from citynav.ros.interfaces.parameters import StreetLearnParameters


class StreetLearnNode(WorldNode):
    def __init__(self) -> None:
        super().__init__("streetlearn")
        given = self.declare(StreetLearnParameters)
        self._city = open_city(given.city, given.view)
        seed = stream_seed(given.seed, Stream.WORLD, given.start_step)
        starts = start_nodes(self._city, given)
        self._world = StreetWorld(self._city.graph, given, starts, seed, given.forward)
        features = CityFeatures.read(Path(given.features)) if given.features else None
        if features and features.covered.shape[1] != len(self._city.graph):
            raise CitynavError(f"{given.features} holds the features of another city")
        visits = [open_visit(self._city, folder) for folder in given.visits]
        seed = stream_seed(given.seed, Stream.DAYS, given.start_step)
        self._seen = TrainingViews(
            visits, features, seed, self._city, given.error_scale(self._city)
        )
        self._send_features = features and self.publisher_of(topics.FEATURES, given.queue_depth)
        self.start(given, [topics.REWARD] if given.task_ends_episodes else [])

    def reset(self, seed: int) -> None:
        self._world.reset(seed)

    def step(self, inputs: dict[str, np.ndarray]) -> None:
        if (rewards := inputs.get(topics.REWARD.name)) is not None:
            self._world.end_episodes(topics.read_terminal(rewards, len(inputs["action"])))
        self._world.step(inputs["action"])

    def publish(self, step: int) -> None:
        # The pose goes first, so that the courier works while the views are cut.
        self._send_pose(step, topics.pose_rows(self._world.poses))
        own = partial(self._world.views, self._city)
        seen = self._seen.of_episodes(self._world.poses, own)
        if not self._send_features:
            return self._send_views(step, seen)
        self._send_features(step, seen)
        if self._send_views.is_heard:
            self._send_views(step, own())
