"""Repeating the paper's experiments in a folder, and going on with one that was begun."""

import json
from pathlib import Path

from citynav.city.store import open_city
from citynav.city.visits import open_visit
from citynav.envs.goals import require_listed_landmarks
from citynav.errors import CitynavError
from citynav.evaluation.trials import TABLES, Jobs, Plan, markdown, run_trials, trials_for
from citynav.files import markdown_code, replace_file, require_no_link, require_unused, stored_json
from citynav.importers.importing import import_city
from citynav.importers.nodes_links import read_graph
from citynav.learning.config import RunConfig, config_layer
from citynav.learning.preparation import new_config
from citynav.machine import cores
from citynav.migrations import migrated_config
from citynav.user_classes import trusted

# The first is the target. The paper's other regions lie outside the public Manhattan graph.
_MANHATTAN_CENTERS = {
    "nyu": (40.731342, -73.996903),
    "midtown": (40.756889, -73.986147),
    "chelsea": (40.746500, -74.001400),
    "kips-bay": (40.742300, -73.980100),
}
_SCORED_DAY = 2


def run_experiments(
    out: Path,
    source: Path | None,
    nodes: int,
    cities: tuple[Path, ...],
    visit: Path | None,
    tables: tuple[str, ...],
    config: str,
    steps: int,
    seeds: int,
    jobs: int | None,
    episodes: int,
    device: str,
) -> str:
    """Run `citynav experiments`, and return the tables, which are also written to results.md."""
    chosen = [name for name in TABLES if name in (tables or TABLES)]
    if bool(source) == bool(cities):
        raise CitynavError("give either --source or --city")
    if len(cities) == 1 and "transfer" in chosen:
        raise CitynavError(
            "the transfer table needs a second --city; or choose others with --table"
        )
    if source:
        read_graph(source)
    settings = new_config(config, {"cities": ["any"], "steps": steps})
    record, folders = out / "experiments.json", list(cities)
    if not record.exists():
        require_unused(out)
        if source:  # marks the folder as ours, in case cutting the regions is interrupted
            out.mkdir(parents=True, exist_ok=True)
            replace_file(record, b"{}")
    if source:
        folders = [_cut_region(source, nodes, out, name) for name in _MANHATTAN_CENTERS]
        visit = visit or _cut_region(source, nodes, out, "nyu", _SCORED_DAY)
    plan = Plan(
        visit=visit and open_visit(open_city(folders[0]), visit).source.path.absolute(),
        out=out,
        cities=folders,
        config=config,
        encoder=settings.network.encoder,
        steps=steps,
        episodes=episodes,
        device=device,
        trust=trusted(),
    )
    plan.check(due := trials_for(chosen))
    asked: dict[str, object] = {
        "cities": [open_city(folder).fingerprint for folder in folders],
        "visit": visit and open_city(visit).fingerprint,
        "steps": steps,
        "episodes": episodes,
        "config": settings.model_dump(mode="json"),
    }
    _require_same(record, asked)
    # Tables that an earlier command finished are written again too.
    chosen = [
        name
        for name, table in TABLES.items()
        if all(trial in due or plan.is_scored(trial, seeds) for trial in table.rows)
    ]
    with Jobs(jobs or cores()) as pool:
        results = run_trials(pool, plan, trials_for(chosen), seeds)

    pictures = "another visit's" if visit else "the training"
    method = (
        f"Config {markdown_code(config)}, {steps:,} steps for each city,"
        f" seeds {list(range(seeds))}, {episodes} episodes in the first of"
        f" {len(folders)} cities, on {pictures} pictures."
    )
    text = f"# The paper's experiments\n\n{method}\n\n{markdown(chosen, results)}"
    replace_file(out / "results.md", text.encode())
    replace_file(out / "results.json", json.dumps(results, indent=2).encode())
    return text


def _require_same(record: Path, asked: dict[str, object]) -> None:
    """Record what is asked, or if the folder has runs already, refuse anything different."""
    if not (record.parent / "runs").exists():
        record.parent.mkdir(parents=True, exist_ok=True)
        replace_file(record, json.dumps(asked, indent=2).encode())
    with stored_json(record) as before:
        require_listed_landmarks(before["config"].get("task"))
        stored = migrated_config(before["config"], config_layer("default"))
        # Settings that have been added since take their defaults.
        before["config"] = RunConfig(**stored).model_dump(mode="json")
        changed = [key for key, value in asked.items() if before.get(key) != value]
    if changed:
        raise CitynavError(
            f"{record.parent} was begun with other {changed[0]}: choose another folder"
        )


def _cut_region(source: Path, nodes: int, out: Path, name: str, day: int = 0) -> Path:
    folder = (out / f"{name}-{nodes}{f'-day{day}' if day else ''}").absolute()
    if not folder.exists():
        require_no_link(folder)
        import_city(source, folder, center=_MANHATTAN_CENTERS[name], max_nodes=nodes, day=day)
    return folder
