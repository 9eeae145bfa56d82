"""The three instruction games' rewards, and what they show."""

import math

import numpy as np

from citynav.city.store import City
from citynav.envs.seeding import Stream, stream_seed
from citynav.envs.streetlearn.games import Aim, CoinGame, Guidance, Turn
from citynav.envs.streetlearn.instructions.curriculum import RouteCurriculum
from citynav.envs.streetlearn.instructions.generation import generate_routes
from citynav.envs.streetlearn.instructions.route_file import read_routes
from citynav.envs.streetlearn.instructions.settings import InstructionSettings
from citynav.envs.streetlearn.instructions.trip import Trip
from citynav.envs.streetlearn.paths import Paths
from citynav.envs.tasks.curriculum import Curriculum
from citynav.envs.world import Poses
from citynav.errors import CitynavError

INSTRUCTION_GAMES = _GOAL, _INCREMENTAL, _STEP_BY_STEP = (
    "goal_instruction_game",
    "incremental_instruction_game",
    "step_by_step_instruction_game",
)
_STEP_BY_STEP_TOLL = 0.01  # taken off each waypoint's reward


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
