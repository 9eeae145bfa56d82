import json
import os
import socket
import subprocess
import sys

import pytest
import torch

from citynav.errors import CitynavError
from citynav.learning.in_process import train_in_process
from citynav.learning.preparation import prepare_run
from citynav.learning.run import check_same_cities, open_run

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")


def two_learners(*command):
    """With the environment that torchrun gives them. Returns each one's output."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    learners = {
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
    }
    learners = [
        subprocess.Popen(
            [sys.executable, *map(str, command)],
            env=os.environ
            | learners
            | {"RANK": rank, "LOCAL_RANK": rank, "GLOO_SOCKET_IFNAME": "lo"},
            stdout=subprocess.PIPE,
        )
        for rank in "01"
    ]
    try:
        outputs = [learner.communicate(timeout=180)[0] for learner in learners]
    finally:
        for learner in learners:
            learner.kill()
    assert [learner.returncode for learner in learners] == [0, 0]
    return outputs


@pytest.mark.system
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_two_learners_match_one_on_the_same_batch(town, request, device):
    script = request.config.rootpath / "benchmarks" / "learners_match.py"
    for output in two_learners(script, town.path, device):
        result = json.loads(output.splitlines()[-1])
        assert result["moved"] > 1e-3 and result["apart"] < 1e-3 * result["moved"]


@pytest.mark.system
def test_two_learners_resume_one_run_and_count_their_steps_together(town, tmp_path, pretrained):
    run = prepare_run(tmp_path, None, pretrained, cities=[str(town.path)], steps=40)
    train_in_process(run)
    train = ["-m", "citynav.cli", "train", "--in-process", "--out", tmp_path, "--resume"]
    two_learners(*train, "--steps", 440, "--device", "cpu")
    progress = open_run(tmp_path).progress
    assert (progress.steps, progress.updates) == (440, 6)


def test_another_host_needs_the_same_cities_in_any_order(town, village):
    folders = [str(town.path), str(village.path)]
    prints = [town.fingerprint, village.fingerprint]
    assert check_same_cities(folders[::-1], prints) == folders
    with pytest.raises(CitynavError, match="village is not a city of the run"):
        check_same_cities(folders[1:], prints[:1])
    with pytest.raises(CitynavError, match="has 2 cities"):
        check_same_cities(folders[1:], prints)
