"""Examining a run in a city or on a board: its scores and its figures."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import networkx as nx
import numpy as np
import torch
from matplotlib.figure import Figure

from citynav.city.graph import middle_node
from citynav.city.visits import Visit
from citynav.envs.goals import NO_GOAL, SQUARE_DEG, held_out_nodes, landmarks_xy_m, squares
from citynav.envs.grid import Board
from citynav.envs.seeding import Stream, stream_seed
from citynav.envs.simulation import AnySimulation, GridSimulation, Simulation, cell_xy_m
from citynav.envs.world import WorldSettings
from citynav.evaluation import policies
from citynav.evaluation.episodes import EPISODE_STEPS, Episodes, Measures, Trip, first_trips
from citynav.evaluation.pictures import PictureSet, ShownSimulation, picture_sets
from citynav.evaluation.policies import PolicyFactory, TrainedAgent
from citynav.evaluation.probes import probe
from citynav.evaluation.report import figures
from citynav.evaluation.report.figures import Curve, learning_curve
from citynav.evaluation.scoring import BoardScorer, CityScorer, Scored, mean_summary
from citynav.evaluation.sketches import animate_grid
from citynav.learning.run import Run
from citynav.perception.changes import BLANK, CHANGES, MIXED

GRIDWORLD = "GridWorld"
ON_TRAINING_PICTURES = "oracle_ratio on training pictures"
STAGES = ("baselines", "scores", "maps", "animation", "held-out goals", "probes")
TRIPS, _TRIPS_AN_EPISODE = 100, 8
_ROUTES = 5
_ANIMATED_STEPS = 150

Announce = Callable[..., None]
"""Called with the name of each of the `STAGES` that begins, and perhaps a detail."""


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


class PictureRow(NamedTuple):
    """The scores on one set of pictures."""

    name: str
    remark: str
    unseen: bool
    measures: Measures
    strip: bytes  # a WebP of views side by side, from the same poses in every row


@dataclass
class Findings:
    """What the page shows of one run in one of its worlds."""

    run: Run
    world: str
    world_key: str  # the same for the same world, wherever it is kept
    curve: Curve | None  # a mapped agent has none
    baselines: dict[str, Measures]
    baseline_rewards: dict[str, float]  # goal reward for 1000 steps
    scores: dict[str, Measures]  # the headline first
    pictures: list[Picture] = field(default_factory=list)
    picture_rows: list[PictureRow] = field(default_factory=list)  # the training pictures' first
    probes: dict[str, float] = field(default_factory=dict)
    rendered: bool = False
    credit: str = ""
    coverage: float = 1.0  # the share of the city that starts and goals lay in

    @property
    def mapped(self) -> bool:
        return self.curve is None

    @property
    def headline(self) -> Measures:
        """The main score: in a city, the mean on unseen pictures beside the training score."""
        measures = next(iter(self.scores.values()))
        if not self.picture_rows:
            return measures
        return measures | {ON_TRAINING_PICTURES: self.picture_rows[0].measures["oracle_ratio"]}

    def add(self, title: str, caption: str, figure: Figure) -> None:
        self.pictures.append(Picture(title, caption, figures.webp(figure)))


class Examiner:
    """Scores runs for the report. Those with one world and task share their baselines' episodes."""

    def __init__(self, options: ReportOptions) -> None:
        self._options, self._scorers = options, dict[Hashable, Any]()
        self._world_seed = stream_seed(options.seed, Stream.EVALUATION)

    def in_city(
        self, run: Run, agent: TrainedAgent, visits: Sequence[Visit], announce: Announce
    ) -> Findings:
        city, task, options = agent.city, agent.task, self._options
        sets = picture_sets(visits, options.changes, agent.seen)
        if not any(each.unseen for each in sets):  # a report needs its headline
            sets.insert(0, PictureSet(change=MIXED, unseen=True))
        scorer = self._city_scorer(agent, visits)
        announce("baselines")
        baselines = scorer.baselines
        scorecard = scorer.scorecard(agent.policy(), sets, partial(announce, "scores"))
        scores = {
            "agent, unseen pictures": mean_summary([each.measures for each in scorecard.unseen]),
            "agent, training pictures": scorecard.training.measures,
        }
        world = agent.pathway - len(run.city_records) + run.config.worlds
        sources = [city, *(visit.source for visit in visits)]
        found = Findings(
            run,
            city.path.name,
            city.fingerprint,
            None if agent.is_mapped else learning_curve(run, world),
            baselines,
            {name: measures["goal_reward"] or 0.0 for name, measures in baselines.items()},
            scores | baselines,
            picture_rows=[self._row(scorer, s) for s in (scorecard.training, *scorecard.others)],
            rendered=any(each.imagery == "rendered" for each in sources),
            credit=" ".join(dict.fromkeys(each.credit for each in sources if each.credit)),
            coverage=scorer.coverage,
        )

        announce("maps")
        streets = figures.Streets(city.graph.xy_m, city.graph.edges, "m", task.goal_radius_m)
        driven = scorecard.unseen[0]
        shown = f" on unseen pictures ({driven.pictures.name})"
        _add_plots(found, streets, _routes(driven.played), self._trips_to_the_middle(agent), shown)
        if options.animation:
            announce("animation")
            animation = scorecard.animate(_ANIMATED_STEPS, "WEBP")
            found.pictures.append(Picture("Animation", f"The agent at work{shown}.", animation))
        if task.held_out != "none":
            announce("held-out goals")
            self._add_held_out(found, agent, streets)
        if options.probes and not agent.is_mapped and (driven.played.goal_node != NO_GOAL).all():
            announce("probes")
            probed = probe(agent, options.seed)
            found.probes = probed.errors
            caption = (
                "Where decoders of the goal LSTM put the agent and its goals, in a new episode"
                " on the training pictures."
            )
            found.add("Probes", caption, figures.decoded(streets, probed))
        return found

    def on_board(
        self, run: Run, board: Board, device: torch.device, announce: Announce
    ) -> Findings:
        steps, policy = (
            run.config.world.episode_steps,
            partial(policies.trained, run.weights, device),
        )
        scorer = BoardScorer(board, steps, self._options.episodes, self._options.seed)
        scorer = self._scorers.setdefault(scorer, scorer)
        announce("baselines")
        baselines = scorer.baselines
        # In training, the look at an episode's last observation counts as a step.
        rewards = {
            name: 1000 * (each["goal_reward"] or 0) / ((each["steps"] or 0) + 1)
            for name, each in baselines.items()
        }
        announce("scores")
        scores, curve = {"agent": scorer.score(policy())[0]} | baselines, learning_curve(run, 0)
        found = Findings(run, GRIDWORLD, GRIDWORLD, curve, baselines, rewards, scores)

        def trips(on: Board, agents: int) -> list[Trip]:
            world = WorldSettings(agents=agents, episode_steps=steps)
            return self._trips(GridSimulation(on, world, self._world_seed), policy)

        announce("maps")
        cells = nx.convert_node_labels_to_integers(nx.grid_2d_graph(board.height, board.width))
        lines = np.array(cells.edges, int).reshape(-1, 2)
        streets = figures.Streets(cell_xy_m(board), lines, "cells", 0.4)
        routes = [(trip.node, trip.goal_node) for trip in trips(board, _ROUTES)]
        down, across = divmod(int(routes[0][1]), board.width)
        to_one = board.model_copy(update={"goal": (across, down), "goal_method": "right_bottom"})
        _add_plots(found, streets, routes, trips(to_one, TRIPS))
        if self._options.animation:
            announce("animation")
            animation = animate_grid(board, steps, policy(), self._world_seed, "WEBP")
            found.pictures.append(Picture("Animation", "The agent at work.", animation))
        return found

    def _city_scorer(self, agent: TrainedAgent, visits: Sequence[Visit] = ()) -> CityScorer:
        city, options = agent.city, self._options
        scorer = CityScorer(city, agent.task, options.episodes, options.seed, visits)
        within = None if scorer.within is None else scorer.within.tobytes()
        return self._scorers.setdefault((city.fingerprint, city.view, agent.task, within), scorer)

    def _row(self, scorer: CityScorer, scored: Scored) -> PictureRow:
        # There are so many views that a strip of `mixed` shows each change once.
        pictures, world = scored.pictures, WorldSettings(agents=len(CHANGES))
        seed = self._options.seed
        now = ShownSimulation(scorer.city, world, scorer.task, seed, pictures, scorer.within)
        strip = figures.webp(np.hstack(list(now.views())))
        return PictureRow(pictures.name, _remark(scored), pictures.unseen, scored.measures, strip)

    def _trips(self, now: AnySimulation, policy: Callable[..., PolicyFactory]) -> list[Trip]:
        """Each agent's first trip, with its value estimates if the policy has any."""
        values: list[np.ndarray] = []
        make = policy(watch=lambda outputs: values.append(outputs.value[0].numpy(force=True)))
        trips = first_trips(now, make(len(now.poses.node), self._options.seed))
        value = np.array(values).reshape(-1, len(trips))
        return [trip._replace(value=value[: len(trip.reward), i]) for i, trip in enumerate(trips)]

    def _trips_to_the_middle(self, agent: TrainedAgent) -> list[Trip]:
        """Trips to the city's middle, less those that start there or cannot reach it."""
        graph, goal = agent.city.graph, middle_node(agent.city.graph)
        agents = min(TRIPS, _TRIPS_AN_EPISODE * self._options.episodes)
        world = WorldSettings(agents=agents, episode_steps=EPISODE_STEPS)
        now = Simulation(agent.city, world, agent.task, self._world_seed, only_goal=goal)
        joined = graph.piece == graph.piece[goal]
        good_start = joined & (graph.distances_m(graph.xy_m[goal]) > agent.task.goal_radius_m)
        trips = self._trips(now, agent.policy)
        return [trip for trip in trips if good_start[trip.node[0]] and trip.goal_node == goal]

    def _add_held_out(self, found: Findings, agent: TrainedAgent, streets: figures.Streets) -> None:
        graph, task, grid = agent.city.graph, agent.task, agent.task.held_out
        for goals in ("training", "held_out"):
            scored = self._city_scorer(agent.with_goals(goals)).score(agent.policy())
            name = f"agent, training pictures, {goals.replace('_', '-')} goals"
            found.scores[name] = scored.measures
        nodes = held_out_nodes(graph, grid)
        south_west = np.unique(squares(graph, grid)[nodes], axis=0)
        corners_deg = np.stack([south_west, south_west + 1], axis=1) * SQUARE_DEG[grid]
        corners_m = graph.frame.to_xy_m(corners_deg[..., 0], corners_deg[..., 1])
        marks = landmarks_xy_m(agent.city, task) if task.goal_code == "landmarks" else np.zeros(0)
        caption = f"The {grid} grid holds out {nodes.mean():.0%} of the nodes."
        found.add("Held-out squares", caption, figures.held_out(streets, corners_m, nodes, marks))


def _add_plots(
    found: Findings,
    streets: figures.Streets,
    routes: list[tuple[np.ndarray, int]],
    trips: list[Trip],
    shown: str = "",
) -> None:
    """Add the plots that cities and boards share. `shown` names the pictures of the routes."""
    if found.curve:
        caption = (
            "The agent in training, against the baselines in evaluation. Short episodes, a"
            " curriculum or held-out goals set the two apart."
        )
        caption = caption if len(found.curve.steps) else "The run's logs hold no curve."
        plot = figures.learning({"agent": [found.curve]}, found.baseline_rewards)
        found.add("Learning curve", caption, plot)
    caption = f"The first trips{shown}, each from its dot to its numbered goal."
    found.add("Routes", caption, figures.routes(streets, routes))
    caption = f"Over {len(trips)} trips to one goal{', on the training pictures' if shown else ''}."
    if trips and not found.mapped:
        found.add("Value function", caption, figures.value_map(streets, trips))
    if trips:
        found.add("Steps against distance", caption, figures.steps_against_distance(streets, trips))


def _routes(played: Episodes) -> list[tuple[np.ndarray, int]]:
    """The nodes and the goal of the first trips of the first episode."""
    ends = pairwise([0, *np.flatnonzero(played.goal_reward[:, 0]), len(played.node)])
    return [(played.node[a : b + 1, 0], played.goal_node[a, 0]) for a, b in ends][:_ROUTES]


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
