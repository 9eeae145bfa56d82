"""What a report measures: learning curves, the baselines' episodes and trips to one goal."""

import math
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
from tensorboard.backend.event_processing.event_accumulator import SCALARS, EventAccumulator
from tqdm import tqdm

from citynav.agents.baselines import solvable
from citynav.agents.network import Outputs
from citynav.city.store import City
from citynav.envs.grid import Board
from citynav.envs.simulation import AnySimulation
from citynav.envs.tasks import TaskSettings
from citynav.evaluation import policies
from citynav.evaluation.episodes import AGENTS_AT_ONCE, Episodes, Measures, measure, play
from citynav.evaluation.grid import measure_grid
from citynav.evaluation.policies import PolicyFactory
from citynav.files import reading, reading_stored
from citynav.learning.run import LOG_FOLDER, Run


class Baselines:
    """Starts and goals lie `within` some nodes, bool `[N]`, or else anywhere."""

    def __init__(self, episodes: int, seed: int) -> None:
        self._episodes, self._seed = episodes, seed
        self._oracles: dict[Hashable, Episodes] = {}
        self._measures: dict[Hashable, dict[str, Measures]] = {}

    def oracle(self, city: City, task: TaskSettings, within: np.ndarray | None = None) -> Episodes:
        key = _key(city, task, within)
        if key not in self._oracles:
            self._oracles[key] = self._play(city, task, policies.oracle(city, task), within)
        return self._oracles[key]

    def in_city(
        self, city: City, task: TaskSettings, within: np.ndarray | None
    ) -> dict[str, Measures]:
        key = _key(city, task, within)
        if key not in self._measures:
            best = self.oracle(city, task, within)
            wandered = self._play(city, task, policies.heuristic(city), within)
            self._measures[key] = {
                "oracle": measure(city.graph, task, best, best),
                "heuristic": measure(city.graph, task, wandered, best),
            }
        return self._measures[key]

    def on_board(self, board: Board, episode_steps: int) -> dict[str, Measures]:
        """Without the oracle, if the board is too large for it."""
        key = board.model_dump_json(), episode_steps
        if key not in self._measures:
            named: dict[str, policies.PolicyFactory] = {}
            if solvable(board, AGENTS_AT_ONCE, episode_steps):
                named["oracle"] = policies.grid_oracle(episode_steps)
            named["random"] = policies.at_random
            self._measures[key] = {
                name: measure_grid(board, episode_steps, policy, self._episodes, self._seed)
                for name, policy in named.items()
            }
        return self._measures[key]

    def _play(
        self,
        city: City,
        task: TaskSettings,
        policy: policies.PolicyFactory,
        within: np.ndarray | None,
    ) -> Episodes:
        return play(city, task, policy, self._episodes, self._seed, within=within)


def _key(city: City, task: TaskSettings, within: np.ndarray | None) -> Hashable:
    return city.fingerprint, task.model_dump_json(), None if within is None else within.tobytes()


MAX_LOG_MB = 1024


class Curve(NamedTuple):
    steps: np.ndarray
    goal_reward: np.ndarray  # for 1000 steps


def learning_curve(run: Run, world: int) -> Curve:
    """Empty if the logs are gone. Of steps that a resumed run repeated, the repeat counts."""
    tag = f"city_{world}/goal_reward" if run.config.worlds > 1 else "train/goal_reward"
    points: list[tuple[int, float]] = []
    with reading(run.folder / LOG_FOLDER) as folder:
        files = [each for each in folder.glob("*tfevents*") if each.stat().st_size]
    for path in sorted(files):
        with reading_stored(path, MAX_LOG_MB):
            logs = EventAccumulator(str(path), {SCALARS: 0}, purge_orphaned_data=False).Reload()
        for event in logs.Scalars(tag) if tag in logs.Tags()[SCALARS] else []:
            while points and points[-1][0] >= event.step:
                points.pop()
            if math.isfinite(event.value):
                points.append((event.step, event.value))
    return Curve(*np.array(points).reshape(-1, 2).T)


def mean_and_spread(curves: Sequence[Curve]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Steps, mean and standard deviation, as far as the shortest of the curves goes."""
    steps = min((curve.steps for curve in curves), key=lambda steps: steps[-1])
    rewards = np.stack([np.interp(steps, *curve) for curve in curves])
    return steps, rewards.mean(axis=0), rewards.std(axis=0, ddof=len(curves) > 1)


Watched = Callable[[Callable[[Outputs], object]], PolicyFactory]
"""Makes a trained policy that shows its outputs to the function given."""


class Trip(NamedTuple):
    node: np.ndarray  # [T + 1], from the start to where it ended
    value: np.ndarray  # [T], or empty for a policy that has no values
    goal_node: int
    arrived: bool


def first_trips(now: AnySimulation, watched: Watched, seed: int) -> list[Trip]:
    """Each agent's way from where it stands until it arrives or its time is up."""
    values: list[np.ndarray] = []
    agents, goal_node = len(now.poses.node), now.task_step.goal_node
    choose = watched(lambda outputs: values.append(outputs.value[0].numpy(force=True)))(
        agents, seed
    )
    nodes, steps = [now.poses.node], np.zeros(agents, np.int64)
    going, arrived = np.ones(agents, bool), np.zeros(agents, bool)
    while going.any():
        now.step(choose(now))
        nodes.append(now.poses.node)
        steps += going
        arrived |= going & ((now.task_step.goal_reward > 0) | now.task_step.terminal)
        going &= ~(arrived | now.poses.last)
    node = np.stack(nodes, axis=1)
    value = np.stack(values, axis=1) if values else np.zeros((agents, 0))
    return [
        Trip(node[i, : end + 1], value[i, :end], goal_node[i], arrived[i])
        for i, end in enumerate(steps)
    ]


class Stage(Enum):
    """In the order of the work. A run may skip some."""

    BASELINES = "baselines"
    SCORES = "scores"
    MAPS = "maps"
    ANIMATION = "animation"
    HELD_OUT = "held-out goals"
    PROBES = "probes"


class Announce(Protocol):
    def __call__(self, stage: Stage, detail: str = "") -> None:
        """Called as a stage begins."""


@contextmanager
def showing_stages(sections: int) -> Iterator[Callable[[int, str], Announce]]:
    """Gives an `Announce` for a section's number, from 0, and title: a run in one world.

    A terminal gets one bar, and any other standard error a line for each stage.
    """
    on_terminal = sys.stderr.isatty()
    with tqdm(
        total=sections * len(Stage),
        bar_format="{percentage:3.0f}%|{bar:12}| {elapsed} {desc}",
        leave=False,
        disable=not on_terminal,
    ) as bar:

        def announce(number: int, title: str, stage: Stage, detail: str = "") -> None:
            text = f"[{number + 1}/{sections}] {title}: {stage.value}{detail and f' ({detail})'}"
            if on_terminal:
                bar.n = number * len(Stage) + list(Stage).index(stage)
                bar.set_description_str(text)
            else:
                print(text, file=sys.stderr, flush=True)

        yield lambda number, title: partial(announce, number, title)
