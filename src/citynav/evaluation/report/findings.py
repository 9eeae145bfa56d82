"""Examining a run in each of its worlds, for the report."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import networkx as nx
import numpy as np
import torch

from citynav.agents.policies.grid_oracle import solvable
from citynav.city.regions import middle_node
from citynav.city.visits import Visit
from citynav.envs.grid.board import Board
from citynav.envs.grid.simulation import GridSimulation, cell_xy_m
from citynav.envs.seeding import Stream, stream_seed
from citynav.envs.simulation import Simulation
from citynav.envs.tasks.goal_codes import landmarks_xy_m
from citynav.envs.tasks.goals import SQUARE_DEG, held_out_nodes, squares
from citynav.envs.world import WorldSettings
from citynav.evaluation import policies
from citynav.evaluation.drawing.animation import animate_grid
from citynav.evaluation.episodes import AGENTS_AT_ONCE, EPISODE_STEPS, play
from citynav.evaluation.grid import measure_grid
from citynav.evaluation.metrics import Measures, measure, score
from citynav.evaluation.probes import probe
from citynav.evaluation.report import figures
from citynav.evaluation.report.curves import Curve, learning_curve
from citynav.evaluation.report.trips import Trip, first_trips
from citynav.evaluation.report.unseen import PictureRow, picture_rows, report_sets
from citynav.evaluation.scorecard import score_pictures
from citynav.evaluation.subjects import TrainedAgent
from citynav.learning.runs.folder import Run

_TRIPS, _ROUTES, _ANIMATED_STEPS = 100, 5, 150


class Picture(NamedTuple):
    title: str
    caption: str
    data: bytes
    kind: str = "png"


@dataclass
class Findings:
    run: Run
    world: str
    world_key: str  # the same for the same world, wherever it is kept
    curve: Curve | None  # a mapped agent has none
    baselines: dict[str, float]  # goal reward for 1000 steps
    scores: dict[str, Measures]  # the headline first
    pictures: list[Picture] = field(default_factory=list)
    probes: dict[str, float] = field(default_factory=dict)
    rendered: bool = False
    credit: str = ""
    mapped: bool = False
    picture_rows: list[PictureRow] = field(default_factory=list)  # the training pictures' first
    coverage: float = 1.0  # the share of the city that starts and goals lay in

    @property
    def headline(self) -> Measures:
        """In a city it is the mean over unseen pictures, beside the training pictures' score."""
        measures = next(iter(self.scores.values()))
        if not self.picture_rows:
            return measures
        training = self.picture_rows[0].measures["oracle_ratio"]
        return measures | {"oracle_ratio on training pictures": training}


def examine_city(
    run: Run,
    agent: TrainedAgent,
    episodes: int,
    seed: int,
    visits: Sequence[Visit] = (),
    changes: Sequence[str] = (),
) -> Findings:
    city, task, graph = agent.city, agent.task, agent.city.graph
    sets = report_sets(visits, changes, agent.seen)
    scorecard = score_pictures(city, task, agent.policy(), sets, episodes, seed, agent.roaming)
    wandered = play(city, task, policies.heuristic(city), episodes, seed, within=scorecard.within)
    scores = {
        "agent, unseen pictures": scorecard.headline,
        "agent, training pictures": scorecard.training.measures,
        "oracle": measure(graph, task, scorecard.oracle, scorecard.oracle),
        "heuristic": measure(graph, task, wandered, scorecard.oracle),
    }
    world = agent.pathway - len(run.city_records) + run.config.worlds
    sources = [city, *(visit.source for visit in visits)]
    found = Findings(
        run,
        city.path.name,
        city.fingerprint,
        None if agent.is_mapped else learning_curve(run, world),
        {name: scores[name]["goal_reward"] or 0.0 for name in ("oracle", "heuristic")},
        scores,
        rendered=any(each.imagery == "rendered" for each in sources),
        credit=" ".join(dict.fromkeys(each.credit for each in sources if each.credit)),
        mapped=agent.is_mapped,
        picture_rows=picture_rows(city, task, scorecard, seed),
        coverage=scorecard.coverage,
    )
    played = scorecard.headline_sets[0].played
    streets = figures.Streets(graph.xy_m, graph.edges, "m", task.goal_radius_m)
    ends = pairwise([0, *np.flatnonzero(played.goal_reward[:, 0]), EPISODE_STEPS])
    routes = [(played.node[a : b + 1, 0], played.goal_node[a, 0]) for a, b in ends][:_ROUTES]
    gif = scorecard.animate(city, task.goal_radius_m, _ANIMATED_STEPS)
    shown = f" on unseen pictures ({scorecard.headline_sets[0].pictures.name})"
    trips = _to_the_middle(agent, seed)
    found.pictures += _common_pictures(found, streets, routes, trips, gif, shown)
    if task.held_out != "none":
        for goals in ("training", "held_out"):
            tested = agent.with_goals(goals)
            name = f"agent, training pictures, {goals.replace('_', '-')} goals"
            scores[name] = score(
                city, tested.task, tested.policy(), episodes, seed, tested.roaming
            )[0]
        found.pictures.append(_held_out_picture(agent, streets))
    if not agent.is_mapped:
        probed = probe(agent, seed)
        found.probes = probed.errors
        caption = (
            "Where decoders of the goal LSTM put the agent and its goals, in a new episode"
            " on the training pictures."
        )
        found.pictures.append(Picture("Probes", caption, figures.decoded(streets, probed)))
    return found


def examine_grid(
    run: Run, board: Board, device: torch.device, episodes: int, seed: int
) -> Findings:
    steps = run.config.world.episode_steps
    named = {"agent": policies.trained(run.weights, device)}
    if solvable(board, AGENTS_AT_ONCE, steps):
        named["oracle"] = policies.grid_oracle(steps)
    named["random"] = policies.at_random
    scores = {name: measure_grid(board, steps, d, episodes, seed) for name, d in named.items()}
    # In training, the look at an episode's last observation counts as a step.
    baselines = {
        name: 1000 * (each["goal_reward"] or 0) / ((each["steps"] or 0) + 1)
        for name, each in list(scores.items())[1:]
    }
    found = Findings(
        run, "GridWorld", board.model_dump_json(), learning_curve(run, 0), baselines, scores
    )
    lines = nx.convert_node_labels_to_integers(nx.grid_2d_graph(board.height, board.width)).edges
    streets = figures.Streets(cell_xy_m(board), np.array(lines, int).reshape(-1, 2), "cells", 0.4)
    world_seed = stream_seed(seed, Stream.EVALUATION)

    def trips(on: Board, agents: int) -> list[Trip]:
        now = GridSimulation(on, WorldSettings(agents=agents, episode_steps=steps), world_seed)
        return first_trips(
            now, lambda watch: policies.trained(run.weights, device, watch=watch), seed
        )

    shown = trips(board, _ROUTES)
    down, across = divmod(int(shown[0].goal_node), board.width)
    to_one = board.model_copy(update={"goal": (across, down), "goal_method": "right_bottom"})
    routes = [(trip.node, trip.goal_node) for trip in shown]
    gif = animate_grid(board, steps, named["agent"], world_seed)
    found.pictures += _common_pictures(found, streets, routes, trips(to_one, _TRIPS), gif)
    return found


def _to_the_middle(agent: TrainedAgent, seed: int) -> list[Trip]:
    city, task, graph = agent.city, agent.task, agent.city.graph
    goal = middle_node(graph)
    world = WorldSettings(agents=_TRIPS, episode_steps=EPISODE_STEPS)
    world_seed = stream_seed(seed, Stream.EVALUATION)
    now = Simulation(city, world, task, world_seed, only_goal=goal, roaming=agent.roaming)
    trips = first_trips(now, lambda watch: agent.policy(watch=watch), seed)
    real = (graph.piece == graph.piece[goal]) & (
        graph.distances_m(graph.xy_m[goal]) > task.goal_radius_m
    )
    return [trip for trip in trips if real[trip.node[0]]]


def _common_pictures(
    found: Findings,
    streets: figures.Streets,
    routes: list[tuple[np.ndarray, int]],
    trips: list[Trip],
    gif: bytes,
    shown: str = "",  # the pictures that the routes and the animation were driven on
) -> list[Picture]:
    pictures = [] if found.curve is None else [_curve_picture(found.curve, found.baselines)]
    caption = f"The first trips{shown}, each from its dot to its numbered goal."
    pictures.append(Picture("Routes", caption, figures.routes(streets, routes)))
    caption = f"Over {len(trips)} trips to one goal{', on the training pictures' if shown else ''}."
    if trips and not found.mapped:
        pictures.append(Picture("Value function", caption, figures.value_map(streets, trips)))
    if trips:
        plot = figures.steps_against_distance(streets, trips)
        pictures.append(Picture("Steps against distance", caption, plot))
    return [*pictures, Picture("Animation", f"The agent at work{shown}.", gif, "gif")]


def _curve_picture(curve: Curve, baselines: dict[str, float]) -> Picture:
    caption = (
        "The agent in training, against the baselines in evaluation. Short episodes, a curriculum"
        " or held-out goals set the two apart."
    )
    return Picture(
        "Learning curve",
        caption if len(curve.steps) else "The run's logs hold no curve.",
        figures.learning({"agent": [curve]}, baselines),
    )


def _held_out_picture(agent: TrainedAgent, streets: figures.Streets) -> Picture:
    graph, task = agent.city.graph, agent.task
    nodes = held_out_nodes(graph, task.held_out)
    south_west = np.unique(squares(graph, task.held_out)[nodes], axis=0)
    corners_deg = np.stack([south_west, south_west + 1], axis=1) * SQUARE_DEG[task.held_out]
    corners_m = graph.frame.to_xy_m(corners_deg[..., 0], corners_deg[..., 1])
    marks = landmarks_xy_m(agent.city, task) if task.goal_code == "landmarks" else np.zeros((0, 2))
    caption = f"The {task.held_out} grid holds out {nodes.mean():.0%} of the nodes."
    return Picture("Held-out squares", caption, figures.held_out(streets, corners_m, nodes, marks))
