"""What the simulated worlds' nodes share: a step for each action, and a new start on request."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from citynav.envs.seeding import Stream, stream_seed
from citynav.envs.world import check_actions
from citynav.ros.components.step_node import StepNode
from citynav.ros.interfaces import topics
from citynav.ros.interfaces.parameters import WorldParameters


class WorldNode(StepNode):
    def start(self, given: WorldParameters, also: Sequence[topics.Topic] = ()) -> None:
        """Call once the world is built. A step takes its actions, and the topics in `also`."""
        self._seed = given.seed
        self._send_pose = self.publisher_of(topics.POSE, given.queue_depth)
        self._send_views = self.publisher_of(topics.OBSERVATION, given.queue_depth)
        move = self.paced(given.step_s, self._move)
        check = partial(check_actions, agents=given.agents)
        self._actions = self.join([topics.ACTION, *also], given.queue_depth, move, check)
        self.follow_restarts(self._actions, self._restart)
        self.publish(0)

    def reset(self, seed: int) -> None:
        raise NotImplementedError

    def step(self, inputs: dict[str, np.ndarray]) -> None:
        raise NotImplementedError

    def publish(self, step: int) -> None:
        raise NotImplementedError

    def _move(self) -> None:
        if self._actions.ready:  # a paced move may have been overtaken by a restart
            with self.dropping():
                self.step(self._actions.pop())
                self.publish(self._actions.step)

    def _restart(self, start_step: int) -> None:
        self.reset(stream_seed(self._seed, Stream.WORLD, start_step))
        self.publish(self._actions.step)
