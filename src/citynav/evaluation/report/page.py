"""Making a report: from the runs' folders to one HTML page that needs no other file."""

import base64
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import jinja2
import torch
import yaml
from tqdm import tqdm

from citynav.agents.devices import pick_device
from citynav.city.store import open_city
from citynav.errors import CitynavError
from citynav.evaluation.episodes import summarise
from citynav.evaluation.pictures import visits_by_city
from citynav.evaluation.policies import TrainedAgent, trained_agents
from citynav.evaluation.report.comparison import compare
from citynav.evaluation.report.findings import (
    GRIDWORLD,
    STAGES,
    Announce,
    Examiner,
    Findings,
    ReportOptions,
)
from citynav.evaluation.scoring import refuse_pictures_on_board
from citynav.files import replace_file
from citynav.learning.run import Run, open_run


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

    `moved` are the new folders of cities that are no longer where the runs trained in them.
    """
    picked = pick_device(device)
    runs = [open_run(folder) for folder in {f.resolve(): f for f in folders}.values()]
    out = out or folders[0] / "report.html"
    if out.suffix.lower() not in (".html", ".htm") or not out.parent.is_dir():
        raise CitynavError(f"--out {out}: give a .html in a folder that exists")
    for run in runs:
        if run.config.gridworld:
            refuse_pictures_on_board(f"{run.folder} learned", [*visits, *options.changes])

    # Every city and visit is opened first, so that a wrong one is refused before any work.
    agents = [_agents(run, picked, moved) for run in runs]
    cities = [agent.city for of_run in agents for agent in of_run]
    visits_of = dict(zip(cities, visits_by_city(cities, visits), strict=True))
    examiner, titles, work = Examiner(options), [], list[Callable[[Announce], Findings]]()
    for run, of_run in zip(runs, agents, strict=True):
        for agent in of_run:
            titles.append(f"{run.folder} in {agent.city.path.name}")
            work.append(partial(examiner.in_city, run, agent, visits_of[agent.city]))
        if board := run.config.gridworld:
            titles.append(f"{run.folder} in {GRIDWORLD}")
            work.append(partial(examiner.on_board, run, board, picked))
    with _announcers(titles) as announcers:
        findings = [do(announce) for do, announce in zip(work, announcers, strict=True)]
    replace_file(out, _render(findings, options).encode(errors="replace"))
    return out


def _agents(run: Run, device: torch.device, moved: Sequence[Path]) -> list[TrainedAgent]:
    """The run's agent in each city that it trained in, which is sought first among `moved`."""
    by_fingerprint = {each: folder for folder in moved for each in open_city(folder).fingerprints}
    pairs = zip(run.city_records[-run.config.worlds :], run.config.cities, strict=True)
    folders = tuple(by_fingerprint.get(known.fingerprint, Path(folder)) for known, folder in pairs)
    return trained_agents(run, device, folders)


@contextmanager
def _announcers(titles: Sequence[str]) -> Iterator[list[Announce]]:
    """Make a progress callback for each section. A terminal gets a bar, and a log gets lines."""
    form, on_terminal = "{percentage:3.0f}%|{bar:12}| {elapsed} {desc}", sys.stderr.isatty()
    total = len(titles) * len(STAGES)
    with tqdm(total=total, bar_format=form, leave=False, disable=not on_terminal) as bar:

        def announce(number: int, stage: str, detail: str = "") -> None:
            text = f"[{number + 1}/{len(titles)}] {titles[number]}: {stage}"
            text += f" ({detail})" if detail else ""
            if on_terminal:
                bar.n = number * len(STAGES) + STAGES.index(stage)
                bar.set_description_str(text)
            else:
                print(text, file=sys.stderr, flush=True)

        yield [partial(announce, number) for number in range(len(titles))]


def _render(findings: Sequence[Findings], options: ReportOptions) -> str:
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
        episodes=options.episodes,
        seed=options.seed,
    )
