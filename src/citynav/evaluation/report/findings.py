"""What is found out about a run in one world, and the pictures that every kind of world gets."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from citynav.evaluation.metrics import Measures
from citynav.evaluation.report import figures
from citynav.evaluation.report.curves import Curve
from citynav.evaluation.report.trips import Trip
from citynav.evaluation.report.unseen import PictureRow
from citynav.learning.run import Run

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
