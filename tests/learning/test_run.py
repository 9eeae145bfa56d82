"""A run's folder under kills, full disks, moves and numbers that are not finite."""

import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from citynav.agents.actor import Actor
from citynav.agents.checkpoint import list_checkpoints, load_checkpoint
from citynav.errors import CitynavError
from citynav.evaluation.policies import trained_agents
from citynav.files import draft_of
from citynav.learning import trainer as trainer_module
from citynav.learning.in_process import World, train_in_process
from citynav.learning.preparation import prepare_run
from citynav.learning.run import LOCK_FILES, claimed, locked, open_run
from citynav.learning.trainer import Trainer

CPU = torch.device("cpu")


def is_finite(run):
    checkpoints = [load_checkpoint(path).tensors for path in list_checkpoints(run)]
    return checkpoints and all(t.isfinite().all() for each in checkpoints for t in each.values())


@pytest.fixture
def board(board_run, tmp_path):
    return shutil.copytree(board_run, tmp_path / "board")


def assert_resumes(folder):
    before = open_run(folder).progress
    train_in_process(prepare_run(folder, resume=True, steps=before.steps + 1))
    run = open_run(folder)
    assert run.progress.updates == before.updates + 1
    assert run.weights.tensors["optimisers.learner.0.step"] == run.progress.updates
    assert not list(folder.glob("checkpoints/.*"))


@pytest.mark.system
def test_a_kill_during_a_write_loses_no_checkpoint(board):
    newest = list_checkpoints(board)[-1]
    kept, steps = newest.read_bytes(), open_run(board).progress.steps
    draft = draft_of(newest.with_stem(f"{int(newest.stem) + 1:08}"))
    # The kernel kills a process whose file grows past this limit.
    code = f"""
import resource, signal
from citynav.cli.main import main
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, ({len(kept) // 2},) * 2)
main()
"""
    options = ["--out", board, "--resume", "--in-process", f"--steps={steps + 1}"]
    ended = subprocess.run([sys.executable, "-c", code, "train", *options], timeout=240)
    assert (ended.returncode, draft.stat().st_size) == (-signal.SIGXFSZ, len(kept) // 2)
    assert list_checkpoints(board)[-1].read_bytes() == kept
    assert_resumes(board)


def test_a_full_disk_ends_the_run_and_loses_no_checkpoint(board, tmp_path):
    disk, size = tmp_path / "disk", sum(p.stat().st_size for p in board.rglob("*")) + 500_000
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", f"-osize={size}", "disk", disk]).returncode:
        pytest.skip("mounting a small disk needs root")
    try:
        folder = shutil.copytree(board, disk / "run")
        with pytest.raises(CitynavError, match="safetensors: No space left on device"):
            train_in_process(prepare_run(folder, resume=True, steps=1000))
        assert open_run(folder).progress == open_run(board).progress
        subprocess.run(["mount", "-oremount,size=100m", disk], check=True)
        assert_resumes(folder)
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_checkpoint_is_written_at_the_start_and_then_twice_a_minute_of_progress(
    tmp_path, monkeypatch
):
    trainer, clock = Trainer(prepare_run(tmp_path, "gridworld"), CPU), SimpleNamespace(s=0)
    monkeypatch.setattr(trainer_module, "time", SimpleNamespace(monotonic=lambda: clock.s))
    counts = []
    with trainer.session():
        for clock.s in (0, 29, 30, 59, 60, 99):
            trainer.progress.updates += clock.s < 99
            trainer.save_if_due()
            counts.append(int(list_checkpoints(tmp_path)[-1].stem))
    assert counts == [1, 1, 2, 2, 3, 3]
    assert int(list_checkpoints(tmp_path)[-1].stem) == 3


def test_what_a_kill_leaves_before_the_settings_are_written_is_no_obstacle(tmp_path):
    for name in (*LOCK_FILES, ".config.yaml.draft"):
        (tmp_path / name).touch()
    assert prepare_run(tmp_path, "gridworld").config.gridworld


@pytest.mark.parametrize("resume", [False, True])
def test_a_folder_of_other_files_is_left_alone(tmp_path, resume):
    (tmp_path / "config.yaml").write_text("mine: 1")
    with pytest.raises(CitynavError, match=r"already exists|lacks 'format_version'"):
        prepare_run(tmp_path, "gridworld", resume=resume)
    assert {p.name: p.read_text() for p in tmp_path.iterdir()} == {"config.yaml": "mine: 1"}


@pytest.mark.parametrize("hold", [locked, claimed])
def test_two_trainings_cannot_share_a_folder(board, monkeypatch, hold):
    monkeypatch.setattr("citynav.learning.run._LAST_SAVE_S", 0.1)
    before = (board / "config.yaml").read_text()
    with hold(board), pytest.raises(CitynavError, match="another process"):
        prepare_run(board, resume=True, minutes=1)
    assert (board / "config.yaml").read_text() == before


@pytest.mark.parametrize("settings", ["pretrained", "small"])
def test_a_run_that_diverges_says_so_and_saves_no_ruin(town, tmp_path, request, settings):
    settings = [*request.getfixturevalue(settings), "learner.learning_rate=1e30"]
    run = prepare_run(tmp_path, None, settings, cities=[str(town.path)], steps=2000)
    with pytest.raises(CitynavError, match="finite"):
        train_in_process(run)
    assert open_run(tmp_path).progress.steps == 0 and is_finite(tmp_path)


def test_a_nan_gradient_reaches_neither_a_policy_nor_a_checkpoint(tmp_path):
    run = prepare_run(tmp_path, "gridworld")
    trainer, world = Trainer(run, CPU), World(run, 0, CPU)
    actor = Actor(trainer.weights(), CPU, 0, True)
    trainer._network.policy.bias.register_hook(lambda gradient: gradient * torch.nan)
    with pytest.raises(CitynavError, match=r"policy\.bias is not finite"), trainer.session():
        while not trainer.add([world.step(actor, True)]):
            pass
        with pytest.raises(CitynavError, match="not finite"):
            trainer.weights()
    assert is_finite(tmp_path)


def test_a_run_knows_its_city_after_both_have_moved(town, village, small, tmp_path):
    city = shutil.copytree(town.path, tmp_path / "old/cities/town")
    train_in_process(prepare_run(tmp_path / "old/runs/a", None, small, cities=[str(city)], steps=1))
    home = (tmp_path / "old").rename(tmp_path / "new")
    shutil.copytree(village.path, home / "runs/town")
    assert trained_agents(open_run(home / "runs/a"), CPU)[0].city.path == home / "cities/town"

    apart = (home / "cities/town").rename(tmp_path / "elsewhere")
    for cities, cause in [
        ((), "give its new place with --city"),
        ((village.path,), r"village is not the city that .* learned \(town\)"),
    ]:
        with pytest.raises(CitynavError, match=cause):
            trained_agents(open_run(home / "runs/a"), CPU, cities)
        with pytest.raises(CitynavError, match=cause):
            prepare_run(home / "runs/a", resume=True, steps=80, cities=tuple(map(str, cities)))
    train_in_process(prepare_run(home / "runs/a", resume=True, steps=80, cities=[str(apart)]))
    assert trained_agents(open_run(home / "runs/a"), CPU)[0].city.path == apart
