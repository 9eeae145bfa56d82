"""The report's rows for sets of pictures: their scores, and what they look like."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from citynav.city.store import City
from citynav.city.visits import Visit
from citynav.envs.tasks import TaskSettings
from citynav.envs.world import WorldSettings
from citynav.evaluation.metrics import Measures
from citynav.evaluation.pictures import PictureSet, ShownSimulation, picture_sets
from citynav.evaluation.report.figures import webp
from citynav.evaluation.scorecard import Scorecard, Scored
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
