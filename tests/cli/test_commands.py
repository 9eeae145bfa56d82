"""The commands, their one-line errors, and Ctrl-C while Python is still importing."""

import csv
import io
import json
import subprocess
import sys
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from PIL import Image

from citynav.city.store import open_city, write_city


@pytest.fixture
def source(tmp_path):
    """One street, running north in the southern hemisphere."""
    ids = ["-a", "=1+1", *(f"n{i}" for i in range(2, 30))]
    folder = tmp_path / "source"
    folder.mkdir()
    (folder / "nodes.txt").write_text(
        "".join(f"{n},90,{-33 + i / 1e4},151\n" for i, n in enumerate(ids))
    )
    (folder / "links.txt").write_text("".join(f"{a},0,{b}\n" for a, b in pairwise(ids)))


def test_import_then_look(command, source, tmp_path):
    assert command("city import source city --center -33,151 --depth 4")[0] == 0
    summary = json.loads(command("city info city --json")[1])
    assert (summary["nodes"], summary["edges"], summary["imagery"]) == (5, 4, "rendered")
    assert summary["bbox"] == pytest.approx([-33, 151, -32.9996, 151])
    rows = list(csv.reader(command("city nodes city")[1].splitlines()))
    assert rows[:2] == [["id", "lat", "lng", "heading_deg"], ["-a", "-33.0", "151.0", "90.0"]]
    assert rows[2][0] == "'=1+1"
    assert command("city view city --node=-a --bearing -10 --out view.png")[0] == 0
    expected = open_city("city").views(np.array([0]), np.array([350.0]))[0]
    np.testing.assert_array_equal(Image.open("view.png"), expected)


def test_no_id_becomes_a_formula_in_a_spreadsheet(command, make_city, tmp_path):
    marked = ["\t=1", " =1", "\r@a", "\uff1d1", "+1", "-1+1"]
    ids = [*marked, "a;=1", "a\t=1", "a\r=1", 'a",=1', "-aB_1"]
    plain = make_city([(10 * i, 0) for i in range(len(ids))])
    graph = replace(plain.graph, ids=np.array(ids))
    write_city(tmp_path / "city", graph, plain.landmarks, plain.panoramas, (4, 8, 3))
    output = command("city nodes city")[1]
    for separator in ",;\t":
        _, *rows = csv.reader(io.StringIO(output, newline=""), delimiter=separator)
        assert len(rows) == len(ids)
        assert not any(cell.lstrip().startswith(tuple("=+@")) for row in rows for cell in row)
    _, *rows = csv.reader(io.StringIO(output, newline=""))
    assert [row[0] for row in rows] == ["'" * (each in marked) + each for each in ids]


@pytest.mark.parametrize("make", ["import source {} --max-nodes 5", "generate {} --nodes 100"])
def test_another_day_has_the_same_streets_and_buildings(command, source, tmp_path, make):
    assert command(f"city {make.format('first')}")[0] == 0
    assert command(f"city {make.format('later')} --day 7")[0] == 0
    for name in ("graph.npz", "scene.npz"):
        assert (tmp_path / "first" / name).read_bytes() == (tmp_path / "later" / name).read_bytes()
    assert open_city("first").fingerprint != open_city("later").fingerprint
    summary = json.loads(command("city info later --json")[1])
    assert (summary["day"], summary["day_kind"]) == (7, "dusk")
    status, _, errors = command(f"city {make.format('never')} --day -1")
    assert status and "--day" in errors and not (tmp_path / "never").exists()


def test_a_small_city_is_drawn_and_says_what_to_change(command, source):
    assert "task.goal_radius_m" in command("city import source city --max-nodes 3")[2]
    assert open_city("city").graph.ids.tolist() in (["n13", "n14", "n15"], ["n14", "n15", "n16"])
    assert command("city info city --preview city.png")[0] == 0
    assert Image.open("city.png").width > 1000


def test_a_named_region_is_the_papers_centre(command, real_data):
    source = real_data / "manhattan"
    assert (
        "paper's midtown has 16,185"
        in command(f"city import {source} a --region midtown --max-nodes 40")[2]
    )
    command(f"city import {source} b --center 40.756889,-73.986147 --max-nodes 40")
    assert open_city("a").fingerprint == open_city("b").fingerprint


def test_generate_then_score_the_baselines(command):
    assert command("city generate town --nodes 150 --seed 2")[0] == 0
    scores = {
        name: json.loads(command(f"eval {name} --city town --episodes 4 --json")[1])
        for name in ("oracle", "heuristic")
    }
    assert scores["heuristic"]["oracle_goal_reward"] == scores["oracle"]["goal_reward"] > 0
    assert scores["heuristic"]["oracle_ratio"] < scores["oracle"]["oracle_ratio"] == 1


def test_eval_prints_one_object_and_draws(command, default_run, tmp_path, monkeypatch):
    monkeypatch.setattr("citynav.evaluation.episodes.EPISODE_STEPS", 40)
    gif = tmp_path / "drive.gif"
    status, out, _ = command(f"eval {default_run} --episodes 2 --json --animation {gif}")
    assert status == 0
    score = json.loads(out)
    assert score["oracle_ratio"] == pytest.approx(
        score["goal_reward"] / score["oracle_goal_reward"]
    )
    assert {"fail_rate", "half_trip_steps", "spl"} < set(score)
    assert Image.open(gif).n_frames > 35


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("city import nowhere out", "nowhere: no such file or folder"),
        ("city import . out", "give source itself"),
        ("city import source/links.txt out", "is no source of a city"),
        ("city import source out --spacing 5", "--spacing does not apply"),
        ("city import source out --buildings source/links.txt", "not an OpenStreetMap file"),
        ("city info {town} --preview out.jpg", "must end in .png"),
        ("city import source out --center 40,-73 --depth 3", "far from any node"),
        ("city import source out --center 40 --depth 3", "expected LAT,LNG"),
        ("city import source out --center nan,0 --depth 3", "--center"),
        ("city import source out --center -33,151", "needs --depth or --max-nodes"),
        ("city import source out --bbox 1,1,2,2", "holds no node"),
        ("city import source out --colour red", "--colour"),
        ("city import source source", "already exists"),
        ("city generate out --nodes 99999999", "--nodes"),
        ("city info source", "source is not a city"),
        ("city view {town} --node=nobody --bearing 0 --out out.png", "no such node"),
        ("city view {town} --node=n1 --bearing inf --out out.png", "--bearing"),
        ("train --city {town} --out out --set wrold.agents=2", "wrold is not a setting"),
        ("train --city {town} --out out --namespace a-b", "not a ROS name"),
        ("train --city {town} --out source", "already exists"),
        ("train --out out --resume", "out is not a run"),
        ("city view {town} --node={node} --bearing 0 --out no/out.png", "no/out.png: No such file"),
        ("city import source out --region harlem", "does not cover --region harlem"),
        ("city import source out --region nyu --bbox 1,1,2,2", "takes the place of"),
        ("city import source out --region soho", "--region"),
        ("train --city {town} --city {town} --out out", "is already given"),
        ("report source", "source is not a run"),
        ("play", "needs a terminal"),
        ("experiments out", "either --source or --city"),
        ("experiments out --city {town}", "needs a second --city"),
        ("experiments out --source nowhere", "nowhere: no such folder"),
        ("experiments source --city {town} --table held-out", "already exists"),
        ("experiments out --city {town} --table held-out --config nothing", "no such file or"),
        ("experiments out --city {town} --table goal-codes", "landmarks-eighth: "),
        ("train --config gridworld --out out --set gridworld.goal=[1,2]", "goal_method"),
        ("play --config paper", "give --city too"),
        ("eval source --city a --city b", "source is not a run"),
        ("eval oracle --city {town} --probes", "for a trained run"),
        ("eval oracle", "needs a --city"),
        ("eval source", "source is not a run"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(command, source, town, tmp_path, line, cause):
    status, output, errors = command(line.format(town=town.path, node=town.graph.ids[0]))
    assert status != 0 and output == ""
    assert cause in errors and errors.count("\n") == 1
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


WITHOUT_RCLPY = """
import sys
sys.modules["rclpy"] = None
from citynav.cli.main import main
try:
    main()
except SystemExit as refusal:
    print(refusal.code)
sys.argv.append("--in-process")
main()
"""


@pytest.mark.system
def test_in_process_needs_no_rclpy(town, tmp_path, small):
    train = [sys.executable, "-c", WITHOUT_RCLPY, "train", "--city", town.path]
    train += ["--out", tmp_path / "run", "--steps", "40", *(f"--set={each}" for each in small)]
    both = subprocess.run(train, capture_output=True, text=True)
    assert (both.returncode, both.stdout) == (0, "1\n")
    assert "rclpy is missing" in both.stderr and "finished after 40 steps" in both.stderr


INTERRUPTED_IMPORT = """
import signal, sys, _citynav_start

class Finder:
    def find_spec(self, name, *_):
        if name == module:
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                raise ImportError("which is what a compiled module makes of it") from None

module = sys.argv.pop(1)
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Finder())
_citynav_start.main()
"""


@pytest.mark.parametrize("module", ["gymnasium", "click", "torch"])
def test_it_gets_one_line(module, tmp_path):
    command = [sys.executable, "-c", INTERRUPTED_IMPORT, module, "train", "--out", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr.strip()) == (130, "citynav: interrupted")
