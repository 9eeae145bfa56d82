import base64
import io
import json
import os
import shutil
import statistics
import sys
from html.parser import HTMLParser
from itertools import takewhile
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image

from citynav.evaluation import policies
from citynav.evaluation.policies import TrainedAgent
from citynav.evaluation.report import figures
from citynav.evaluation.report.figures import Curve, mean_and_spread
from citynav.evaluation.report.findings import _ANIMATED_STEPS
from citynav.evaluation.report.page import _announcers
from citynav.learning.in_process import train_in_process
from citynav.learning.preparation import prepare_run


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.pictures, self.text = set(), [], {}, ""
        self.rows, self._cell = [], False
        self.feed(path.read_text())

    def handle_starttag(self, tag, attrs):
        attrs = dict(attrs)
        self.tags.add(tag)
        self.links += [attrs[key] for key in ("src", "href") if key in attrs]
        if tag == "tr":
            self.rows.append([])
        if tag in ("th", "td"):
            self.rows[-1].append("")
        self._cell = tag in ("th", "td") or (tag == "wbr" and self._cell)
        if tag == "img":
            data = base64.b64decode(attrs["src"].split(",")[1])
            self.pictures[attrs["alt"]] = Image.open(io.BytesIO(data))

    def handle_endtag(self, tag):
        self._cell = False

    def handle_data(self, data):
        data = data.replace("\N{NO-BREAK SPACE}", " ")
        self.text += data
        if self._cell:
            self.rows[-1][-1] += data

    def first_table(self):
        """Its rows, each by the names of the columns. The first column's name is empty."""
        names, *rows = self.rows
        rows = takewhile(lambda row: row[0], rows)
        return [dict(zip(names, row, strict=False)) for row in rows]


def forbid(monkeypatch, *names):
    for name in names:
        monkeypatch.setattr(f"citynav.evaluation.{name}", Mock(side_effect=AssertionError(name)))


def spy(monkeypatch, name):
    monkeypatch.setattr(policies, name, watched := Mock(wraps=getattr(policies, name)))
    return watched


@pytest.fixture
def hurried(monkeypatch):
    few = {
        "episodes.EPISODE_STEPS": 50,
        "report.findings.EPISODE_STEPS": 50,
        "report.findings.TRIPS": 4,
    }
    few |= {"probes._UPDATES": 2, "probes._EPISODES": 4, "probes._TESTED_EPISODES": 2}
    for name, value in (few | {"report.findings._ANIMATED_STEPS": 3}).items():
        monkeypatch.setattr(f"citynav.evaluation.{name}", value)


def test_a_report_stands_alone_and_names_stay_text(
    command, town, tmp_path, small, hurried, monkeypatch
):
    monkeypatch.setattr("citynav.evaluation.episodes.EPISODE_STEPS", 150)
    monkeypatch.setattr("citynav.evaluation.report.findings._ANIMATED_STEPS", _ANIMATED_STEPS)
    city = shutil.copytree(town.path, tmp_path / "<script>a&amp;b")
    run = tmp_path / "<marquee>$x^$"
    settings = [*small, "task.held_out=fine", "task.goal_radius_m=20"]
    train_in_process(prepare_run(run, None, settings, cities=[str(city)], steps=80))
    assert command(f"report {run} --episodes 2")[:2] == (0, f"{run / 'report.html'}\n")
    page = Page(run / "report.html")
    assert not page.tags & {"script", "marquee"}
    assert f"{run} in {city.name}" in page.text and "held-out goals" in page.text
    assert all(link.startswith("data:") for link in page.links)
    assert set(page.pictures) == {
        *["Learning curve", "Routes", "Value function", "Steps against distance"],
        *["Animation", "Held-out squares", "Probes"],
        *["Views: training pictures", "Views: mixed"],
    }
    assert page.pictures["Animation"].n_frames > 50
    assert (run / "report.html").stat().st_size < 1_500_000


@pytest.fixture
def undrawn(monkeypatch):
    """Plots are built, but not rendered, which is most of a short report's time."""
    webp, blank = figures.webp, np.zeros((1, 1, 3), np.uint8)
    monkeypatch.setattr(
        figures, "webp", lambda each: webp(each if isinstance(each, np.ndarray) else blank)
    )


def test_each_visit_and_change_has_a_row_and_a_strip(
    command, town, robot_run, make_visit, hurried, undrawn
):
    visit = make_visit(town, "<b id=x>west", kept=town.graph.xy_m[:, 0] < 50)
    options = f"{robot_run} --visit '{visit}' --visit {town.path} --change grey --episodes 2"
    assert command(f"report {options} --out page.html")[0] == 0
    page, summary = (
        Page(visit.parent / "page.html"),
        json.loads(command(f"eval {options} --json")[1]),
    )
    assert f"{summary['oracle_ratio']:.2f} of the oracle's reward on unseen pictures" in page.text
    assert f"{visit}covers {summary['coverage']:.1%} of the city" in page.text
    assert f"{town.path}not unseen" in page.text
    own, other, grey = (
        np.array(page.pictures[f"Views: {name}"])
        for name in ("training pictures", visit, f"{visit} + grey")
    )
    assert abs(own.astype(int) - other).mean() < 5 and not np.ptp(grey, axis=-1).any()


def test_a_mapped_agent_has_no_probes_value_or_curve(
    command, robot_run, tmp_path, monkeypatch, hurried, undrawn
):
    monkeypatch.setattr(TrainedAgent, "is_mapped", True)
    twin = shutil.copytree(robot_run, tmp_path / "twin")
    assert command(f"report {robot_run} {twin} --episodes 1 --out page.html")[0] == 0
    page = Page(tmp_path / "page.html")
    assert set(page.pictures) == {
        *["Routes", "Steps against distance", "Animation"],
        *["Views: training pictures", "Views: mixed"],
    }
    assert "A mapped agent" in page.text and "oracle_ratio on training pictures" in page.text
    assert "map-free" not in page.text and "LSTM" not in page.text


def test_each_task_has_its_own_baselines_which_play_once(
    command, town, small, tmp_path, monkeypatch, hurried, undrawn
):
    settings = {"a": [], "b": [], "c": ["task.goal_code=scalars"], "d": ["task.goal_radius_m=40"]}
    for seed, (name, own) in enumerate(settings.items()):
        own = [*small, "task.goal_radius_m=20", *own]
        train_in_process(
            prepare_run(tmp_path / name, None, own, cities=[str(town.path)], steps=1, seed=seed)
        )
    monkeypatch.setattr("citynav.evaluation.episodes.EPISODE_STEPS", 100)
    forbid(monkeypatch, "report.findings.probe", "scoring.Scorecard.animate")
    oracle, heuristic = spy(monkeypatch, "oracle"), spy(monkeypatch, "heuristic")
    status, out, errors = command("report a b c d --episodes 2 --no-probes --no-animation")
    assert (status, out) == (0, "a/report.html\n")
    assert oracle.call_count == heuristic.call_count == 3
    stages = ["baselines", "scores (training pictures)", "scores (mixed)", "maps"]
    assert [line for line in errors.splitlines() if line.startswith("[4/4]")] == [
        f"[4/4] d in town: {stage}" for stage in stages
    ]
    page = Page(tmp_path / "a" / "report.html")
    rows = page.first_table()
    assert [(row[""], row.get("runs")) for row in rows] == [
        ("Task 1", None),
        ("task.goal_radius_m=20.0, task.goal_code=landmarks", "2"),
        ("task.goal_radius_m=20.0, task.goal_code=scalars", "1"),
        *[("all of these", "3"), ("oracle", ""), ("heuristic", "")],
        ("Task 2", None),
        ("task.goal_radius_m=40.0, task.goal_code=landmarks", "1"),
        *[("oracle", ""), ("heuristic", "")],
    ]
    for row, run in ((rows[4], "b"), (rows[8], "d")):
        summary = json.loads(command(f"eval {run} --episodes 2 --json")[1])
        assert float(row["goal_reward"]) == pytest.approx(summary["oracle_goal_reward"], abs=0.5)
    assert rows[4]["goal_reward"] != rows[8]["goal_reward"] and "different tasks" in page.text
    assert {"Learning curves, task 1", "Learning curves, task 2"} <= set(page.pictures)
    assert not {"Probes", "Animation"} & set(page.pictures) and "LSTM" not in page.text


@pytest.mark.system
def test_no_table_is_clipped_in_a_browser(command, robot_run, tmp_path, hurried):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on the PATH")
    twin = shutil.copytree(robot_run, tmp_path / "twin")
    options = "--episodes 1 --no-probes --no-animation --out page.html"
    assert command(f"report {robot_run} {twin} {options}")[0] == 0
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(
            executable_path=chromium, chromium_sandbox=os.geteuid() != 0
        )
        page = browser.new_page(offline=True)
        page.set_content((tmp_path / "page.html").read_text())
        for width_px in (768, 1100, 1400):
            page.set_viewport_size({"width": width_px, "height": 800})
            hidden_px = page.locator(".scrolls").evaluate_all(
                "boxes => boxes.map(box => box.scrollWidth - box.clientWidth)"
            )
            assert hidden_px == [0] * 5


def test_a_terminal_gets_one_bar_that_names_the_run_and_stage(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    with _announcers(["a in town", "{b} in town"]) as (first, second):
        first("probes")
        second("baselines")
    drawn = [line.strip() for line in terminal.getvalue().split("\r") if "town" in line]
    assert drawn[0].endswith("[1/2] a in town: probes") and "\n" not in terminal.getvalue()
    assert drawn[1].startswith("50%") and drawn[1].endswith("[2/2] {b} in town: baselines")


def test_a_board_is_animated(command, board_run, tmp_path):
    assert command(f"report {board_run} --episodes 1 --out page.html")[0] == 0
    animation = Page(tmp_path / "page.html").pictures["Animation"]
    assert animation.format == "WEBP" and animation.n_frames > 1


def test_seeds_are_compared_by_mean_and_spread(command, tmp_path, monkeypatch, undrawn):
    forbid(monkeypatch, "report.findings.animate_grid")
    at_random = spy(monkeypatch, "at_random")
    runs = [tmp_path / f"$x^{seed}_$" for seed in range(3)]
    for seed, run in enumerate(runs):
        other = ["learner.discount=0.5"] if seed == 2 else []
        train_in_process(prepare_run(run, "gridworld", other, steps=1280, seed=seed))
    assert command(f"report {' '.join(map(str, runs))} --no-animations --out all.html")[0] == 0
    rates = [json.loads(command(f"eval {run} --json")[1])["fail_rate"] for run in runs[:2]]
    page = Page(tmp_path / "all.html")
    assert f"{statistics.mean(rates):.2f} ± {statistics.stdev(rates):.2f}" in page.text
    assert f"{runs[0]}, {runs[1]}2" in page.text and "Learning curves" in page.pictures
    seeds, other, both, *baselines = page.first_table()
    assert (seeds[""], other[""]) == ("learner.discount=0.9", "learner.discount=0.5")
    assert [row[""] for row in baselines] == ["oracle", "random"] and both["runs"] == "3"
    assert baselines[0]["oracle_ratio"] == "1.00" and at_random.call_count == 1


def test_curves_are_averaged_as_far_as_all_go():
    curves = [
        Curve(np.array([0, 10, 20]), np.array([0, 4, 8])),
        Curve(np.array([0, 5]), np.array([0, 4])),
    ]
    np.testing.assert_allclose(mean_and_spread(curves), [[0, 5], [0, 3], [0, 2**0.5]])
