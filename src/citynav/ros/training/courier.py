"""The task: turns poses into goals and rewards."""

import numpy as np

from citynav.city.store import open_city
from citynav.envs.seeding import Stream, stream_seed
from citynav.envs.tasks import TaskRunner, task_class
from citynav.envs.waypoints import Errands
from citynav.errors import CitynavError
from citynav.ros.goals import GoalTopics
from citynav.ros.interfaces import topics
from citynav.ros.interfaces.messages import Health
from citynav.ros.interfaces.parameters import CourierParameters
from citynav.ros.steps import StepNode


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
