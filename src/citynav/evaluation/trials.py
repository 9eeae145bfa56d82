"""The runs of the paper's experiments, and the tables of their scores.

Each is trained and scored by `python -m citynav.evaluation.trials PLAN_AS_JSON TRIAL SEED`.
"""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from citynav.agents.devices import pick_device
from citynav.city.visits import open_visit
from citynav.compat import python_command
from citynav.envs.goals import held_out_nodes
from citynav.errors import CitynavError, command_error
from citynav.evaluation.episodes import Measures, summarise
from citynav.evaluation.pictures import PictureSet
from citynav.evaluation.policies import trained_agents
from citynav.evaluation.probes import ERRORS, probe
from citynav.evaluation.scoring import CityScorer
from citynav.files import replace_file, require_no_link, stored_json
from citynav.learning.config import assignments_layer, merge
from citynav.learning.in_process import train_in_process
from citynav.learning.preparation import check_cities, new_config, prepare_run
from citynav.learning.run import CONFIG_FILE, Run, open_run
from citynav.machine import cores, deferred_interrupts, keep_large_blocks, tied
from citynav.progress import progress_bar
from citynav.settings import Settings
from citynav.user_classes import search_environment, trusted, trusting

_SCORING_SEED = 0


@dataclass(frozen=True)
class Trial:
    """A run's changes to the settings, and whether it trains in the target or other cities."""

    settings: tuple[str, ...] = ()
    in_target: bool = True
    in_others: bool = False
    source: str | None = None  # the trial that it transfers from
    probes: bool = False


# The longest come first, so that no core is left to finish one alone.
TRIALS = {
    "joint": Trial(in_others=True),
    "pretrained": Trial(in_target=False, in_others=True),
    "pretrained-no-skip": Trial(("network.skip=false",), in_target=False, in_others=True),
    "citynav": Trial(probes=True),
    "no-skip": Trial(("network.skip=false",)),
    "no-heading": Trial(("network.heading=false",)),
    "goalnav-heading": Trial(("network.architecture=goalnav",)),
    "goalnav": Trial(("network.architecture=goalnav", "network.heading=false")),
    "no-vision": Trial(("network.vision=false",)),
    "landmarks-half": Trial(("task.landmark_density=0.5",)),
    "landmarks-quarter": Trial(("task.landmark_density=0.25",)),
    "landmarks-eighth": Trial(("task.landmark_density=0.125",)),
    "scalars": Trial(("task.goal_code=scalars",)),
    "binned": Trial(("task.goal_code=binned",)),
    "no-goal": Trial(("task.goal_code=none",)),
    "fine": Trial(("task.held_out=fine",)),
    "medium": Trial(("task.held_out=medium",)),
    "coarse": Trial(("task.held_out=coarse",)),
    "transfer": Trial(source="pretrained"),
    "transfer-no-skip": Trial(source="pretrained-no-skip"),
}


@dataclass(frozen=True)
class Table:
    title: str
    rows: dict[str, str]  # labels by trial
    columns: tuple[str, ...] = ("oracle_ratio", "goal_reward", "fail_rate", "spl")


_HELD_OUT_SCORES = ("goal_reward", "oracle_ratio", "fail_rate", "half_trip_steps")
TABLES = {
    "architectures": Table(
        "Architectures",
        {
            "citynav": "CityNav",
            "no-skip": "CityNav, no skip connection",
            "no-heading": "CityNav, no heading head",
            "goalnav-heading": "GoalNav with a heading head",
            "goalnav": "GoalNav",
            "no-vision": "CityNav, no vision",
        },
    ),
    "goal-codes": Table(
        "Goal codes",
        {
            "citynav": "Landmarks",
            "landmarks-half": "Half of the landmarks",
            "landmarks-quarter": "A quarter of the landmarks",
            "landmarks-eighth": "An eighth of the landmarks",
            "scalars": "Lat/long scalars",
            "binned": "Lat/long binned",
            "no-goal": "No goal",
        },
    ),
    "held-out": Table(
        "Held-out goals",
        {"fine": "Fine", "medium": "Medium", "coarse": "Coarse"},
        ("share_held_out", "train_reward", *_HELD_OUT_SCORES),
    ),
    "transfer": Table(
        "Single, joint and transfer",
        {
            "citynav": "Single city",
            "joint": "Joint",
            "transfer": "Transfer",
            "transfer-no-skip": "Transfer, no skip connection",
        },
        ("oracle_ratio", "of_single", "fail_rate", "spl"),
    ),
    "probes": Table("Probes", {"citynav": "CityNav"}, ERRORS),
}


def trials_for(tables: Sequence[str]) -> list[str]:
    """The trials that the tables need. A transfer comes after its source."""
    shown = {name for table in tables for name in TABLES[table].rows}
    return [name for name in TRIALS if name in shown | {TRIALS[s].source for s in shown}]


def _check_scores(trial: str, scores: Mapping[str, object]) -> None:
    """Raise unless stored `scores` hold what the trial's rows show."""
    columns = {name for table in TABLES.values() if trial in table.rows for name in table.columns}
    for name in sorted((columns | {"goal_reward"}) - {"of_single"}):
        value = scores[name]
        if value is not None and not (isinstance(value, int | float) and abs(value) < 1e100):
            raise ValueError(f"its {name} is not a finite number")


def markdown(tables: Sequence[str], results: Mapping[str, Sequence[Measures]]) -> str:
    """The tables in Markdown. `results` has each trial's measures, seed by seed."""
    lines = []
    for table in (TABLES[name] for name in tables):
        lines += [f"## {table.title}", "", _row(["", *table.columns])]
        lines.append(_row(["---"] * (len(table.columns) + 1)))
        for trial, label in table.rows.items():
            seeds = results[trial]
            if "of_single" in table.columns:
                seeds = list(map(_against_single, seeds, results["citynav"]))
            lines.append(_row([label, *(summarise(seeds, column) for column in table.columns)]))
        lines.append("")
    return "\n".join(lines)


def _against_single(measures: Measures, single: Measures) -> Measures:
    reward, single_reward = measures["goal_reward"] or 0.0, single["goal_reward"]
    return measures | {"of_single": reward / single_reward if single_reward else None}


def _row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


class Jobs(ThreadPoolExecutor):
    """Threads that `run` modules. Leaving the context early stops them, and trainings save."""

    def __init__(self, jobs: int) -> None:
        super().__init__(jobs)
        threads = str(max(1, cores() // jobs))
        self._environment = os.environ | {"OMP_NUM_THREADS": threads, "OPENBLAS_NUM_THREADS": "1"}
        self._environment |= search_environment(trusted())
        self._started: list[subprocess.Popen] = []
        self._lock, self._stopping = threading.Lock(), False

    def run(self, module: str, *arguments: object) -> None:
        """Run a module in a new process. If it fails, raise its last line."""
        with self._lock:
            if self._stopping:
                raise CitynavError("stopped")
            process = subprocess.Popen(
                tied([*python_command(module), *arguments]),
                env=self._environment,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                text=True,
            )
            self._started.append(process)
        _, complaints = process.communicate()
        if process.returncode:
            raise command_error(module, process.returncode, complaints)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._stopping = True
        for process in self._started:
            process.terminate()
        self.shutdown(cancel_futures=True)


class Plan(Settings):
    """What all the trials of one command share."""

    out: Path
    cities: list[Path]
    visit: Path | None  # of the first city, to score on
    config: str
    encoder: str
    steps: int
    episodes: int
    device: str
    trust: list[str]

    def folder(self, trial: str, seed: int) -> Path:
        return (self.out / "runs" / f"{trial}-seed{seed}").absolute()

    def cities_of(self, name: str) -> list[Path]:
        trial = TRIALS[name]
        return self.cities[:1] * trial.in_target + self.cities[1:] * trial.in_others

    def settings_of(self, name: str) -> list[str]:
        return [f"network.encoder={self.encoder}", *TRIALS[name].settings]

    def check(self, trials: list[str]) -> None:
        """Refuse now what a run would refuse an hour later."""
        for name in trials:
            asked = {"cities": list(map(str, self.cities_of(name))), "steps": self.steps}
            layer = merge(assignments_layer(self.settings_of(name)), asked)
            try:
                config = new_config(self.config, layer)
                if TRIALS[name].probes and config.method == "mapped":
                    raise CitynavError("the mapped agent has no goal LSTM to probe")
                run = Run(self.out, config, None)
                check_cities(run, run.open_cities())
            except CitynavError as error:
                raise CitynavError(f"{name}: {error}") from error

    def is_scored(self, name: str, seeds: int) -> bool:
        return all((self.folder(name, seed) / "scores.json").exists() for seed in range(seeds))


def run_trials(jobs: Jobs, plan: Plan, trials: list[str], seeds: int) -> dict[str, list[Measures]]:
    """Each trial's measures in the target city, seed by seed. What was done before is kept."""
    futures: dict[tuple[str, int], Future[Measures]] = {}
    for trial in trials:
        for seed in range(seeds):
            source = futures.get((TRIALS[trial].source or "", seed))
            futures[trial, seed] = jobs.submit(_trial, jobs, plan, trial, seed, source)
    names = {future: plan.folder(*key).name for key, future in futures.items()}
    waiting = set(names)
    with progress_bar(desc="training", total=len(names), unit=" runs", miniters=0) as bar:
        while waiting:
            # The timeout keeps the bar's clock going, since one run takes minutes.
            done, waiting = wait(waiting, timeout=1.0, return_when=FIRST_COMPLETED)
            for future in (each for each in names if each in done):
                try:
                    future.result()
                except CitynavError as error:
                    raise CitynavError(f"{names[future]}: {error}") from error
                bar.set_postfix_str(f"finished {names[future]}", refresh=False)
            bar.update(len(done))
    results = {trial: [futures[trial, seed].result() for seed in range(seeds)] for trial in trials}
    return {trial: measures for trial, measures in results.items() if measures[0]}


def _trial(
    jobs: Jobs, plan: Plan, name: str, seed: int, source: Future[Measures] | None
) -> Measures:
    """Run a trial unless it is done. Its scores are empty if it never sees the target city."""
    if source:
        source.result()
    folder, in_target = plan.folder(name, seed), TRIALS[name].in_target
    if not ((folder / "scores.json").exists() if in_target else _is_trained(folder)):
        require_no_link(folder.parent)
        require_no_link(folder)
        jobs.run(__name__, plan.model_dump_json(), name, seed)
    if not in_target:
        return {}
    with stored_json(folder / "scores.json") as scores:
        _check_scores(name, scores)
        return scores


def _is_trained(folder: Path) -> bool:
    run = open_run(folder) if (folder / CONFIG_FILE).exists() else None
    return run is not None and run.progress.finished(run.config)


def _train(plan: Plan, name: str, seed: int) -> None:
    folder, trial, cities = plan.folder(name, seed), TRIALS[name], plan.cities_of(name)
    options: dict[str, Any] = {"cities": tuple(map(str, cities)), "device": plan.device}
    if (folder / CONFIG_FILE).exists():
        run = prepare_run(folder, resume=True, **options)
    else:
        options |= {"steps": plan.steps * len(cities), "seed": seed}
        options |= {"transfer_from": trial.source and str(plan.folder(trial.source, seed))}
        run = prepare_run(folder, plan.config, plan.settings_of(name), **options)
    with deferred_interrupts() as interrupted:
        train_in_process(run, interrupted)
    if not _is_trained(folder):
        raise CitynavError("stopped")


def _score(plan: Plan, folder: Path, probes: bool) -> Measures:
    """Score a run on the visit's pictures, or else on those of training."""
    [agent] = trained_agents(open_run(folder), pick_device(plan.device), (plan.cities[0],))
    city = agent.city
    visits = [open_visit(city, plan.visit)] if plan.visit else []

    def on_goals(goals: str) -> Measures:
        task = agent.with_goals(goals).task
        scorer = CityScorer(city, task, plan.episodes, _SCORING_SEED, visits)
        scored = scorer.score(agent.policy(), PictureSet(visits[0] if visits else None))
        return scorer.summary([scored]) | {"episodes": plan.episodes}

    grid = agent.task.held_out
    scores = on_goals("all" if grid == "none" else "held_out")
    if grid != "none":
        scores["train_reward"] = on_goals("training")["goal_reward"]
        scores["share_held_out"] = held_out_nodes(city.graph, grid).mean()
    return scores | (probe(agent, _SCORING_SEED).errors if probes else {})


def _main(plan: Plan, name: str, seed: int) -> None:
    folder = plan.folder(name, seed)
    with trusting(plan.trust):
        if not _is_trained(folder):
            _train(plan, name, seed)
        if TRIALS[name].in_target:
            scores = _score(plan, folder, TRIALS[name].probes)
            replace_file(folder / "scores.json", json.dumps(scores).encode())


if __name__ == "__main__":
    keep_large_blocks()
    try:
        _main(Plan.model_validate_json(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
    except (CitynavError, OSError) as error:
        sys.exit(str(error))
