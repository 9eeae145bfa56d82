"""The three instruction games: their options, their curriculum and their rewards."""

import math
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import Field, model_validator

from citynav.city.store import City
from citynav.envs.goals import Curriculum
from citynav.envs.seeding import Stream, stream_seed
from citynav.envs.streetlearn.games import Aim, CoinGame, Guidance, Turn
from citynav.envs.streetlearn.routes import (
    MAX_INSTRUCTIONS,
    MAX_ROUTES,
    Paths,
    PathsTo,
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
    """Decides the generated routes."""
    num_instructions: int = Field(default=5, ge=1, le=MAX_INSTRUCTIONS)
    """Of a route with more, only the last so many are played."""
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
        if self.instruction_file and (
            given := self.model_fields_set & {"route_count", "route_seed"}
        ):
            raise ValueError(f"{min(given)} is for generated routes, and not an instruction_file")
        return self


class RouteCurriculum:
    def __init__(
        self, routes: list[Route], task: InstructionSettings, phases: Curriculum, episode_steps: int
    ) -> None:
        self._task, self._phases, self._episode_steps = task, phases, episode_steps
        self._length_m = np.array([route[-1].length_m for route in routes])
        self._instructions = np.array([len(route) - 1 for route in routes])

    def allowed(self, steps: int) -> np.ndarray:
        """The indices of the routes within the limits, or if there are none, of the easiest."""
        task, allowed = self._task, np.arange(len(self._length_m))
        if task.instruction_curriculum_type in _BY_INSTRUCTIONS:
            first = task.curriculum_num_instructions_part_1
            most = self._grown(steps, first, max(first, task.num_instructions))
            allowed = np.flatnonzero(self._instructions <= max(most, self._instructions.min()))
        if task.instruction_curriculum_type in _BY_LENGTH:
            bins = np.ceil(self._length_m[allowed] / task.curriculum_bin_distance)
            range_m = self._phases.goal_range_m(steps, self._length_m.max())
            most_bins = np.ceil(range_m / task.curriculum_bin_distance)
            allowed = allowed[bins <= max(most_bins, bins.min())]
        return allowed

    def episode_steps(self, steps: int) -> int:
        if not self._task.curriculum_frame_cap:
            return self._episode_steps
        first = min(self._task.curriculum_frame_cap_part_1, self._episode_steps)
        return self._grown(steps, first, self._episode_steps)

    def _grown(self, steps: int, first: int, last: int) -> int:
        return first + math.ceil(self._phases.share_grown(steps) * (last - first))


class Trip:
    """Waypoints are numbered along `route`. Each but the start counts once, in any order."""

    def __init__(self, paths: Paths, route: Route) -> None:
        self._paths, self.route, self.goal = paths, route, len(route) - 1
        self.latest = 0
        self.left = list(range(1, len(route)))
        nodes = [waypoint.node for waypoint in route[1:]]
        # A node beside two waypoints counts for the earlier, unless it is a waypoint itself.
        self._counts_for = {near: node for node in nodes[::-1] for near in paths.neighbours(node)}
        self._counts_for |= {node: node for node in nodes}
        self._ways: dict[int, PathsTo] = {}

    @property
    def over(self) -> bool:
        return self.goal not in self.left

    @property
    def upcoming(self) -> int:
        """The first waypoint that is left after the latest reached."""
        return next((each for each in self.left if each > self.latest), self.goal)

    def visit(self, node: int) -> list[int]:
        """The waypoints that standing at `node` reaches."""
        centre = self._counts_for.get(node)
        reached = [each for each in self.left if self.route[each].node == centre]
        self.left = [each for each in self.left if each not in reached]
        self.latest = reached[-1] if reached else self.latest
        return reached

    def to_upcoming(self) -> PathsTo:
        target = self.route[self.upcoming].node
        if target not in self._ways:
            self._ways[target] = PathsTo(self._paths, target)
        return self._ways[target]

    def aims(self) -> list[Aim]:
        """Each waypoint that is left, by a way that does not end the episode, and the goal."""
        goal_node = self.route[-1].node
        nodes = [self.route[each].node for each in self.left if self.route[each].node != goal_node]
        at_goal = self._around(goal_node)
        return [*(Aim(self._around(node), at_goal) for node in nodes), Aim(at_goal)]

    def _around(self, centre: int) -> np.ndarray:
        return np.array([node for node, to in self._counts_for.items() if to == centre])


class InstructionGame:
    def __init__(
        self,
        city: City,
        name: str,
        task: InstructionSettings,
        phases: Curriculum,
        episode_steps: int,
    ) -> None:
        if name != _GOAL and task.coin_share:
            raise CitynavError(f"{name} has no coins: coin_share must be 0")
        if name == _INCREMENTAL and task.reward_at_waypoint <= 0:
            raise CitynavError(f"{name} needs a reward_at_waypoint above 0")
        self._name, self._task, self._graph = name, task, city.graph
        self._routes = (
            read_routes(task.instruction_file, city)
            if task.instruction_file
            else generate_routes(city, task.route_count, task.route_seed, task.max_instructions)
        )
        self._curriculum = RouteCurriculum(self._routes, task, phases, episode_steps)
        self._paths, self._coins = Paths(city.graph), CoinGame(city, task, exploring=False)
        self.start_nodes = self._coins.start_nodes
        self._all_steps = 0
        self.most_text_bytes = max(
            sum(len(waypoint.text.encode()) + 1 for waypoint in route) for route in self._routes
        )

    def reseed(self, seed: int) -> None:
        self._rng = np.random.default_rng(seed)
        self._coins.reseed(stream_seed(seed, Stream.COINS))

    def start(self, drawn: Poses) -> Poses:
        route = self._routes[self._rng.choice(self._curriculum.allowed(self._all_steps))]
        self._trip = Trip(self._paths, route[-self._task.num_instructions - 1 :])
        self._steps, self._most_steps = 0, self._curriculum.episode_steps(self._all_steps)
        self._closest_m = math.inf
        first = self._trip.route[0]
        return drawn._replace(
            node=np.array([first.node]), bearing_deg=np.array([first.heading_deg])
        )

    def step(self, poses: Poses) -> Turn:
        node, trip, coins = int(poses.node[0]), self._trip, self._coins.step(poses)
        reward = coins.reward
        if not poses.first[0]:
            self._steps, self._all_steps = self._steps + 1, self._all_steps + 1
            reward += self._early_reward(node) + self._arrival_reward(node)
        goal_node = trip.route[-1].node
        info = coins.info | {
            "num_steps_this_goal": self._steps,
            "current_step": 0 if self._name == _STEP_BY_STEP or trip.over else trip.latest,
            "current_goal_id": str(self._graph.ids[goal_node]),
            "distance_to_goal": self._distance_m(node, trip.goal),
            "reward_current_goal": self._task.reward_at_goal,
        }
        turn_deg = 0.0
        if self._task.calculate_ground_truth:
            next_id, turn_deg = trip.to_upcoming().next_turn(node, float(poses.bearing_deg[0]))
            info |= {"next_pano_id": next_id, "bearing_to_next_pano": turn_deg}
        out_of_time = self._steps >= self._most_steps
        waypoints = np.array([trip.route[n].node for n in trip.left if n != trip.goal], int)
        marks, guidance = coins.marks._replace(waypoints=waypoints), self._guidance(turn_deg)
        return Turn(reward, trip.over, goal_node, info, marks, guidance, out_of_time)

    def aims(self) -> list[Aim]:
        return self._trip.aims()

    def _early_reward(self, node: int) -> float:
        """For a new closest approach to the upcoming waypoint."""
        radius_m = self._task.cone_radius_meters
        distance_m = self._distance_m(node, self._trip.upcoming)
        if self._name == _GOAL or distance_m >= min(radius_m, self._closest_m):
            return 0.0
        self._closest_m = distance_m
        return self._task.max_reward_per_cone * (radius_m - distance_m) / radius_m

    def _arrival_reward(self, node: int) -> float:
        task, reached = self._task, self._trip.visit(node)
        if reached:
            self._closest_m = math.inf
        toll = _STEP_BY_STEP_TOLL if self._name == _STEP_BY_STEP else 0.0
        at_waypoint = 0.0 if self._name == _GOAL else task.reward_at_waypoint - toll
        return sum(task.reward_at_goal if n == self._trip.goal else at_waypoint for n in reached)

    def _guidance(self, turn_deg: float) -> Guidance:
        trip = self._trip
        shown = trip.route
        if self._name == _STEP_BY_STEP:
            shown = shown[min(trip.latest, trip.goal - 1) :][:2]
        return Guidance(
            tuple(waypoint.text for waypoint in shown[:-1]),
            tuple((waypoint.node, waypoint.heading_deg) for waypoint in shown),
            turn_deg,
        )

    def _distance_m(self, node: int, waypoint: int) -> float:
        xy_m = self._graph.xy_m
        return math.dist(xy_m[node], xy_m[self._trip.route[waypoint].node])
