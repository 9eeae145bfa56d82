"""`citynav/StreetLearn-v0`."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from functools import cached_property
from os import PathLike
from typing import Any

import gymnasium
import numpy as np

from citynav.city.store import City, open_city
from citynav.city.views.projection import FIELD_OF_VIEW_DEG, VIEW_SIZE, ViewSettings
from citynav.envs.goals import Curriculum
from citynav.envs.gym import Arrays, check_render_mode
from citynav.envs.streetlearn.games import CoinGame, CourierGame, Game, Oracle, Turn
from citynav.envs.streetlearn.instructions import (
    INSTRUCTION_GAMES,
    InstructionGame,
    InstructionSettings,
)
from citynav.envs.streetlearn.observations import Moment, Observer, spaces_of
from citynav.envs.streets import ACTIONS, FORWARD
from citynav.envs.tasks import TaskSettings
from citynav.envs.world import Poses, StreetWorld, WorldSettings
from citynav.errors import CitynavError
from citynav.settings import validate

_GAMES = ("coin_game", "exploration_game", "courier_game", *INSTRUCTION_GAMES)
_INSTRUCTION_OPTIONS = InstructionSettings.model_fields.keys() - TaskSettings.model_fields.keys()


class StreetLearnEnv(gymnasium.Env):
    """One agent. `task` takes the fields of `TaskSettings`, with StreetLearn's defaults.

    In an instruction game it takes those of `InstructionSettings`.
    """

    metadata: dict[str, Any] = {"render_fps": 10, "render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(
        self,
        city: str | PathLike[str],
        game: str = "coin_game",
        observations: Sequence[str] = ("view_image", "graph_image"),
        episode_steps: int = 1000,
        curriculum: Mapping[str, float] | None = None,
        render_mode: str | None = None,
        *,
        view_size_px: int = VIEW_SIZE,
        view_field_of_view_deg: float = FIELD_OF_VIEW_DEG,
        **task: Any,
    ) -> None:
        if game not in _GAMES:
            raise CitynavError(f"game {game!r} is unknown: use {', '.join(_GAMES)}")
        self.render_mode = check_render_mode(render_mode, self.metadata)
        world = validate(WorldSettings, {"episode_steps": episode_steps})
        view = validate(
            ViewSettings, {"size_px": view_size_px, "field_of_view_deg": view_field_of_view_deg}
        )
        self._rules = rules = _rules(game, task, bool(curriculum))
        if isinstance(observations, str) or not observations:
            raise CitynavError(f"observations is {observations!r}: give a list of names")
        self._names = list(observations)
        if "ground_truth_direction" in self._names:
            rules = rules.model_copy(update={"calculate_ground_truth": True})
        opened, phases = open_city(city, view), validate(Curriculum, curriculum or {})
        self._game = _game(opened, game, rules, phases, world.episode_steps)
        thumbnails = rules.max_instructions + 1 if isinstance(rules, InstructionSettings) else 0
        text_bytes = self._game.most_text_bytes if isinstance(self._game, InstructionGame) else 0
        spaces = spaces_of(opened, thumbnails, text_bytes)
        if set(observations) - set(spaces):
            raise CitynavError(
                f"observations is {observations!r}: for {game}, list some of {', '.join(spaces)}"
            )
        self.action_space = gymnasium.spaces.Discrete(ACTIONS)
        self.observation_space = gymnasium.spaces.Dict(
            {n: deepcopy(spaces[n]) for n in self._names}
        )
        self._world = StreetWorld(opened.graph, world, self._game.start_nodes, 0, rules.forward)
        self._observer, self._graph = Observer(opened, thumbnails), opened.graph
        self._running = False

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Arrays, dict[str, Any]]:
        if options is not None and options != {}:
            raise CitynavError(f"options is {options!r}: reset takes none in this environment")
        super().reset(seed=seed)
        world_seed, game_seed = self.np_random.integers(2**63, size=2).tolist()
        self._game.reseed(game_seed)
        self._running, self._reward = True, 0.0
        start = self._game.start(self._world.reset(world_seed))
        self._world.poses = start._replace(xy_m=self._graph.xy_m[start.node])
        observation, turn = self._play(self._world.poses, FORWARD)
        return observation, turn.info

    def step(self, action: Any) -> tuple[Arrays, float, bool, bool, dict[str, Any]]:
        self._require_episode()
        poses = self._world.step(np.array([action]))
        observation, turn = self._play(poses, action)
        truncated = (bool(poses.last[0]) or turn.out_of_time) and not turn.over
        self._running = not (turn.over or truncated)
        return observation, turn.reward, turn.over, truncated, turn.info

    def oracle_action(self) -> int:
        """The first of the fewest actions to the goal, the nearest coin or the next waypoint."""
        self._require_episode()
        return self._oracle.action(self._game.aims(), self._now.node, self._now.bearing_deg)

    def render(self) -> Any:
        return self._observer.view_image_hwc(self._now) if self.render_mode else None

    def _play(self, poses: Poses, action: int) -> tuple[Arrays, Turn]:
        turn, node = self._game.step(poses), int(poses.node[0])
        bearing_deg = float(poses.bearing_deg[0])
        self._now = Moment(
            node, bearing_deg, turn.goal_node, action, self._reward, turn.marks, turn.guidance
        )
        self._reward = turn.reward
        turn.info["current_pano_id"] = str(self._graph.ids[node])
        return {name: getattr(self._observer, name)(self._now) for name in self._names}, turn

    @cached_property
    def _oracle(self) -> Oracle:
        return Oracle(self._graph, self._rules)

    def _require_episode(self) -> None:
        if not self._running:
            raise gymnasium.error.ResetNeeded("no episode is running: call reset()")


def _rules(game: str, task: dict[str, Any], has_curriculum: bool) -> TaskSettings:
    if "kind" in task:
        raise CitynavError("kind is for citynav/Courier-v0: here the task is the game")
    if game in INSTRUCTION_GAMES:
        rules = validate(InstructionSettings, {"forward": "nearest"} | task)
        if has_curriculum and not (rules.instruction_curriculum_type or rules.curriculum_frame_cap):
            raise CitynavError(
                f"a curriculum for {game} needs instruction_curriculum_type or curriculum_frame_cap"
            )
        return rules
    if has_curriculum and game != "courier_game":
        raise CitynavError(f"{game} has no goals for a curriculum")
    if misplaced := task.keys() & _INSTRUCTION_OPTIONS:
        raise CitynavError(f"{min(misplaced)} is for the instruction games, and not {game}")
    return validate(TaskSettings, {"forward": "nearest", "coin_share": 0.5} | task)


def _game(city: City, name: str, rules: TaskSettings, phases: Curriculum, steps: int) -> Game:
    if isinstance(rules, InstructionSettings):
        return InstructionGame(city, name, rules, phases, steps)
    if name == "courier_game":
        return CourierGame(city, rules, phases)
    return CoinGame(city, rules, exploring=name == "exploration_game")
