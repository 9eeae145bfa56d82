"""The experiments' runs. Each is trained and scored in a process of its own.

`python -m citynav.evaluation.benchmark.trials PLAN_AS_JSON TRIAL SEED` is that process.
"""

import json
import sys
from concurrent.futures import FIRST_COMPLETED, Future, wait
from pathlib import Path
from typing import Any

from citynav.agents.devices import pick_device
from citynav.city.visits import open_visit
from citynav.envs.goals import held_out_nodes
from citynav.errors import CitynavError
from citynav.evaluation import policies
from citynav.evaluation.benchmark.jobs import Jobs
from citynav.evaluation.benchmark.tables import TRIALS, check_scores
from citynav.evaluation.episodes import play
from citynav.evaluation.metrics import Measures, measure
from citynav.evaluation.pictures import TRAINING_PICTURES, PictureSet
from citynav.evaluation.probes import probe
from citynav.evaluation.scorecard import Scorecard, Scored, scored_nodes
from citynav.evaluation.subjects import trained_agents
from citynav.files import replace_file, require_no_link, stored_json
from citynav.learning.config import assignments_layer, merge
from citynav.learning.in_process import train_in_process
from citynav.learning.preparation import check_cities, new_config, prepare_run
from citynav.learning.run import CONFIG_FILE, Run, open_run
from citynav.machine import keep_large_blocks
from citynav.progress import progress_bar
from citynav.settings import Settings
from citynav.signals import deferred_interrupts
from citynav.user_classes import trusting

_SCORING_SEED = 0


class Plan(Settings):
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
            try:
                config = new_config(
                    self.config, merge(assignments_layer(self.settings_of(name)), asked)
                )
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
    """Empty for a trial that leaves the target city to a transfer."""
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
        check_scores(name, scores)
        return scores


def _is_trained(folder: Path) -> bool:
    return (folder / CONFIG_FILE).exists() and (run := open_run(folder)).progress.finished(
        run.config
    )


def _train(plan: Plan, name: str, seed: int) -> None:
    folder, trial, cities = plan.folder(name, seed), TRIALS[name], plan.cities_of(name)
    given: dict[str, Any] = {"cities": tuple(map(str, cities)), "device": plan.device}
    if (folder / CONFIG_FILE).exists():
        run = prepare_run(folder, resume=True, **given)
    else:
        given |= {"steps": plan.steps * len(cities), "seed": seed}
        given |= {"transfer_from": trial.source and str(plan.folder(trial.source, seed))}
        run = prepare_run(folder, plan.config, plan.settings_of(name), **given)
    with deferred_interrupts() as interrupted:
        train_in_process(run, interrupted)
    if not _is_trained(folder):
        raise CitynavError("stopped")


def _score(plan: Plan, folder: Path, probes: bool) -> Measures:
    """On one set of pictures: the visit's, or else those of training."""
    [agent] = trained_agents(open_run(folder), pick_device(plan.device), (plan.cities[0],))
    city = agent.city
    pictures = PictureSet(open_visit(city, plan.visit)) if plan.visit else TRAINING_PICTURES

    def on_goals(goals: str) -> Measures:
        tested = agent.with_goals(goals)
        task, episodes = tested.task, (plan.episodes, _SCORING_SEED)
        within = scored_nodes(city, task, [pictures])
        best = play(city, task, policies.oracle(city, task), *episodes, within=within)
        played = play(city, task, tested.policy(), *episodes, pictures, within)
        scored = Scored(pictures, measure(city.graph, task, played, best), played, [])
        return Scorecard(best, scored, [], within).summary() | {"episodes": plan.episodes}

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
            replace_file(
                folder / "scores.json",
                json.dumps(_score(plan, folder, TRIALS[name].probes)).encode(),
            )


if __name__ == "__main__":
    keep_large_blocks()
    try:
        _main(Plan.model_validate_json(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
    except (CitynavError, OSError) as error:
        sys.exit(str(error))
