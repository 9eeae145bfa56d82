"""The baselines' episodes, played once for all the runs that share a world and a task."""

from collections.abc import Hashable

import numpy as np

from citynav.agents.baselines import solvable
from citynav.city.store import City
from citynav.envs.grid import Board
from citynav.envs.tasks import TaskSettings
from citynav.evaluation import policies
from citynav.evaluation.episodes import AGENTS_AT_ONCE, Episodes, play
from citynav.evaluation.grid import measure_grid
from citynav.evaluation.metrics import Measures, measure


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
