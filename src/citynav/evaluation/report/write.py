"""Making a report, from the runs' folders to the page."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from citynav.agents.devices import pick_device
from citynav.errors import CitynavError
from citynav.evaluation.pictures import visits_by_city
from citynav.evaluation.report.baselines import Baselines
from citynav.evaluation.report.city import examine_city
from citynav.evaluation.report.findings import Findings, ReportOptions
from citynav.evaluation.report.gridworld import GRIDWORLD, examine_grid
from citynav.evaluation.report.page import render_page
from citynav.evaluation.report.stages import Announce, showing_stages
from citynav.evaluation.subjects import city_folders_of, trained_agents
from citynav.files import replace_file
from citynav.learning.run import Run, open_run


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
