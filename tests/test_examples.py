"""The scripts in `examples/`, each on a short budget."""

import ast
import importlib
import sys
from copy import deepcopy
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch

import citynav
from citynav.agents.checkpoint import load_checkpoint
from citynav.user_classes import trusting

FOLDER = Path(__file__).parents[1] / "examples"
SCRIPTS = sorted(FOLDER.glob("*.py"))


@pytest.fixture
def example(town, tmp_path, monkeypatch, capsys):
    """Runs a script. Gives its printed lines, and what its class's `method` took and gave."""
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.setattr("citynav.evaluation.episodes.EPISODE_STEPS", 60)

    def run(name, kind, method, steps=640):
        module, calls = importlib.import_module(name), []
        original = getattr(getattr(module, kind), method)

        def noted(*arguments):
            result = original(*arguments)
            # A task goes on to change the arrays of its step.
            calls.append((*arguments, deepcopy(result) if isinstance(result, tuple) else result))
            return result

        monkeypatch.setattr(getattr(module, kind), method, noted)
        module.main(tmp_path, str(town.path), str(steps))
        lines = capsys.readouterr().out.splitlines()
        assert list(ast.literal_eval(lines[-1])["changes"]) == ["mixed"]
        return lines, calls

    yield run
    for script in SCRIPTS:
        sys.modules.pop(script.stem, None)


def test_own_encoder_is_trained_saved_and_scored(example, tmp_path):
    _, calls = example("own_encoder", "Tiny", "forward")
    assert {tuple(views.shape[1:]) for _, views, _ in calls} == {(64, 64, 3)}
    learning = next(encoder for encoder, _, features in calls if features.requires_grad)
    scored, views, _ = calls[-1]
    assert scored is not learning and len(views) <= 4
    with trusting(["own_encoder:Tiny"]):
        tensors = load_checkpoint(tmp_path / "run").tensors
    [saved] = [v for k, v in tensors.items() if k.endswith("layers.0.weight")]
    assert torch.equal(saved, learning.layers[0].weight)
    assert torch.equal(saved.bfloat16(), scored.layers[0].weight.bfloat16())
    sizes = [v.numel() for k, v in tensors.items() if k.endswith(".exp_avg") and v.any()]
    assert saved.numel() in sizes


def test_extra_loss_falls_and_is_the_one_that_is_printed(example):
    lines, calls = example("extra_loss", "Position", "forward", steps=2560)
    losses = [loss.mean().item() for *_, loss in calls]
    first, last = (float(lines[-2].split()[index]) for index in (4, 6))
    assert last < 0.8 * first
    assert min(losses) - 1e-4 <= last < first <= max(losses) + 1e-4


def test_own_task_pays_for_metres_and_its_arrivals_are_the_score(example):
    lines, calls = example("own_task", "PointGoal", "step")
    steps_of = {}
    for task, poses, task_step in calls:
        steps_of.setdefault(task, []).append((poses, task_step))
    arrivals = []
    for task, steps in steps_of.items():
        xy_m = task.city.graph.xy_m
        for (before, _), (now, task_step) in pairwise(steps):
            old_m, new_m = (
                np.linalg.norm(each.xy_m - xy_m[task_step.goal_node], axis=1)
                for each in (before, now)
            )
            paid = np.where(now.first, 0, old_m - new_m) / 100 + (new_m <= 50)
            np.testing.assert_allclose(task_step.reward, paid, atol=1e-5)
        arrivals.append(np.sum([task_step.goal_reward for _, task_step in steps], axis=0).mean())
    heuristic, agent = map(ast.literal_eval, lines[-2:])
    assert 32 in {task.agents for task in steps_of}
    assert heuristic["goal_reward"] > 0
    assert {heuristic["goal_reward"], agent["goal_reward"]} <= set(arrivals)


def test_stable_baselines_model_learns_and_then_takes_every_scored_step(example):
    _, calls = example("stable_baselines", "Predictor", "act", steps=64)
    model = calls[0][0].model
    assert model.num_timesteps == 64 and model.policy.optimizer.state
    assert len(calls) == 2 * 60  # on the city's pictures, and on changed ones
    actions = np.stack([actions for *_, actions in calls])
    assert actions.shape[1] == 4 and set(actions.ravel()) == set(range(5))


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_an_example_has_a_test_and_uses_only_public_names(script):
    assert any(name.startswith(f"test_{script.stem}_") for name in globals())
    for node in ast.walk(ast.parse(script.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert "citynav." not in ast.unparse(node)
        if isinstance(node, ast.Attribute):
            assert not node.attr.startswith("_") or node.attr == "__init__"
            assert ast.unparse(node.value) != "citynav" or node.attr in citynav.__all__
