import json

import pytest

from citynav.evaluation import trials
from citynav.evaluation.trials import TABLES, TRIALS, Jobs, markdown, trials_for
from citynav.learning.config import RunConfig, assignments_layer, config_layer, merge


def test_every_trial_is_a_different_valid_run():
    configs = {
        RunConfig(
            **merge(config_layer("default"), assignments_layer(trial.settings)),
            cities=["a"] * trial.in_target + ["b", "c"] * trial.in_others,
            transfer_from=trial.source,
        ).model_dump_json()
        for trial in TRIALS.values()
    }
    assert len(configs) == len(TRIALS) and trials_for(list(TABLES)) == list(TRIALS)


def test_transfer_is_set_against_the_single_city_of_its_own_seed():
    def seeds(*rewards):
        return [
            {"goal_reward": r, "oracle_ratio": r / 100, "fail_rate": 0, "spl": None}
            for r in rewards
        ]

    results = dict.fromkeys(TABLES["transfer"].rows, seeds(40, 45)) | {"citynav": seeds(80, 50)}
    assert "| Transfer | 0.43 ± 0.04 | 0.70 ± 0.28 | 0.00 ± 0.00 | - |" in markdown(
        ["transfer"], results
    )


@pytest.fixture
def one_process(monkeypatch):
    """Only one trial gets a process of its own, since each would spend seconds on its imports."""
    in_process_of_its_own = Jobs.run

    def run(jobs, module, plan, trial, seed):
        if trial == "pretrained":
            return in_process_of_its_own(jobs, module, plan, trial, seed)
        return trials._main(trials.Plan.model_validate_json(plan), trial, seed)

    monkeypatch.setattr(Jobs, "run", run)
    monkeypatch.setattr("citynav.evaluation.episodes.EPISODE_STEPS", 40)


@pytest.mark.system
def test_the_command_writes_its_table_and_repeats_no_work(
    command, town, village, tmp_path, one_process
):
    config = "`<b>``\n# small.yaml"
    (tmp_path / config).write_text(
        "{preset: unguided, world: {agents: 4}, learner: {unroll_steps: 10}}"
    )
    line = f"experiments out --city {town.path} --city {village.path} --config '{config}'"
    line += " --table transfer --jobs 1 --episodes 1 --steps "
    status, output, errors = command(line + "40")
    assert status == 0, errors
    assert output.strip() == (tmp_path / "out" / "results.md").read_text().strip()
    assert "\nConfig ``` `<b>`` # small.yaml ```, 40 steps" in output
    results = json.loads((tmp_path / "out" / "results.json").read_text())
    assert set(results) == set(TABLES["transfer"].rows)
    alone = command("eval out/runs/joint-seed0 --episodes 1 --json")[1]
    assert json.loads(alone)["cities"][str(town.path)] | {"episodes": 1} == results["joint"][0]

    saved = sorted(tmp_path.glob("out/runs/*/checkpoints/*"))
    record = json.loads((tmp_path / "out" / "experiments.json").read_text())
    del record["config"]["view"], record["config"]["network"]["encoder"]  # as first stored
    (tmp_path / "out" / "experiments.json").write_text(json.dumps(record))
    assert command(line + "40")[1] == output
    assert sorted(tmp_path.glob("out/runs/*/checkpoints/*")) == saved
    assert "begun with other steps" in command(line + "80")[2]
