"""Nothing is written through a link that came with a folder, and no pipe is waited for."""

import os
import shutil

import pytest

from citynav.agents.checkpoint import list_checkpoints, load_checkpoint, save_checkpoint
from citynav.city.store import open_city
from citynav.errors import CitynavError
from citynav.evaluation.experiments import _cut_region
from citynav.evaluation.report.figures import learning_curve
from citynav.evaluation.trials import Plan, _trial
from citynav.files import draft_of, replace_file
from citynav.importers.panoramax import Downloads
from citynav.learning.feature_store import _cached
from citynav.learning.in_process import train_in_process
from citynav.learning.preparation import prepare_run
from citynav.learning.run import LOCK_FILES, open_run


@pytest.fixture
def thesis(tmp_path):
    """A file in a folder of its own, both of which must stay as they are."""
    (path := tmp_path / "home" / "thesis.tex").parent.mkdir()
    path.write_text("years of work")
    yield path
    assert {p.name: p.read_text() for p in path.parent.iterdir()} == {path.name: "years of work"}


@pytest.fixture(params=["link", "dangling link", "hard link", "pipe"])
def plant(request, thesis):
    def at(path):
        path.unlink(missing_ok=True)
        {
            "link": lambda: path.symlink_to(thesis),
            "dangling link": lambda: path.symlink_to(thesis.with_name("new")),
            "hard link": lambda: path.hardlink_to(thesis),
            "pipe": lambda: os.mkfifo(path),
        }[request.param]()

    return at


def test_a_file_and_its_draft_are_replaced_and_not_followed(plant, tmp_path):
    plant(path := tmp_path / "report.html")
    plant(draft_of(path))
    replace_file(path, b"new")
    assert path.read_bytes() == b"new" and not path.is_symlink()


def test_a_run_resumes_through_the_link_that_was_named_and_no_other(plant, board, tmp_path):
    newest = list_checkpoints(board)[-1]
    drafts = (
        draft_of(board / "config.yaml"),
        draft_of(newest.with_stem(f"{int(newest.stem) + 1:08}")),
    )
    for path in (*drafts, *(board / name for name in LOCK_FILES), newest.with_stem("0" * 8)):
        plant(path)
    (tmp_path / "named").symlink_to(board)
    steps = open_run(board).progress.steps
    train_in_process(prepare_run(tmp_path / "named", resume=True, steps=steps + 1))
    assert open_run(board).progress.steps > steps


@pytest.mark.parametrize("name", ["checkpoints", "tensorboard"])
def test_a_linked_folder_is_read_and_not_written(board, tmp_path, name):
    run = prepare_run(board, resume=True, steps=10_000)
    (board / name).symlink_to(outside := (board / name).rename(tmp_path / "outside"))
    before, config = sorted(outside.iterdir()), (board / "config.yaml").read_text()
    assert len(learning_curve(open_run(board), 0).steps)
    with pytest.raises(CitynavError, match=f"{name} is a symbolic link"):
        prepare_run(board, resume=True, steps=20_000)
    with pytest.raises(CitynavError, match=f"{name} is a symbolic link"):
        save_checkpoint(board, run.weights)
        train_in_process(run)
    assert (sorted(outside.iterdir()), (board / "config.yaml").read_text()) == (before, config)


def test_the_feature_cache_replaces_what_is_planted(plant, checkpoints, tmp_path, monkeypatch):
    monkeypatch.setenv("CITYNAV_CACHE", str(tmp_path / "cache"))
    whole = (path := _cached("features", [], checkpoints["board"].to_bytes)).read_bytes()
    for each in (path, draft_of(path), path.with_suffix(".lock")):
        plant(each)
    assert _cached("features", [], checkpoints["board"].to_bytes).read_bytes() == whole


def test_downloads_are_not_kept_in_a_linked_folder(thesis, tmp_path, monkeypatch):
    monkeypatch.setenv("CITYNAV_CACHE", str(tmp_path))
    (tmp_path / "panoramax").symlink_to(thesis.parent)
    with pytest.raises(CitynavError, match="panoramax is a symbolic link"):
        Downloads(client=None).rgb("picture", 8)


@pytest.mark.parametrize("name", ["runs", "runs/citynav-seed0"])
def test_experiments_train_in_no_linked_folder(thesis, tmp_path, name):
    (link := tmp_path / "out" / name).parent.mkdir(parents=True)
    link.symlink_to(thesis.parent)
    with pytest.raises(CitynavError, match=f"{name} is a symbolic link"):
        _trial(None, Plan.model_construct(out=tmp_path / "out"), "citynav", 0, None)


def test_experiments_import_into_no_linked_folder(thesis, tmp_path):
    (tmp_path / "nyu-100").symlink_to(thesis.with_name("new"))
    with pytest.raises(CitynavError, match="-100 is a symbolic link"):
        _cut_region(tmp_path / "source", 100, tmp_path, "nyu")


def test_a_pipe_in_a_city_is_named(street, tmp_path):
    for number, file in enumerate(sorted(street.path.rglob("*.*"))):
        city = shutil.copytree(street.path, tmp_path / str(number))
        (path := city / file.relative_to(street.path)).unlink()
        os.mkfifo(path)
        with pytest.raises(CitynavError, match=f"{path.name}|visits/2 is missing"):
            open_city(city)


def test_a_pipe_in_a_run_is_not_waited_for(board):
    os.mkfifo(board / "tensorboard" / "events.out.tfevents.0")
    assert len(learning_curve(open_run(board), 0).steps)
    os.mkfifo(board / "checkpoints" / "00000099.safetensors")
    with pytest.raises(CitynavError, match=r"99\.safetensors is damaged: it is not a regular file"):
        load_checkpoint(board)
    os.mkfifo(pipe := board / "pipe")
    with (board / "config.yaml").open("a") as config:
        config.write(f"task: {{landmarks: {pipe}}}\n")
    with pytest.raises(CitynavError, match=r"config\.yaml is damaged"):
        open_run(board)
