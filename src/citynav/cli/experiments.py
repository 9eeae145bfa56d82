"""`citynav experiments`."""

import json
from pathlib import Path

import click

from citynav.cli.options import PATH, device_option, episodes_option
from citynav.errors import CitynavError
from citynav.files import reading, replace_file, require_unused
from citynav.settings import validate

_TABLES = ["architectures", "goal-codes", "held-out", "transfer"]


@click.command(short_help="Repeat the paper's experiments.")
@click.argument("out", type=PATH)
@click.option(
    "--source", type=PATH, help="Manhattan's nodes.txt and links.txt, to cut four regions from."
)
@click.option("--nodes", type=click.IntRange(100), default=600, help="In each region of --source.")
@click.option(
    "--city",
    "cities",
    multiple=True,
    type=PATH,
    help="Your own, in place of --source; the first is the target.",
)
@click.option("--table", "tables", multiple=True, type=click.Choice(_TABLES), help="Only these.")
@click.option("--config", default="default", metavar="PRESET_OR_YAML", help="Of every run.")
@click.option("--steps", type=click.IntRange(1), default=150_000, help="For each city of a run.")
@click.option(
    "--seeds", type=click.IntRange(1, 100), default=1, help="Repeat with seeds 0, 1 and so on."
)
@click.option("--jobs", type=click.IntRange(1, 256), help="Runs at once; by default one a core.")
@episodes_option
@device_option
def experiments(
    out: Path,
    source: Path | None,
    nodes: int,
    cities: tuple[Path, ...],
    tables: tuple[str, ...],
    config: str,
    steps: int,
    seeds: int,
    jobs: int | None,
    episodes: int,
    device: str,
) -> None:
    """Repeat the paper's experiments in the folder OUT, and write their tables to results.md.

    Give the same command again to go on after an interruption, or to add tables or seeds.
    """
    from citynav.city.sources.nodes_links import read_graph
    from citynav.city.store import open_city
    from citynav.cli.jobs import Commands
    from citynav.cli.trials import Plan, cut_regions, run_trials
    from citynav.evaluation.benchmark.tables import TABLES, markdown, trials_for
    from citynav.learning.runs.config import RunConfig, config_layer, merge
    from citynav.learning.runs.preparation import new_config
    from citynav.machine import cores

    chosen = [name for name in _TABLES if name in (tables or _TABLES)]
    if bool(source) == bool(cities):
        raise CitynavError("give either --source or --city")
    if len(cities) == 1 and "transfer" in chosen:
        raise CitynavError(
            "the transfer table needs a second --city; or choose others with --table"
        )
    if source:
        read_graph(source)
    asked: dict[str, object] = {"cities": ["any"], "steps": steps}
    # They are the paper's experiments, so they take its encoder unless the config names another.
    encoder = validate(RunConfig, merge(config_layer(config), asked)).network.encoder.replace(
        "auto", "paper"
    )
    settings = new_config(config, asked | {"network": {"encoder": encoder}})
    record = out / "experiments.json"
    if not record.exists():
        require_unused(out)
    with Commands(jobs or cores()) as commands:
        if source and not record.exists():
            out.mkdir(parents=True, exist_ok=True)
            replace_file(record, b"{}")
        folders = cut_regions(commands, source, nodes, out) if source else list(cities)
        plan = Plan(out, folders, config, encoder, steps, episodes, device)
        plan.check(trials_for(chosen))
        asked = {
            "cities": [open_city(folder).fingerprint for folder in folders],
            "steps": steps,
            "episodes": episodes,
            "config": settings.model_dump(mode="json"),
        }
        _hold_to(record, asked)
        chosen = [
            name
            for name, table in TABLES.items()
            if name in chosen or all(plan.is_scored(trial, seeds) for trial in table.rows)
        ]
        results = run_trials(commands, plan, trials_for(chosen), seeds)
    method = (
        f"Config `{config}`, {steps:,} steps for each city, seeds {list(range(seeds))},"
        f" {episodes} episodes in the first of {len(folders)} cities."
    )
    text = f"# The paper's experiments\n\n{method}\n\n{markdown(chosen, results)}"
    replace_file(out / "results.md", text.encode())
    replace_file(out / "results.json", json.dumps(results, indent=2).encode())
    click.echo(text)


def _hold_to(record: Path, asked: dict[str, object]) -> None:
    """Once a folder has runs, it takes only those that can be compared with them."""
    from citynav.learning.runs.config import RunConfig

    if not (record.parent / "runs").exists():
        record.parent.mkdir(parents=True, exist_ok=True)
        replace_file(record, json.dumps(asked, indent=2).encode())
    with reading(record):
        before = json.loads(record.read_bytes())
        # Settings that have been added since take their defaults.
        before["config"] = RunConfig(**before["config"]).model_dump(mode="json")
        changed = [key for key, value in asked.items() if before[key] != value]
    if changed:
        raise CitynavError(
            f"{record.parent} was begun with other {changed[0]}: choose another folder"
        )
