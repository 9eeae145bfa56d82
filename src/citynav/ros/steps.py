"""Nodes whose messages are numbered steps, and matching their topics by that number."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from rclpy.publisher import Publisher

from citynav.envs.tasks import TaskStep
from citynav.errors import CitynavError
from citynav.ros.interfaces.messages import WARN, Health
from citynav.ros.interfaces.topics import DESTINATION, GOAL, RESTART, REWARD, Topic
from citynav.ros.node import BaseNode, latched

ROUND_STEPS = 1000  # a round opens on a multiple of this
_STALL_REPORTS = 30  # one a second


class StepJoin:
    """Matches the topics' messages by step. Each must bring steps 0, 1, 2 and so on, in order.

    With `rounds`, `restart` may move the count on to a new round.
    """

    def __init__(self, topics: Iterable[str], rounds: bool = False) -> None:
        self._waiting: dict[str, deque[np.ndarray]] = {topic: deque() for topic in topics}
        self._rounds = rounds
        self._early: dict[str, tuple[int, np.ndarray]] = {}
        self.first_step = 0  # of the round
        self.step = 0  # the one that `pop` gives next

    def due(self, topic: str) -> int:
        return self.step + len(self._waiting[topic])

    def add(self, topic: str, step: int, values: np.ndarray) -> None:
        due = self.due(topic)
        if step == due:
            self._waiting[topic].append(values)
        elif self._rounds and step > due and step % ROUND_STEPS == 0:
            # A round's first step may overtake the order to restart.
            self._early[topic] = step, values
        else:
            raise CitynavError(f"topic {topic} brought step {step}, but step {due} was due")

    def restart(self, first_step: int) -> None:
        self.step = self.first_step = first_step
        for waiting in self._waiting.values():
            waiting.clear()
        for topic, (step, values) in self._early.items():
            if step == first_step:
                self._waiting[topic].append(values)
        self._early = {topic: kept for topic, kept in self._early.items() if kept[0] > first_step}

    @property
    def missing(self) -> list[str]:
        """The topics that have not yet brought the next step."""
        return [topic for topic, waiting in self._waiting.items() if not waiting]

    @property
    def ready(self) -> bool:
        return all(self._waiting.values())

    def pop(self) -> dict[str, np.ndarray]:
        self.step += 1
        return {topic: waiting.popleft() for topic, waiting in self._waiting.items()}


class _NewestJoin(StepJoin):
    """Joins only each topic's newest step, since a robot's nodes are restarted one by one."""

    def add(self, topic: str, step: int, values: np.ndarray) -> None:
        self._early[topic] = step, values
        self.step = step
        for name, waiting in self._waiting.items():
            waiting.clear()
            if name in self._early and self._early[name][0] == step:
                waiting.append(self._early[name][1])

    def pop(self) -> dict[str, np.ndarray]:
        self._early.clear()
        return super().pop()


def stall_text(step: int, topics: Iterable[str], waited_s: float) -> str:
    return f"step {step} has not come on {', '.join(topics)} for {waited_s:g} s"


class StepPublisher(NamedTuple):
    """Publishes a topic when it is called with a step and its values."""

    topic: Topic
    publisher: Publisher

    def __call__(self, step: int, values: np.ndarray) -> None:
        self.publisher.publish(self.topic.message(step, values))

    @property
    def is_heard(self) -> bool:
        return self.publisher.get_subscription_count() > 0


class StepNode(BaseNode):
    """A node that publishes or subscribes to numbered steps."""

    strict = False
    """Whether a bad message ends the node. If not, the message is dropped."""
    resync = False
    """Whether it goes on from whatever step comes, and hears none from before it started."""

    def __init__(self, name: str, **options: Any) -> None:
        super().__init__(name, **options)
        self._join: StepJoin | None = None
        self._dropped = self._reported_step = self._idle_reports = 0

    def health(self) -> Health:
        if self._join is None:
            return super().health()
        values = {"step": self._join.step, "dropped_messages": self._dropped}
        if self._idle_reports < _STALL_REPORTS:
            return Health("running", values)
        return Health(stall_text(self._join.step, self.awaited(), self._idle_reports), values, WARN)

    def awaited(self) -> list[str]:
        """The topics that the node is waiting for."""
        return self._join.missing if self._join else []

    def publisher_of(self, topic: Topic, depth: int) -> StepPublisher:
        return StepPublisher(topic, self.create_publisher(topic.kind, topic.name, latched(depth)))

    def optional_publisher_of(self, topic: Topic) -> Callable[[int, Callable[[], Any]], None]:
        """Like `publisher_of`, but the values are worked out only if someone listens."""
        publisher = self.create_publisher(topic.kind, topic.name, 10)

        def publish(step: int, values: Callable[[], Any]) -> None:
            if publisher.get_subscription_count():
                publisher.publish(topic.message(step, values()))

        return publish

    def task_publisher(
        self, xy_m: np.ndarray, depth: int
    ) -> Callable[[int, TaskStep, np.ndarray], None]:
        """A function that publishes `goal`, `reward` and `destination`, for nodes at `[N, 2]`."""
        goal, reward, destination = (
            self.publisher_of(t, depth) for t in (GOAL, REWARD, DESTINATION)
        )
        xy_m = np.vstack([xy_m, [np.nan, np.nan]])  # node -1 is nowhere

        def publish(step: int, now: TaskStep, first: np.ndarray) -> None:
            goal(step, now.goal_code)
            reward(step, np.column_stack([now.reward, now.goal_reward, first, now.terminal]))
            destination(step, np.column_stack([xy_m[now.goal_node], now.goal_node]))

        return publish

    @contextmanager
    def dropping(self) -> Iterator[None]:
        """Counts and logs a bad message in place of raising, unless the node is `strict`."""
        try:
            yield
        except CitynavError as error:
            if self.strict:
                raise
            self._dropped += 1
            self.warn_of_drop(error)

    def warn_of_drop(self, error: CitynavError) -> None:
        self.get_logger().warning(f"dropped: {error}", throttle_duration_sec=10.0)

    def listen(self, topic: Topic, depth: int, receive: Callable[[int, np.ndarray], None]) -> None:
        def on_message(message: Any) -> None:
            read = None
            with self.dropping():
                read = topic.read(message)
            if read:
                receive(*read)

        qos = depth if self.resync else latched(depth)
        self.create_subscription(topic.kind, topic.name, on_message, qos)

    def join(
        self,
        topics: Sequence[Topic],
        depth: int,
        on_ready: Callable[[], None],
        check: Callable[[np.ndarray], None] = lambda _: None,
    ) -> StepJoin:
        """Subscribe to `topics`, calling `on_ready` whenever a step has come on all of them.

        `check` raises if the first topic's values are bad.
        """
        names = [topic.name for topic in topics]
        join = _NewestJoin(names) if self.resync else StepJoin(names, rounds=not self.strict)
        self._join = join

        def receive(name: str, step: int, values: np.ndarray) -> None:
            with self.dropping():
                if name == topics[0].name:
                    check(values)
                join.add(name, step, values)
            if join.ready:
                on_ready()

        for topic in topics:
            self.listen(topic, depth, partial(receive, topic.name))
        return join

    def follow_restarts(self, join: StepJoin, restart: Callable[[int], None]) -> None:
        """When the trainer opens a round, `restart` gets the agent steps trained on so far."""

        def receive(first_step: int, start_step: np.ndarray) -> None:
            join.restart(first_step)
            restart(max(int(start_step[0]), 0))

        self.listen(RESTART, 1, receive)

    def _count_idleness(self, join: StepJoin) -> None:
        """Warns of a long wait in training. Step 1 is exempt: it waits for the pretraining."""
        trains = not (self.strict or self.resync)
        is_idle = 1 < join.step == self._reported_step and self.awaited() and trains
        self._idle_reports = self._idle_reports + 1 if is_idle else 0
        self._reported_step = join.step
        if self._idle_reports == _STALL_REPORTS:
            self.get_logger().warning(self.health().message)

    def _report(self) -> None:
        if self._join:
            self._count_idleness(self._join)
        super()._report()
