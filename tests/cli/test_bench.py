import json

from citynav.evaluation import speed
from citynav.learning.preparation import prepare_run


def test_bench_prints_a_rate_and_memory(command, town):
    options = f"--city {town.path} --part simulator --seconds 0.1 --json"
    summary = json.loads(command(f"bench {options}")[1])
    assert (
        summary["simulator"]["steps_per_second"] > 0 and summary["simulator"]["peak_memory_mb"] > 50
    )
    assert summary["config"] == "paper" and "learner" not in summary


def test_the_learner_is_timed_on_whole_updates(town, tmp_path, small, monkeypatch):
    run = prepare_run(tmp_path, "paper", small[:2], cities=[str(town.path)])
    monkeypatch.setattr(speed, "_timed", lambda work: 0.5 if work()[-1] else None)
    assert speed.learner(run, 0) == 8 * 5 / 0.5
