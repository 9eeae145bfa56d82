"""The experiments' runs, each made and scored by the commands that a user would give."""

import json
import sys
from concurrent.futures import Future, as_completed
from dataclasses import dataclass
from pathlib import Path

from citynav.city.store import open_city
from citynav.cli.jobs import Commands
from citynav.envs.tasks.goals import held_out_nodes
from citynav.errors import CitynavError
from citynav.evaluation.benchmark.tables import MANHATTAN_CENTERS, TRIALS
from citynav.evaluation.metrics import Measures
from citynav.files import reading, replace_file
from citynav.learning.runs.config import assignments_layer, merge
from citynav.learning.runs.folder import CONFIG_FILE, Run, open_run
from citynav.learning.runs.preparation import check_cities, new_config


@dataclass(frozen=True)
class Plan:
    out: Path
    cities: list[Path]
    config: str
    encoder: str
    steps: int
    episodes: int
    device: str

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
            try:
                config = new_config(
                    self.config, merge(assignments_layer(self.settings_of(name)), asked)
                )
                run = Run(self.out, config, None)
                check_cities(run, run.open_cities())
            except CitynavError as error:
                raise CitynavError(f"{name}: {error}") from error

    def is_scored(self, name: str, seeds: int) -> bool:
        return all((self.folder(name, seed) / "scores.json").exists() for seed in range(seeds))


def cut_regions(commands: Commands, source: Path, nodes: int, out: Path) -> list[Path]:
    folders = [(out / f"{name}-{nodes}").absolute() for name in MANHATTAN_CENTERS]
    for folder, center in zip(folders, MANHATTAN_CENTERS.values(), strict=True):
        if not folder.exists():
            cut = [f"--center={center}", f"--max-nodes={nodes}"]
            commands.run("city", "import", source.absolute(), folder, *cut)
    return folders


def run_trials(
    commands: Commands, plan: Plan, trials: list[str], seeds: int
) -> dict[str, list[Measures]]:
    """Each trial's measures in the target city, seed by seed. What was done before is kept."""
    futures: dict[tuple[str, int], Future[Measures]] = {}
    for trial in trials:
        for seed in range(seeds):
            source = futures.get((TRIALS[trial].source or "", seed))
            futures[trial, seed] = commands.submit(_trial, commands, plan, trial, seed, source)
    names = {future: plan.folder(*key).name for key, future in futures.items()}
    for done, future in enumerate(as_completed(names), 1):
        try:
            future.result()
        except CitynavError as error:
            raise CitynavError(f"{names[future]}: {error}") from error
        print(f"{done} of {len(names)}: {names[future]}", file=sys.stderr, flush=True)
    results = {trial: [futures[trial, seed].result() for seed in range(seeds)] for trial in trials}
    return {trial: measures for trial, measures in results.items() if measures[0]}


def _trial(
    commands: Commands, plan: Plan, name: str, seed: int, source: Future[Measures] | None
) -> Measures:
    """Empty for a trial that leaves the target city to a transfer."""
    if source:
        source.result()
    folder, trial = plan.folder(name, seed), TRIALS[name]
    _train(commands, plan, name, seed)
    if not trial.in_target:
        return {}
    if not (folder / "scores.json").exists():
        command = ["eval", folder, f"--city={plan.cities[0]}", f"--episodes={plan.episodes}"]
        command += [f"--device={plan.device}", "--json"]
        grid = open_run(folder).config.task.held_out
        held_out = grid != "none"
        measures = json.loads(commands.run(*command, *["--goals=held-out"] * held_out))
        if held_out:
            trained = json.loads(commands.run(*command, "--goals=training"))
            measures["train_reward"] = trained["goal_reward"]
            measures["share_held_out"] = held_out_nodes(
                open_city(plan.cities[0]).graph, grid
            ).mean()
        replace_file(folder / "scores.json", json.dumps(measures).encode())
    with reading(folder / "scores.json") as path:
        return json.loads(path.read_bytes())


def _train(commands: Commands, plan: Plan, name: str, seed: int) -> None:
    folder, trial = plan.folder(name, seed), TRIALS[name]
    cities = plan.cities_of(name)
    command = ["train", "--in-process", f"--out={folder}", f"--device={plan.device}"]
    command += [f"--city={city}" for city in cities]
    if (folder / CONFIG_FILE).exists():
        run = open_run(folder)
        if not run.progress.finished(run.config):
            commands.run(*command, "--resume")
        return
    command += [f"--config={plan.config}", f"--steps={plan.steps * len(cities)}", f"--seed={seed}"]
    command += [f"--set={setting}" for setting in plan.settings_of(name)]
    if trial.source:
        command.append(f"--transfer-from={plan.folder(trial.source, seed)}")
    commands.run(*command)
