"""A trained agent, for use outside citynav."""

from collections.abc import Mapping, Sequence
from os import PathLike

import numpy as np

from citynav.agents.checkpoints.city_records import city_records_of, pathway_for
from citynav.agents.checkpoints.store import load_checkpoint
from citynav.agents.devices import pick_device
from citynav.agents.policies.trained import trained_policy
from citynav.city.store import open_city
from citynav.envs.grid.board import Board
from citynav.errors import CitynavError

Observation = Mapping[str, np.ndarray] | Sequence[int] | np.ndarray


class Agent:
    """One agent. It remembers the episode so far, and its own last action."""

    def __init__(
        self, run: str | PathLike[str], city: str | PathLike[str] | None, device: str, seed: int
    ) -> None:
        weights = load_checkpoint(run)
        pathway = (
            -1 if city is None else pathway_for(open_city(city), city_records_of(weights), run)
        )
        self._goal_shape = (weights.metadata["goal_sizes"][pathway],)
        self._board, self._view_shape = weights.board, weights.view.shape
        self._policy = trained_policy(weights, pick_device(device), seed, pathway)
        self._first = True

    def reset(self) -> None:
        """Call before each episode."""
        self._first = True

    def act(self, observation: Observation, reward: float = 0.0) -> int:
        """The action for a courier's observation or a GridWorld state, and the reward with it."""
        if self._board:
            view, goal = _split_state(self._board, np.asarray(observation))
        else:
            view, goal = self._split_observation(observation)
        action = self._policy.choose(
            view[None], goal[None], np.array([reward]), np.array([self._first])
        )
        self._first = False
        return int(action[0])

    def _split_observation(self, observation: Observation) -> tuple[np.ndarray, np.ndarray]:
        if not isinstance(observation, Mapping):
            raise CitynavError("this agent learned a city: it takes a mapping of view and goal")
        view, goal = np.array(observation["view"]), np.array(observation["goal"])
        if view.shape != self._view_shape or view.dtype != np.uint8:
            raise CitynavError(
                f"the view is {view.dtype} {view.shape}, not uint8 {self._view_shape}"
            )
        if goal.shape != self._goal_shape:
            raise CitynavError(
                f"the goal has shape {goal.shape}, not {self._goal_shape}: is it from another city?"
            )
        return view, goal


def _split_state(board: Board, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The surroundings, and the goal's offset."""
    if state.shape != (board.state_size,):
        raise CitynavError(
            f"this agent learned GridWorld states of {board.state_size} numbers, not {state.shape}"
        )
    if not board.goal_included_in_state:
        return state, np.zeros(2)
    columns = [-2, -1] if board.state_mode == "relative" else [2, 3]
    return np.delete(state, columns), state[columns]
