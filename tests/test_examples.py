import ast
import runpy
import sys
from pathlib import Path

import pytest

import citynav

EXAMPLES = sorted((Path(__file__).parents[1] / "examples").glob("*.py"))


@pytest.mark.parametrize("script", EXAMPLES, ids=lambda script: script.stem)
def test_an_example_runs_to_its_score_on_public_names(script, town, monkeypatch, capsys):
    monkeypatch.syspath_prepend(script.parent)
    monkeypatch.setattr(sys, "argv", [str(script), str(town.path), "64"])
    monkeypatch.setattr("citynav.evaluation.episodes.EPISODE_STEPS", 60)
    runpy.run_path(str(script), run_name="__main__")
    scores = ast.literal_eval(capsys.readouterr().out.splitlines()[-1])
    assert scores["oracle_goal_reward"] > 0 and list(scores["changes"]) == ["mixed"]

    for node in ast.walk(ast.parse(script.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert "citynav." not in ast.unparse(node)
        if isinstance(node, ast.Attribute):
            assert not node.attr.startswith("_") or node.attr == "__init__"
            assert ast.unparse(node.value) != "citynav" or node.attr in citynav.__all__
