import json

import numpy as np
import pytest
import torch

from citynav.agents.network import STATE_SHAPE, Inputs
from citynav.learning.run import open_run

onnxruntime = pytest.importorskip("onnxruntime")


@pytest.mark.parametrize("world", ["robot_run", "board_run"])
def test_onnx_steps_match_torchs_unroll(command, request, tmp_path, world):
    run, out = open_run(request.getfixturevalue(world)), tmp_path / "agent.onnx"
    assert command(f"export {run.folder} --out {out}")[0] == 0
    network, rng, shape = run.weights.build_network(), np.random.default_rng(0), (6, 3)
    if network.board:
        views = rng.integers(2, size=(*shape, network.board.surroundings_size))
    else:
        views = rng.integers(256, size=(*shape, 84, 84, 3), dtype=np.uint8)
    arrays = {
        "goal": rng.random((*shape, network.goal_sizes[0]), np.float32),
        "last_action": rng.integers(5, size=shape),
        "last_reward": 3 * rng.random(shape, np.float32),
        "first": rng.random(shape) < 0.3,
    }
    state = rng.random((3, *STATE_SHAPE), np.float32)
    with torch.no_grad():
        features = torch.stack([network.encoder(torch.tensor(each)) for each in views])
        inputs = Inputs(*map(torch.tensor, arrays.values()))
        expected = network(features, inputs, torch.tensor(state), None)
    session = onnxruntime.InferenceSession(out)
    for t, view in enumerate(views):
        feed = {name: values[t] for name, values in arrays.items()} | {"view": view, "state": state}
        logits, value, state = session.run(["logits", "value", "next_state"], feed)
        np.testing.assert_allclose(logits, expected.logits[t], atol=1e-4)
        np.testing.assert_allclose(value, expected.value[t], atol=1e-4)
    np.testing.assert_allclose(state, expected.state, atol=1e-4)
    assert session.run(None, {name: rows[:1] for name, rows in feed.items()})[0].shape == (1, 5)
    if not network.board:
        landmarks = json.loads(session.get_modelmeta().custom_metadata_map["landmarks"])
        assert len(landmarks) == network.goal_sizes[0]


def test_export_overwrites_nothing_of_the_users(command, tmp_path):
    (tmp_path / "mine.onnx").write_text("mine")
    status, _, errors = command(f"export {tmp_path} --out mine.onnx")
    assert status == 1 and "already exists" in errors
    assert (tmp_path / "mine.onnx").read_text() == "mine"
