"""What long work prints when standard error is a file."""

import io
import itertools
import json
import re
import sys

import pytest

from citynav.progress import progress_bar


@pytest.fixture
def slow_clock(monkeypatch):
    """Each look at a bar's clock takes three seconds."""
    monkeypatch.setattr("tqdm.std.time", itertools.count(0, 3).__next__)
    monkeypatch.setattr("citynav.evaluation.episodes.EPISODE_STEPS", 20)


def test_a_log_gets_whole_lines_ever_more_rarely_and_none_for_short_work(monkeypatch, capsys):
    now_s = 0
    monkeypatch.setattr("tqdm.std.time", lambda: now_s)
    for seconds in (4, 110):
        for _ in progress_bar(range(seconds), "working"):
            now_s += 1
    output, errors = capsys.readouterr()
    assert output == "" and errors.replace("\n", "").isprintable()
    counts = [re.fullmatch(r"working: .* (\d+)/110 .*", line)[1] for line in errors.splitlines()]
    assert counts == ["5", "10", "20", "40", "70", "100"]


def test_a_terminal_gets_one_bar(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    assert list(progress_bar(range(3), "working")) == [0, 1, 2]
    assert terminal.getvalue().count("\n") == 1 and "\rworking: 100%" in terminal.getvalue()


@pytest.mark.parametrize(
    ("subject", "doing"),
    [("{run} --change grey", {"playing", "scoring"}), ("{board}", {"playing"})],
)
def test_eval_keeps_its_lines_out_of_the_json(
    command, robot_run, board_run, slow_clock, subject, doing
):
    subject = subject.format(run=robot_run, board=board_run)
    _, output, errors = command(f"eval {subject} --episodes 2 --json")
    assert json.loads(output)["episodes"] == 2
    assert {line.partition(":")[0] for line in errors.splitlines()} == doing


def test_train_tells_of_its_steps(command, slow_clock, monkeypatch):
    monkeypatch.setattr("citynav.learning.monitor._WRITE_EVERY_S", 0)
    _, output, errors = command("train --config gridworld --out run --steps 1 --in-process")
    assert output == "" and re.match(r"100%.* steps, .* goal reward", errors)


def test_train_tells_of_its_features(
    command, make_city, resnet_weights, brief_extraction, slow_clock
):
    city = make_city([(100 * node, 0) for node in range(4)])
    line = f"train --config mapped --city {city.path} --out run --in-process --set view.size_px=32"
    status, _, errors = command(line)
    assert status == 0 and "fitting the encoder: " in errors and "features of plain: " in errors
