"""`citynav/StreetLearn-v0`."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from os import PathLike
from typing import Any

import gymnasium
import numpy as np

from citynav.city.store import open_city
from citynav.envs.gym.bases import Arrays, check_render_mode
from citynav.envs.streetlearn.games import CoinGame, CourierGame, Game, Turn
from citynav.envs.streetlearn.observations import SPACES, Moment, Observer
from citynav.envs.streets import ACTIONS, FORWARD
from citynav.envs.tasks.curriculum import Curriculum
from citynav.envs.tasks.task import TaskSettings
from citynav.envs.world import Poses, StreetWorld, WorldSettings
from citynav.errors import CitynavError
from citynav.settings import validate

_GAMES = ("coin_game", "exploration_game", "courier_game")


class StreetLearnEnv(gymnasium.Env):
    """One agent. `task` takes the fields of `TaskSettings`, with StreetLearn's defaults."""

    metadata: dict[str, Any] = {"render_fps": 10, "render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(
        self,
        city: str | PathLike[str],
        game: str = "coin_game",
        observations: Sequence[str] = ("view_image", "graph_image"),
        episode_steps: int = 1000,
        curriculum: Mapping[str, float] | None = None,
        render_mode: str | None = None,
        **task: Any,
    ) -> None:
        if game not in _GAMES:
            raise CitynavError(f"game {game!r} is unknown: use {', '.join(_GAMES)}")
        if isinstance(observations, str) or not observations or set(observations) - set(SPACES):
            raise CitynavError(
                f"observations is {observations!r}: list some of {', '.join(SPACES)}"
            )
        if curriculum and game != "courier_game":
            raise CitynavError(f"{game} has no goals for a curriculum")
        self.render_mode = check_render_mode(render_mode, self.metadata)
        self.action_space = gymnasium.spaces.Discrete(ACTIONS)
        self._names = list(observations)
        self.observation_space = gymnasium.spaces.Dict(
            {n: deepcopy(SPACES[n]) for n in self._names}
        )
        opened = open_city(city)
        rules = validate(TaskSettings, {"forward": "nearest", "coin_share": 0.5} | task)
        self._game: Game = (
            CourierGame(opened, rules, validate(Curriculum, curriculum or {}))
            if game == "courier_game"
            else CoinGame(opened, rules, exploring=game == "exploration_game")
        )
        world = validate(WorldSettings, {"episode_steps": episode_steps})
        self._world = StreetWorld(opened.graph, world, self._game.start_nodes, 0, rules.forward)
        self._observer, self._ids, self._running = Observer(opened), opened.graph.ids, False

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Arrays, dict[str, Any]]:
        super().reset(seed=seed)
        world_seed, game_seed = self.np_random.integers(2**63, size=2).tolist()
        self._game.reseed(game_seed)
        self._running, self._reward = True, 0.0
        observation, turn = self._play(self._world.reset(world_seed), FORWARD)
        return observation, turn.info

    def step(self, action: Any) -> tuple[Arrays, float, bool, bool, dict[str, Any]]:
        if not self._running:
            raise gymnasium.error.ResetNeeded("no episode is running: call reset()")
        poses = self._world.step(np.array([action]))
        observation, turn = self._play(poses, action)
        truncated = bool(poses.last[0]) and not turn.over
        self._running = not (turn.over or truncated)
        return observation, turn.reward, turn.over, truncated, turn.info

    def render(self) -> Any:
        return self._observer.view_image_hwc(self._now) if self.render_mode else None

    def _play(self, poses: Poses, action: int) -> tuple[Arrays, Turn]:
        turn, node = self._game.step(poses), int(poses.node[0])
        self._now = Moment(node, float(poses.bearing_deg[0]), turn.goal_node, action, self._reward)
        self._reward = turn.reward
        turn.info["current_pano_id"] = str(self._ids[node])
        return {name: getattr(self._observer, name)(self._now) for name in self._names}, turn
