"""The three instruction games: their options, their curriculum and their rewards."""

import math
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import Field, model_validator

from citynav.city.store import City
from citynav.envs.goals import Curriculum
from citynav.envs.seeding import Stream, stream_seed
from citynav.envs.streetlearn.games import Aim, CoinGame, GameStep
from citynav.envs.streetlearn.routes import (
    MAX_INSTRUCTIONS,
    MAX_ROUTES,
    Paths,
    Route,
    generate_routes,
    read_routes,
)
from citynav.envs.tasks import TaskSettings
from citynav.envs.world import Poses
from citynav.errors import CitynavError

_BY_LENGTH, _BY_INSTRUCTIONS = (1, 3), (2, 3)
INSTRUCTION_GAMES = _GOAL, _INCREMENTAL, _STEP_BY_STEP = (
    "goal_instruction_game",
    "incremental_instruction_game",
    "step_by_step_instruction_game",
)
_STEP_BY_STEP_TOLL = 0.01  # taken off each waypoint's reward


class InstructionSettings(TaskSettings):
    instruction_file: Path | None = None
    """Routes in StreetLearn's format. Without one, they are generated."""
    route_count: int = Field(default=1000, ge=1, le=MAX_ROUTES)
    """How many routes are generated."""
    route_seed: int = Field(default=0, ge=0)
    """The seed of the generated routes."""
    num_instructions: int = Field(default=5, ge=1, le=MAX_INSTRUCTIONS)
    """A longer route is cut to this many final instructions."""
    max_instructions: int = Field(default=5, ge=1, le=MAX_INSTRUCTIONS)
    """Thumbnails are padded to one more than this. No generated route has more instructions."""
    reward_at_waypoint: float = Field(default=0.5, ge=-1e6, le=1e6)
    reward_at_goal: float = Field(default=1.0, ge=-1e6, le=1e6)
    max_reward_per_cone: float = Field(default=0.49, ge=-1e6, le=1e6)
    """Early rewards grow to this at the next waypoint."""
    cone_radius_meters: float = Field(default=50.0, ge=0)
    """Early rewards begin this near the next waypoint."""
    calculate_ground_truth: bool = False
    """Whether `info` tells the next node on the way, and the turn towards it."""
    instruction_curriculum_type: Literal[0, 1, 2, 3] = 0
    """What the curriculum limits: nothing, a route's length, its instructions, or both."""
    curriculum_num_instructions_part_1: int = Field(default=2, ge=1)
    """How many instructions a route may have in phase 1."""
    curriculum_bin_distance: float = Field(default=100.0, ge=1e-3)
    """The limit on a route's length is rounded up to a multiple of these metres."""
    curriculum_frame_cap: bool = False
    """Whether episodes grow longer with the curriculum."""
    curriculum_frame_cap_part_1: int = Field(default=100, ge=1)
    """Actions in an episode of phase 1."""

    @model_validator(mode="after")
    def _check(self) -> "InstructionSettings":
        if self.num_instructions > self.max_instructions:
            raise ValueError(
                f"num_instructions is {self.num_instructions}: raise max_instructions,"
                f" which is {self.max_instructions}, or lower it"
            )
        route_keys = self.model_fields_set & {"route_count", "route_seed"}
        if self.instruction_file and route_keys:
            raise ValueError(
                f"{min(route_keys)} is for generated routes, and not an instruction_file"
            )
        return self


class _Trip:
    """Progress along a route. Each waypoint but the start counts once, in any order."""

    def __init__(self, paths: Paths, route: Route) -> None:
        self.route, self.goal, self.latest = route, len(route) - 1, 0  # indices into the route
        self.left = list(range(1, len(route)))
        nodes = [waypoint.node for waypoint in route[1:]]
        # A node beside two waypoints counts for the earlier, unless it is a waypoint itself.
        self._counts_for = {near: node for node in nodes[::-1] for near in paths.neighbours(node)}
        self._counts_for |= {node: node for node in nodes}

    @property
    def over(self) -> bool:
        return self.goal not in self.left

    @property
    def next_node(self) -> int:
        """The node of the first waypoint that is left after the latest reached."""
        return self.route[next((each for each in self.left if each > self.latest), self.goal)].node

    def visit(self, node: int) -> list[int]:
        """The waypoints that standing at `node` reaches."""
        centre = self._counts_for.get(node)
        reached = [each for each in self.left if self.route[each].node == centre]
        self.left = [each for each in self.left if each not in reached]
        self.latest = reached[-1] if reached else self.latest
        return reached

    def aims(self) -> list[Aim]:
        """The oracle's targets: each waypoint left, by a way that avoids the end, then the goal."""
        goal_node = self.route[-1].node
        nodes = [self.route[each].node for each in self.left if self.route[each].node != goal_node]
        at_goal = self._around(goal_node)
        return [*(Aim(self._around(node), at_goal) for node in nodes), Aim(at_goal)]

    def _around(self, centre: int) -> np.ndarray:
        return np.array([node for node, to in self._counts_for.items() if to == centre])


class InstructionGame(CoinGame):
    _settings: InstructionSettings

    def __init__(
        self, city: City, name: str, task: InstructionSettings, phases: Curriculum, steps: int
    ) -> None:
        """Set the game up. `steps` is the length of an episode once the curriculum is over."""
        if name != _GOAL and task.coin_share:
            raise CitynavError(f"{name} has no coins: coin_share must be 0")
        if name == _INCREMENTAL and task.reward_at_waypoint <= 0:
            raise CitynavError(f"{name} needs a reward_at_waypoint above 0")
        self._routes = (
            read_routes(task.instruction_file, city)
            if task.instruction_file
            else generate_routes(city, task.route_count, task.route_seed, task.max_instructions)
        )
        super().__init__(city, task)
        self._name, self._phases, self._episode_steps = name, phases, steps
        self._paths, self._all_steps = Paths(city.graph), 0
        self._length_m = np.array([route[-1].length_m for route in self._routes])
        self._instructions = np.array([len(route) - 1 for route in self._routes])
        self.most_text_bytes = max(
            sum(len(waypoint.text.encode()) + 1 for waypoint in route) for route in self._routes
        )

    def start(self, seed: int, drawn: Poses) -> Poses:
        super().start(stream_seed(seed, Stream.COINS), drawn)
        task, route = self._settings, np.random.default_rng(seed).choice(self._allowed_routes())
        self._trip = _Trip(self._paths, self._routes[route][-task.num_instructions - 1 :])
        self._steps, self._most_steps, self._closest_m = 0, self._episode_steps, math.inf
        if task.curriculum_frame_cap:
            first_steps = min(task.curriculum_frame_cap_part_1, self._episode_steps)
            self._most_steps = self._grown(first_steps, self._episode_steps)
        node, bearing_deg = (np.array([each]) for each in self._trip.route[0][:2])
        return drawn._replace(node=node, bearing_deg=bearing_deg, xy_m=self._graph.xy_m[node])

    def step(self, poses: Poses) -> GameStep:
        node, trip, coins = int(poses.node[0]), self._trip, super().step(poses)
        reward, goal_node, shown = coins.reward, trip.route[-1].node, trip.route
        if not poses.first[0]:
            self._steps, self._all_steps = self._steps + 1, self._all_steps + 1
            reward += self._early_reward(node) + self._arrival_reward(node)
        info = coins.info | {
            "num_steps_this_goal": self._steps,
            "current_step": 0 if self._name == _STEP_BY_STEP or trip.over else trip.latest,
            "current_goal_id": str(self._graph.ids[goal_node]),
            "distance_to_goal": self._distance_m(node, goal_node),
            "reward_current_goal": self._settings.reward_at_goal,
        }
        turn_deg, facing_deg = 0.0, float(poses.bearing_deg[0])
        if self._settings.calculate_ground_truth:
            next_id, turn_deg = self._paths.next_turn(node, trip.next_node, facing_deg)
            info |= {"next_pano_id": next_id, "bearing_to_next_pano": turn_deg}
        if self._name == _STEP_BY_STEP:
            shown = shown[min(trip.latest, trip.goal - 1) :][:2]
        return coins._replace(
            reward=reward,
            info=info,
            over=trip.over,
            out_of_time=self._steps >= self._most_steps,
            goal_node=goal_node,
            waypoints=np.array([trip.route[n].node for n in trip.left if n != trip.goal], int),
            route=shown,
            turn_deg=turn_deg,
        )

    def aims(self) -> list[Aim]:
        return self._trip.aims()

    def _allowed_routes(self) -> np.ndarray:
        """The indices of the routes within the curriculum's limits, or else of the easiest."""
        task, allowed = self._settings, np.arange(len(self._routes))
        if task.instruction_curriculum_type in _BY_INSTRUCTIONS:
            first = task.curriculum_num_instructions_part_1
            most = self._grown(first, max(first, task.num_instructions))
            allowed = np.flatnonzero(self._instructions <= max(most, self._instructions.min()))
        if task.instruction_curriculum_type in _BY_LENGTH:
            bins = np.ceil(self._length_m[allowed] / task.curriculum_bin_distance)
            range_m = self._phases.goal_range_m(self._all_steps, self._length_m.max())
            most_bins = np.ceil(range_m / task.curriculum_bin_distance)
            allowed = allowed[bins <= max(most_bins, bins.min())]
        return allowed

    def _grown(self, first: int, last: int) -> int:
        """The present value of a limit that grows with the curriculum."""
        return first + math.ceil(self._phases.share_grown(self._all_steps) * (last - first))

    def _early_reward(self, node: int) -> float:
        """The reward for a new closest approach to the next waypoint."""
        radius_m = self._settings.cone_radius_meters
        distance_m = self._distance_m(node, self._trip.next_node)
        if self._name == _GOAL or distance_m >= min(radius_m, self._closest_m):
            return 0.0
        self._closest_m = distance_m
        return self._settings.max_reward_per_cone * (radius_m - distance_m) / radius_m

    def _arrival_reward(self, node: int) -> float:
        task, reached = self._settings, self._trip.visit(node)
        if reached:
            self._closest_m = math.inf
        toll = _STEP_BY_STEP_TOLL if self._name == _STEP_BY_STEP else 0.0
        at_waypoint = 0.0 if self._name == _GOAL else task.reward_at_waypoint - toll
        return sum(task.reward_at_goal if n == self._trip.goal else at_waypoint for n in reached)
