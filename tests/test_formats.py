"""What version 1 stored must open in every later version."""

import json
import tarfile
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import torch

import citynav
from citynav.agents.checkpoints.store import list_checkpoints
from citynav.agents.checkpoints.weights import Weights
from citynav.agents.networks.citynav import Inputs
from citynav.city.store import open_city
from citynav.envs.tasks.goal_codes import goal_code
from citynav.evaluation.report.curves import learning_curve
from citynav.learning.runs.folder import open_run

FIXTURES = Path(__file__).parent / "fixtures" / "v1"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())


@pytest.fixture(autouse=True)
def unpacked(tmp_path, monkeypatch):
    """The city `lane`, the run `run` in it, and GridWorld's run `board`."""
    with tarfile.open(FIXTURES / "stored.tar.xz") as stored:
        stored.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def test_the_city_opens_whole():
    city = open_city("lane")
    assert (city.fingerprint, city.day) == (EXPECTED["fingerprint"], 0)
    assert city.graph.ids.tolist() == [f"p{i}" for i in range(7)]
    assert city.graph.heading_deg.tolist() == [30 * i for i in range(7)]
    assert city.graph.edges.tolist() == [[i, i + 1] for i in range(6)]
    assert city.scene() is not None and len(city.landmarks) == 7
    view = city.views(np.array([3]), np.array([40.0]))
    np.testing.assert_allclose(view.mean((0, 1, 2)), EXPECTED["view_mean_rgb"], atol=0.5)


def test_the_agent_thinks_as_it_did():
    city, run = open_city("lane"), open_run("run")
    network = run.weights.build_network()
    features = network.encoder(torch.as_tensor(city.views(np.array([3]), np.array([40.0]))))
    goal = torch.as_tensor(goal_code(city, run.config.task).of(np.array([6])))
    told = Inputs(goal[None], torch.tensor([[2]]), torch.tensor([[0.5]]), torch.tensor([[False]]))
    logits = network(features[None], told, torch.full((1, 4, 256), 0.1)).logits
    np.testing.assert_allclose(logits.detach().flatten(), EXPECTED["logits"], atol=2e-4)


@pytest.mark.parametrize("name", ["run", "board"])
def test_a_run_is_scored_and_resumed(command, name):
    run = open_run(name)
    assert asdict(run.progress) == EXPECTED["progress"][name] | {"feature_seconds": 0}
    assert learning_curve(run, 0).steps[-1] == run.progress.steps
    assert json.loads(command(f"eval {name} --episodes 1 --json")[1])["oracle_goal_reward"] > 0
    steps = run.progress.steps + run.config.batch_steps
    assert command(f"train --out {name} --resume --in-process --steps {steps}")[0] == 0
    after = open_run(name)
    assert after.progress.steps == steps
    kept = after.weights.under("optimisers.learner.")
    assert {int(kept[name]) for name in kept if name.endswith(".step")} == {
        run.progress.updates + 1
    }


def test_an_old_config_still_means_the_papers_encoder(command):
    steps = open_run("run").progress.steps + 1
    for options in ("--config run/config.yaml --out again --city lane", "--out run --resume"):
        assert command(f"train {options} --in-process --steps {steps}")[0] == 0
    assert open_run("again").config == open_run("run").config
    assert open_run("again").config.network.encoder == "paper"


def test_a_newer_run_is_refused_and_left_alone(command):
    config = Path("run/config.yaml")
    newer = config.read_text().replace("format_version: 1", "format_version: 2\nnovelty: 1")
    config.write_text(newer)
    for line in ("eval run", "train --out run --resume --minutes 1 --in-process"):
        status, _, errors = command(line)
        assert status == 1 and "format version 2, and this citynav reads up to 1: upgrade" in errors
    assert config.read_text() == newer


def test_a_newer_or_truncated_checkpoint_is_refused():
    [path] = list_checkpoints(Path("board"))
    data = path.read_bytes()
    path.write_bytes(Weights({}, {"format_version": 2}).to_bytes())
    with pytest.raises(citynav.CitynavError, match="format version 2"):
        citynav.load_agent("board")
    path.write_bytes(data[:-1])
    with pytest.raises(citynav.CitynavError, match=f"{path.name} is damaged"):
        citynav.load_agent("board")


@pytest.mark.parametrize(
    "name",
    [
        "lane/panoramas.npy",
        *(f"{run}/checkpoints/00000002.safetensors" for run in ("run", "board")),
    ],
)
def test_zeros_are_noticed_in_files_that_have_no_checksum(name):
    size = (path := Path(name)).stat().st_size
    path.write_bytes(path.read_bytes()[: size // 10].ljust(size, b"\0"))
    with pytest.raises(citynav.CitynavError, match=f"{path.name} (is damaged|do not match)"):
        open_city("lane") if name.startswith("lane") else open_run(path.parts[0])
