"""The simulator's nodes: the worlds, which step on each action, and the courier task."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from citynav.city.store import open_city
from citynav.city.visits import open_visit
from citynav.envs.goals import start_nodes
from citynav.envs.seeding import Stream, stream_seed
from citynav.envs.simulation import GridSimulation, cell_xy_m
from citynav.envs.tasks import TaskRunner, task_class
from citynav.envs.waypoints import Errands
from citynav.envs.world import StreetWorld, check_actions
from citynav.errors import CitynavError
from citynav.perception.features import CityFeatures, TrainingViews
from citynav.ros.goals import GoalTopics
from citynav.ros.interfaces import topics
from citynav.ros.interfaces.messages import Health
from citynav.ros.interfaces.parameters import (
    CourierParameters,
    GridWorldParameters,
    StreetLearnParameters,
    WorldParameters,
)
from citynav.ros.steps import StepNode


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


class CourierNode(StepNode):
    def __init__(self) -> None:
        super().__init__("courier")
        given = self._given = self.declare(CourierParameters)
        self.resync, self._start_step = given.resync, given.start_step
        self.strict = given.errands != "off" and not given.resync
        self.needs_message_info = given.errands != "off"  # to tell which order came last
        task_class(given)  # to refuse now one that cannot be had
        self._city = open_city(given.city)
        self._task: TaskRunner | None = None
        self._send_task_step = self.task_publisher(self._city.graph.xy_m, given.queue_depth)
        self._errands = self._take_orders() if given.errands == "wander" else None
        if given.stops and not self._errands:
            raise CitynavError("stops need errands to be wander")
        self._poses = self.join([topics.POSE], given.queue_depth, self._judge, self._check)
        if not self._errands:
            self.follow_restarts(self._poses, self._restart)
            if given.phase1_steps or given.phase2_steps:
                self.listen(topics.PROGRESS, 1, self._catch_up)

    def health(self) -> Health:
        return self._goals.health() if self._errands else super().health()

    def _take_orders(self) -> Errands:
        given, self._goals = self._given, GoalTopics(self, self._city, self._given.frame)
        seed = stream_seed(given.seed, Stream.GOALS)
        errands = Errands(self._city, given, seed, self._goals.announce)
        self._goals.serve(
            errands.goals, given.stops, lambda: errands.distance_m, errands.goals.cancel
        )
        return errands

    def _check(self, rows: np.ndarray) -> None:
        if self._errands and len(rows) != 1:
            raise CitynavError(f"errands are for one agent, and pose has {len(rows)}")
        node, nodes = topics.read_poses(rows).node, len(self._city.graph)
        if not (np.isfinite(rows).all() and 0 <= node.min() <= node.max() < nodes):
            raise CitynavError(f"a pose is not finite, or at none of the city's {nodes:,} nodes")
        if self._task and len(rows) != self._task.agents:
            raise CitynavError(f"pose has {len(rows)} agents, and had {self._task.agents}")

    def _restart(self, start_step: int) -> None:
        self._task, self._start_step = None, start_step
        if self._poses.ready:
            self._judge()

    def _catch_up(self, _updates: int, steps: np.ndarray) -> None:
        if self._task and len(steps):
            self._task.catch_up(int(steps[0]))

    def _judge(self) -> None:
        step, poses = self._poses.step, topics.read_poses(self._poses.pop()["pose"])
        if self._errands:
            return self._send_task_step(step, *self._errands.step(poses))
        if self._task is None:
            given, start_step = self._given, self._start_step
            seed = stream_seed(given.seed, Stream.GOALS, start_step)
            self._task = TaskRunner(self._city, given, len(poses.node), seed, given, start_step)
        self._send_task_step(step, self._task.step(poses), poses.first)
