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
    """Steps its world on each message of actions, and resets it when a round opens."""

    def start(self, params: WorldParameters, also: Sequence[topics.Topic] = ()) -> None:
        """Starts stepping, once the world is built. Each step waits for actions and for `also`."""
        self._seed = params.seed
        self._send_pose = self.publisher_of(topics.POSE, params.queue_depth)
        self._send_views = self.publisher_of(topics.OBSERVATION, params.queue_depth)
        if params.step_s:
            self.every(params.step_s, self._move)
        move = (lambda: None) if params.step_s else self._move
        check = partial(check_actions, agents=params.agents)
        self._actions = self.join([topics.ACTION, *also], params.queue_depth, move, check)
        self.follow_restarts(self._actions, self._restart)
        self.publish(0)

    def reset(self, seed: int) -> None:
        raise NotImplementedError

    def step(self, inputs: dict[str, np.ndarray]) -> None:
        raise NotImplementedError

    def publish(self, step: int) -> None:
        raise NotImplementedError

    def _move(self) -> None:
        if self._actions.ready:
            with self.dropping():
                self.step(self._actions.pop())
                self.publish(self._actions.step)

    def _restart(self, start_step: int) -> None:
        self.reset(stream_seed(self._seed, Stream.WORLD, start_step))
        self.publish(self._actions.step)


class StreetLearnNode(WorldNode):
    def __init__(self) -> None:
        super().__init__("streetlearn")
        params = self.declare(StreetLearnParameters)
        self._city = open_city(params.city, params.view)
        seed = stream_seed(params.seed, Stream.WORLD, params.start_step)
        starts = start_nodes(self._city, params)
        self._world = StreetWorld(self._city.graph, params, starts, seed, params.forward)
        features = CityFeatures.read(Path(params.features)) if params.features else None
        if features and features.covered.shape[1] != len(self._city.graph):
            raise CitynavError(f"{params.features} holds the features of another city")
        visits = [open_visit(self._city, folder) for folder in params.visits]
        seed = stream_seed(params.seed, Stream.DAYS, params.start_step)
        self._views = TrainingViews(
            visits, features, seed, self._city, params.error_scale(self._city)
        )
        self._send_features = features and self.publisher_of(topics.FEATURES, params.queue_depth)
        self.start(params, [topics.REWARD] if params.task_ends_episodes else [])

    def reset(self, seed: int) -> None:
        self._world.reset(seed)

    def step(self, inputs: dict[str, np.ndarray]) -> None:
        if (rewards := inputs.get(topics.REWARD.name)) is not None:
            self._world.end_episodes(topics.read_terminal(rewards, len(inputs["action"])))
        self._world.step(inputs["action"])

    def publish(self, step: int) -> None:
        # The pose goes first, so that the courier works while the views are cut.
        self._send_pose(step, topics.pose_rows(self._world.poses))
        city_views = partial(self._world.views, self._city)
        views = self._views.of_episodes(self._world.poses, city_views)
        if not self._send_features:
            return self._send_views(step, views)
        self._send_features(step, views)
        if self._send_views.is_heard:
            self._send_views(step, city_views())


class GridWorldNode(WorldNode):
    def __init__(self) -> None:
        super().__init__("gridworld")
        params = self.declare(GridWorldParameters)
        self._simulation = GridSimulation(params.board, params, params.seed, params.start_step)
        self._send_task_step = self.task_publisher(cell_xy_m(params.board), params.queue_depth)
        self._send_obstacles = self.optional_publisher_of(topics.OBSTACLES)
        self.start(params)

    def reset(self, seed: int) -> None:
        self._simulation.reset(seed)

    def step(self, inputs: dict[str, np.ndarray]) -> None:
        self._simulation.step(inputs["action"])

    def publish(self, step: int) -> None:
        now = self._simulation
        self._send_views(step, now.views())
        self._send_task_step(step, now.task_step, now.poses.first)
        self._send_obstacles(step, now.obstacles)
        self._send_pose(step, topics.pose_rows(now.poses))


class CourierNode(StepNode):
    """Answers each message of poses with the agents' goals and rewards."""

    def __init__(self) -> None:
        super().__init__("courier")
        params = self._params = self.declare(CourierParameters)
        self.resync, self._start_step = params.resync, params.start_step
        self.strict = params.errands != "off" and not params.resync
        self.needs_message_info = params.errands != "off"  # to tell which order came last
        task_class(params)  # to refuse now one that cannot be had
        self._city = open_city(params.city)
        self._task: TaskRunner | None = None
        self._send_task_step = self.task_publisher(self._city.graph.xy_m, params.queue_depth)
        self._errands = self._take_orders() if params.errands == "wander" else None
        if params.stops and not self._errands:
            raise CitynavError("stops need errands to be wander")
        self._poses = self.join([topics.POSE], params.queue_depth, self._answer, self._check)
        if not self._errands:
            self.follow_restarts(self._poses, self._restart)
            if params.phase1_steps or params.phase2_steps:
                self.listen(topics.PROGRESS, 1, self._catch_up)

    def health(self) -> Health:
        return self._goals.health() if self._errands else super().health()

    def _take_orders(self) -> Errands:
        params, self._goals = self._params, GoalTopics(self, self._city, self._params.frame)
        seed = stream_seed(params.seed, Stream.GOALS)
        errands = Errands(self._city, params, seed, self._goals.announce)
        self._goals.serve(
            errands.goals, params.stops, lambda: errands.distance_m, errands.goals.cancel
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
            self._answer()

    def _catch_up(self, _updates: int, steps: np.ndarray) -> None:
        if self._task and len(steps):
            self._task.catch_up(int(steps[0]))

    def _answer(self) -> None:
        step, poses = self._poses.step, topics.read_poses(self._poses.pop()["pose"])
        if self._errands:
            return self._send_task_step(step, *self._errands.step(poses))
        if self._task is None:
            params, start_step = self._params, self._start_step
            seed = stream_seed(params.seed, Stream.GOALS, start_step)
            self._task = TaskRunner(self._city, params, len(poses.node), seed, params, start_step)
        self._send_task_step(step, self._task.step(poses), poses.first)
