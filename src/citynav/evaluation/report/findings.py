"""Examining a run in a city or on a board: its scores and its figures."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import networkx as nx
import numpy as np
import torch
from matplotlib.figure import Figure

from citynav.city.graph import middle_node
from citynav.city.store import City
from citynav.city.visits import Visit
from citynav.envs.goals import NO_GOAL, SQUARE_DEG, held_out_nodes, landmarks_xy_m, squares
from citynav.envs.grid import Board
from citynav.envs.seeding import Stream, stream_seed
from citynav.envs.simulation import GridSimulation, Simulation, cell_xy_m
from citynav.envs.tasks import TaskSettings
from citynav.envs.world import WorldSettings
from citynav.evaluation import policies
from citynav.evaluation.animation import animate_grid
from citynav.evaluation.episodes import EPISODE_STEPS, Episodes, Measures, measure, play
from citynav.evaluation.grid import measure_grid
from citynav.evaluation.pictures import PictureSet, ShownSimulation, picture_sets
from citynav.evaluation.policies import TrainedAgent
from citynav.evaluation.probes import probe
from citynav.evaluation.report import figures
from citynav.evaluation.report.figures import webp
from citynav.evaluation.report.measurements import (
    Announce,
    Baselines,
    Curve,
    Stage,
    Trip,
    first_trips,
    learning_curve,
)
from citynav.evaluation.scoring import Scorecard, Scored, score_pictures, scored_nodes
from citynav.learning.run import Run
from citynav.perception.changes import BLANK, CHANGES, MIXED

_SAMPLES = len(CHANGES)  # so that a strip of `mixed` shows each change once


class PictureRow(NamedTuple):
    name: str
    remark: str
    unseen: bool
    measures: Measures
    strip: bytes  # a WebP of views side by side, from the same poses in every row


def report_sets(
    visits: Sequence[Visit], changes: Sequence[str], seen: Collection[str]
) -> list[PictureSet]:
    """Those asked for, and `mixed` if none of them is unseen: a report needs its headline."""
    sets = picture_sets(visits, changes, seen)
    if any(each.unseen for each in sets):
        return sets
    return [PictureSet(change=MIXED, unseen=True), *sets]


def picture_rows(
    city: City, task: TaskSettings, scorecard: Scorecard, seed: int
) -> list[PictureRow]:
    """The training pictures' first."""
    rows = []
    for scored in (scorecard.training, *scorecard.others):
        pictures, world = scored.pictures, WorldSettings(agents=_SAMPLES)
        views = ShownSimulation(city, world, task, seed, pictures, scorecard.within).views()
        strip, remark = webp(np.hstack(list(views))), _remark(scored)
        rows.append(PictureRow(pictures.name, remark, pictures.unseen, scored.measures, strip))
    return rows


def _remark(scored: Scored) -> str:
    visit, change, unseen = scored.pictures
    remarks = []
    if change == MIXED:
        remarks.append("one of the eight changes in each episode")
    if change == BLANK:
        remarks.append("a control, not in the mean")
    if visit and not unseen:
        remarks.append("not unseen: trained on, so not in the mean")
    if visit and not change:
        remarks.append(f"covers {visit.coverage:.1%} of the city")
    if visit and visit.coverage < 1:
        remarks.append(f"{scored.uncovered_steps:.1%} of the steps had no picture")
    return "; ".join(remarks)


TRIPS, ROUTES = 100, 5
ON_TRAINING_PICTURES = "oracle_ratio on training pictures"


@dataclass(frozen=True)
class ReportOptions:
    episodes: int
    seed: int = 0
    changes: tuple[str, ...] = ()
    probes: bool = True
    animation: bool = True


class Picture(NamedTuple):
    title: str
    caption: str
    data: bytes  # WebP

    @classmethod
    def of(cls, title: str, caption: str, figure: Figure) -> "Picture":
        return cls(title, caption, figures.webp(figure))


@dataclass
class Findings:
    run: Run
    world: str
    world_key: str  # the same for the same world, wherever it is kept
    curve: Curve | None  # a mapped agent has none
    baselines: dict[str, Measures]
    baseline_rewards: dict[str, float]  # goal reward for 1000 steps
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
        return measures | {ON_TRAINING_PICTURES: training}


def common_pictures(
    found: Findings,
    streets: figures.Streets,
    routes: list[tuple[np.ndarray, int]],
    trips: list[Trip],
    shown: str = "",  # the pictures that the routes were driven on
) -> list[Picture]:
    pictures = [] if found.curve is None else [_curve_picture(found.curve, found.baseline_rewards)]
    caption = f"The first trips{shown}, each from its dot to its numbered goal."
    pictures.append(Picture.of("Routes", caption, figures.routes(streets, routes)))
    caption = f"Over {len(trips)} trips to one goal{', on the training pictures' if shown else ''}."
    if trips and not found.mapped:
        pictures.append(Picture.of("Value function", caption, figures.value_map(streets, trips)))
    if trips:
        plot = figures.steps_against_distance(streets, trips)
        pictures.append(Picture.of("Steps against distance", caption, plot))
    return pictures


def _curve_picture(curve: Curve, baselines: dict[str, float]) -> Picture:
    caption = (
        "The agent in training, against the baselines in evaluation. Short episodes, a curriculum"
        " or held-out goals set the two apart."
    )
    return Picture.of(
        "Learning curve",
        caption if len(curve.steps) else "The run's logs hold no curve.",
        figures.learning({"agent": [curve]}, baselines),
    )


_ANIMATED_STEPS = 150
_TRIPS_AN_EPISODE = 8


def examine_city(
    run: Run,
    agent: TrainedAgent,
    visits: Sequence[Visit],
    options: ReportOptions,
    baselines: Baselines,
    announce: Announce,
) -> Findings:
    graph, task = agent.city.graph, agent.task
    found, scorecard = _scores(run, agent, visits, options, baselines, announce)
    driven = scorecard.headline_sets[0]
    has_goals = (driven.played.goal_node != NO_GOAL).all()
    announce(Stage.MAPS)
    streets = figures.Streets(graph.xy_m, graph.edges, "m", task.goal_radius_m)
    shown = f" on unseen pictures ({driven.pictures.name})"
    trips = _to_the_middle(agent, min(TRIPS, _TRIPS_AN_EPISODE * options.episodes), options.seed)
    found.pictures += common_pictures(found, streets, _routes(driven.played), trips, shown)
    if options.animation:
        announce(Stage.ANIMATION)
        animation = scorecard.animate(agent.city, task.goal_radius_m, _ANIMATED_STEPS, "WEBP")
        found.pictures.append(Picture("Animation", f"The agent at work{shown}.", animation))
    if task.held_out != "none":
        announce(Stage.HELD_OUT)
        for goals in ("training", "held_out"):
            name = f"agent, training pictures, {goals.replace('_', '-')} goals"
            found.scores[name] = _measures(agent.with_goals(goals), options, baselines)
        found.pictures.append(_held_out_picture(agent, streets))
    if options.probes and has_goals and not agent.is_mapped:
        announce(Stage.PROBES)
        probed = probe(agent, options.seed)
        found.probes = probed.errors
        caption = (
            "Where decoders of the goal LSTM put the agent and its goals, in a new episode"
            " on the training pictures."
        )
        found.pictures.append(Picture.of("Probes", caption, figures.decoded(streets, probed)))
    return found


def _scores(
    run: Run,
    agent: TrainedAgent,
    visits: Sequence[Visit],
    options: ReportOptions,
    baselines: Baselines,
    announce: Announce,
) -> tuple[Findings, Scorecard]:
    """The findings without their pictures, and the episodes behind them."""
    city, task = agent.city, agent.task
    sets = report_sets(visits, options.changes, agent.seen)
    within = scored_nodes(city, task, sets)
    announce(Stage.BASELINES)
    oracle, measured = baselines.oracle(city, task, within), baselines.in_city(city, task, within)
    scorecard = score_pictures(
        city,
        task,
        agent.policy(),
        sets,
        options.episodes,
        options.seed,
        best=oracle,
        announce=partial(announce, Stage.SCORES),
    )
    scores = {
        "agent, unseen pictures": scorecard.headline,
        "agent, training pictures": scorecard.training.measures,
    }
    world = agent.pathway - len(run.city_records) + run.config.worlds
    sources = [city, *(visit.source for visit in visits)]
    found = Findings(
        run,
        city.path.name,
        city.fingerprint,
        None if agent.is_mapped else learning_curve(run, world),
        measured,
        {name: measures["goal_reward"] or 0.0 for name, measures in measured.items()},
        scores | measured,
        rendered=any(each.imagery == "rendered" for each in sources),
        credit=" ".join(dict.fromkeys(each.credit for each in sources if each.credit)),
        mapped=agent.is_mapped,
        picture_rows=picture_rows(city, task, scorecard, options.seed),
        coverage=scorecard.coverage,
    )
    return found, scorecard


def _measures(agent: TrainedAgent, options: ReportOptions, baselines: Baselines) -> Measures:
    city, task = agent.city, agent.task
    played = play(city, task, agent.policy(), options.episodes, options.seed)
    return measure(city.graph, task, played, baselines.oracle(city, task))


def _routes(played: Episodes) -> list[tuple[np.ndarray, int]]:
    ends = pairwise([0, *np.flatnonzero(played.goal_reward[:, 0]), EPISODE_STEPS])
    return [(played.node[a : b + 1, 0], played.goal_node[a, 0]) for a, b in ends][:ROUTES]


def _to_the_middle(agent: TrainedAgent, count: int, seed: int) -> list[Trip]:
    city, task, graph = agent.city, agent.task, agent.city.graph
    goal = middle_node(graph)
    world = WorldSettings(agents=count, episode_steps=EPISODE_STEPS)
    world_seed = stream_seed(seed, Stream.EVALUATION)
    now = Simulation(city, world, task, world_seed, only_goal=goal)
    trips = first_trips(now, lambda watch: agent.policy(watch=watch), seed)
    real = (graph.piece == graph.piece[goal]) & (
        graph.distances_m(graph.xy_m[goal]) > task.goal_radius_m
    )
    return [trip for trip in trips if real[trip.node[0]] and trip.goal_node == goal]


def _held_out_picture(agent: TrainedAgent, streets: figures.Streets) -> Picture:
    graph, task = agent.city.graph, agent.task
    nodes = held_out_nodes(graph, task.held_out)
    south_west = np.unique(squares(graph, task.held_out)[nodes], axis=0)
    corners_deg = np.stack([south_west, south_west + 1], axis=1) * SQUARE_DEG[task.held_out]
    corners_m = graph.frame.to_xy_m(corners_deg[..., 0], corners_deg[..., 1])
    marks = landmarks_xy_m(agent.city, task) if task.goal_code == "landmarks" else np.zeros((0, 2))
    caption = f"The {task.held_out} grid holds out {nodes.mean():.0%} of the nodes."
    return Picture.of(
        "Held-out squares", caption, figures.held_out(streets, corners_m, nodes, marks)
    )


GRIDWORLD = "GridWorld"


def examine_grid(
    run: Run,
    board: Board,
    device: torch.device,
    options: ReportOptions,
    baselines: Baselines,
    announce: Announce,
) -> Findings:
    steps, seed = run.config.world.episode_steps, options.seed
    announce(Stage.BASELINES)
    measured = baselines.on_board(board, steps)
    # In training, the look at an episode's last observation counts as a step.
    rewards = {
        name: 1000 * (each["goal_reward"] or 0) / ((each["steps"] or 0) + 1)
        for name, each in measured.items()
    }
    announce(Stage.SCORES)
    policy = policies.trained(run.weights, device)
    scores = {"agent": measure_grid(board, steps, policy, options.episodes, seed)} | measured
    found = Findings(run, GRIDWORLD, GRIDWORLD, learning_curve(run, 0), measured, rewards, scores)
    announce(Stage.MAPS)
    lines = nx.convert_node_labels_to_integers(nx.grid_2d_graph(board.height, board.width)).edges
    streets = figures.Streets(cell_xy_m(board), np.array(lines, int).reshape(-1, 2), "cells", 0.4)
    world_seed = stream_seed(seed, Stream.EVALUATION)

    def trips(on: Board, agents: int) -> list[Trip]:
        now = GridSimulation(on, WorldSettings(agents=agents, episode_steps=steps), world_seed)
        return first_trips(
            now, lambda watch: policies.trained(run.weights, device, watch=watch), seed
        )

    shown = trips(board, ROUTES)
    down, across = divmod(int(shown[0].goal_node), board.width)
    to_one = board.model_copy(update={"goal": (across, down), "goal_method": "right_bottom"})
    routes = [(trip.node, trip.goal_node) for trip in shown]
    found.pictures += common_pictures(found, streets, routes, trips(to_one, TRIPS))
    if options.animation:
        announce(Stage.ANIMATION)
        animation = animate_grid(board, steps, policy, world_seed, file_format="WEBP")
        found.pictures.append(Picture("Animation", "The agent at work.", animation))
    return found
