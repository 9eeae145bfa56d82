"""Making a report: from the runs' folders to one HTML page that needs no other file."""

import base64
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jinja2
import torch
import yaml

from citynav.agents.devices import pick_device
from citynav.errors import CitynavError
from citynav.evaluation.episodes import summarise
from citynav.evaluation.pictures import visits_by_city
from citynav.evaluation.policies import city_folders_of, trained_agents
from citynav.evaluation.report.comparison import compare
from citynav.evaluation.report.findings import (
    GRIDWORLD,
    Findings,
    ReportOptions,
    examine_city,
    examine_grid,
)
from citynav.evaluation.report.measurements import Announce, Baselines, showing_stages
from citynav.files import replace_file
from citynav.learning.run import Run, open_run


def render_page(findings: Sequence[Findings], episodes: int, seed: int) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    templates.filters |= {
        "base64": lambda data: base64.b64encode(data).decode(),
        "summarise": summarise,
        "yaml": lambda settings: yaml.safe_dump(
            settings.model_dump(mode="json"), sort_keys=False, allow_unicode=True
        ),
    }
    runs = list(dict.fromkeys(str(found.run.folder) for found in findings))
    return templates.get_template("page.html").render(
        runs=runs,
        findings=findings,
        comparisons=compare(findings) if len(runs) > 1 else [],
        episodes=episodes,
        seed=seed,
    )


class _Section(NamedTuple):
    """A run in one of its worlds."""

    title: str
    examine: Callable[[ReportOptions, Baselines, Announce], Findings]


def write_report(
    folders: Sequence[Path],
    options: ReportOptions,
    *,
    out: Path | None = None,
    moved: Sequence[Path] = (),
    visits: Sequence[Path] = (),
    device: str = "auto",
) -> Path:
    """Write the page on the runs in `folders`, by default into the first, and return its path.

    `moved` are the new places of cities that are no longer where the runs trained in them.
    """
    picked = pick_device(device)
    runs = [open_run(folder) for folder in {f.resolve(): f for f in folders}.values()]
    out = out or folders[0] / "report.html"
    if out.suffix.lower() not in (".html", ".htm") or not out.parent.is_dir():
        raise CitynavError(f"--out {out}: give a .html in a folder that exists")
    for run in runs:
        if run.config.gridworld and (visits or options.changes):
            raise CitynavError(
                f"{run.folder} learned GridWorld, which has no camera:"
                " it takes no --visit or --change"
            )
    sections = _sections(runs, picked, moved, visits)
    baselines = Baselines(options.episodes, options.seed)
    with showing_stages(len(sections)) as announcer:
        findings = [
            section.examine(options, baselines, announcer(number, section.title))
            for number, section in enumerate(sections)
        ]
    replace_file(
        out, render_page(findings, options.episodes, options.seed).encode(errors="replace")
    )
    return out


def _sections(
    runs: Sequence[Run], device: torch.device, moved: Sequence[Path], visits: Sequence[Path]
) -> list[_Section]:
    """Every city and visit is opened here, so that a wrong one is refused before any work."""
    agents = [trained_agents(run, device, city_folders_of(run, tuple(moved))) for run in runs]
    cities = [agent.city for in_cities in agents for agent in in_cities]
    visits_of = dict(zip(cities, visits_by_city(cities, visits), strict=True))
    sections = []
    for run, in_cities in zip(runs, agents, strict=True):
        for agent in in_cities:
            examine = partial(examine_city, run, agent, visits_of[agent.city])
            sections.append(_Section(f"{run.folder} in {agent.city.path.name}", examine))
        if board := run.config.gridworld:
            examine = partial(examine_grid, run, board, device)
            sections.append(_Section(f"{run.folder} in {GRIDWORLD}", examine))
    return sections
