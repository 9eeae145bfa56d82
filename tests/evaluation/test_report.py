import base64
import io
import json
import shutil
import statistics
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

from citynav.evaluation.report.curves import Curve, mean_and_spread
from citynav.evaluation.subjects import TrainedAgent
from citynav.learning.in_process import train_in_process
from citynav.learning.runs.preparation import prepare_run


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.pictures, self.text = set(), [], {}, ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attrs):
        attrs = dict(attrs)
        self.tags.add(tag)
        self.links += [attrs[key] for key in ("src", "href") if key in attrs]
        if tag == "img":
            data = base64.b64decode(attrs["src"].split(",")[1])
            self.pictures[attrs["alt"]] = Image.open(io.BytesIO(data))

    def handle_data(self, data):
        self.text += data


def test_a_report_stands_alone_and_names_stay_text(command, town, tmp_path, small, monkeypatch):
    for module in ("episodes", "report.findings"):
        monkeypatch.setattr(f"citynav.evaluation.{module}.EPISODE_STEPS", 250)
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


@pytest.fixture
def hurried(monkeypatch):
    for module in ("episodes", "report.findings"):
        monkeypatch.setattr(f"citynav.evaluation.{module}.EPISODE_STEPS", 100)
    monkeypatch.setattr("citynav.evaluation.probes._UPDATES", 2)


def test_each_visit_and_change_has_a_row_and_a_strip(command, town, robot_run, make_visit, hurried):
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
    command, robot_run, tmp_path, monkeypatch, hurried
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


def test_seeds_are_compared_by_mean_and_spread(command, tmp_path):
    runs = [tmp_path / f"$x^{seed}_$" for seed in range(3)]
    for seed, run in enumerate(runs):
        other = ["learner.discount=0.5"] if seed == 2 else []
        train_in_process(prepare_run(run, "gridworld", other, steps=1280, seed=seed))
    assert command(f"report {' '.join(map(str, runs))} --out all.html")[0] == 0
    rates = [json.loads(command(f"eval {run} --json")[1])["fail_rate"] for run in runs[:2]]
    page = Page(tmp_path / "all.html")
    assert f"{statistics.mean(rates):.2f} ± {statistics.stdev(rates):.2f}" in page.text
    assert f"{runs[0]}, {runs[1]}2" in page.text and "Learning curves" in page.pictures


def test_curves_are_averaged_as_far_as_all_go():
    curves = [
        Curve(np.array([0, 10, 20]), np.array([0, 4, 8])),
        Curve(np.array([0, 5]), np.array([0, 4])),
    ]
    np.testing.assert_allclose(mean_and_spread(curves), [[0, 5], [0, 3], [0, 2**0.5]])
