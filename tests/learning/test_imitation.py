import math

import numpy as np
import pytest
import torch

from citynav.envs.goals import goal_code
from citynav.envs.tasks import TaskSettings
from citynav.learning.imitation import GoalRelabelling
from citynav.learning.losses import teacher_loss


def test_goals_are_asked_about_as_their_distance_to_the_power_minus_one_and_a_half(town):
    task, xy_m = TaskSettings(), town.graph.xy_m
    questions = GoalRelabelling(town, task, 64, seed=0).ask(np.zeros(400, int), np.zeros(400))
    codes = goal_code(town, task).of(np.arange(len(xy_m)))
    pool = np.linalg.norm(questions.goal_code[:, None] - codes, axis=2).argmin(axis=1)
    radii = np.linalg.norm(xy_m[pool] - xy_m[0], axis=1) / task.goal_radius_m
    probability = np.where(radii > 1, radii.clip(1) ** -1.5, 0)
    asked = np.bincount(questions.asked.ravel(), minlength=len(pool)) / questions.asked.size
    assert not asked[radii <= 1].any()
    assert np.abs(asked.cumsum() - probability.cumsum() / probability.sum()).max() < 0.01
    assert np.corrcoef(asked, probability)[0, 1] > 0.95


def test_the_teacher_accepts_any_of_the_best_actions():
    logits = torch.tensor([0.1, 0.2, 0.3, 0.4]).log().requires_grad_()
    cost_to_go = torch.tensor([0, 1, 0, math.inf])
    assert teacher_loss(logits, cost_to_go, 1e-3).item() == pytest.approx(-math.log(0.4))
    loss = teacher_loss(logits, cost_to_go, 1.0)
    assert loss.item() == pytest.approx(-math.log(0.4 + 0.2 / math.e))
    assert torch.autograd.grad(loss, logits)[0].isfinite().all()
