import warnings

import numpy as np
import pytest

from citynav.evaluation.episodes import Trip
from citynav.evaluation.probes import Probed
from citynav.evaluation.report import figures
from citynav.evaluation.report.comparison import differences, group_names
from citynav.evaluation.report.figures import Curve
from citynav.learning.config import RunConfig, config_layer

XY_M = np.array([[0.0, 0.0], [100.0, 0.0], [100.0, 300.0]])
STREETS = figures.Streets(XY_M, np.array([[0, 1], [1, 2]]), "m", 20.0)
CURVE = Curve(np.array([0, 10]), np.array([0.0, 5.0]))
TRIPS = [Trip(np.arange(3), np.zeros(2), 2, arrived) for arrived in (True, False)]


def learning(names):
    return figures.learning({name: [CURVE] for name in names}, {"oracle": 6, "heuristic": 1})


def names_of(*settings):
    return group_names(differences(settings), len(settings))


@pytest.mark.parametrize(
    "draw",
    [
        lambda: learning(["agent"]),
        lambda: learning([f"visits={'W' * 90}{number}" for number in range(12)]),
        lambda: figures.steps_against_distance(STREETS, TRIPS),
        lambda: figures.held_out(STREETS, XY_M[None, ::2], np.ones(3, bool), XY_M),
        lambda: figures.decoded(STREETS, Probed({}, XY_M, XY_M, XY_M, XY_M)),
    ],
    ids=["one curve", "many long names", "steps", "held out", "probes"],
)
def test_a_legend_lies_in_the_figure_and_clear_of_the_axes(draw):
    figure = draw()
    figure.draw_without_rendering()
    [axes], [legend] = figure.axes, figure.legends
    box = legend.get_window_extent()
    assert axes.get_legend() is None and not box.overlaps(axes.get_tightbbox())
    assert all(figure.bbox.contains(*corner) for corner in box.corners())
    assert axes.bbox.height > 3 * figure.dpi


def test_a_legend_shows_any_name_as_text():
    names = ["_hidden", "a=$x^$", "a=東京", "a=大阪", "a=Zürich"]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        figure = learning(names)
        figures.webp(figure)
    assert [text.get_text() for text in figure.legends[0].get_texts()] == [
        *["_hidden", "a=$x^$", r"a=\u6771\u4eac", r"a=\u5927\u962a", "a=Zürich"],
        *["oracle", "heuristic"],
    ]


def test_groups_are_named_by_what_differs():
    skip, no_skip = ({"steps": 1, "network": {"skip": each}} for each in (True, False))
    assert names_of(skip, no_skip) == ["network.skip=true", "network.skip=false"]
    assert names_of(skip) == ["agent"]


def test_a_section_may_be_off_and_a_mapping_may_lack_a_key():
    surveys = [{"survey": each} for each in (None, {"share": 0.1, "a": 1}, {"share": 0.2, "a": 1})]
    assert names_of(*surveys) == [
        "survey=null",
        "survey=on, survey.share=0.1",
        "survey=on, survey.share=0.2",
    ]
    assert names_of({"losses": {}}, {"losses": {"x": 0.5}}) == ["losses.x=unset", "losses.x=0.5"]


def test_presets_get_short_names():
    presets = [
        RunConfig(**config_layer(name), cities=("town",)).model_dump(mode="json")
        for name in ("unguided", "paper", "mapped")
    ]
    names = names_of(*presets)
    assert len(set(names)) == 3 and len(differences(presets)) > 10
    assert all(len(name) < 64 and name.endswith(" more)") for name in names)
    assert names[2].startswith("method=mapped")


def test_each_ablation_is_named_by_its_own_change():
    full = dict.fromkeys("abcde", True)
    assert names_of(full, *(full | {key: False} for key in full)) == [
        "a=true, b=true, c=true (+2 more)",
        *[f"{key}=false (+4 more)" for key in full],
    ]


def test_names_that_shorten_to_the_same_are_numbered():
    first, second = names_of(*({"path": f"{'x' * 50}{n}{'x' * 50}"} for n in range(2)))
    assert first != second and len(first) < 45
