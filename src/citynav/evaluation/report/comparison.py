"""Several runs side by side: in groups of seeds, beside the baselines of their task."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from citynav.evaluation.metrics import Measures
from citynav.evaluation.report import figures
from citynav.evaluation.report.findings import ON_TRAINING_PICTURES, Findings, Picture
from citynav.evaluation.report.naming import Differences, differences, group_names

T = TypeVar("T")


class Row(NamedTuple):
    name: str
    runs: list[str]  # none for a row that sums up others
    measures: list[Measures]


class Block(NamedTuple):
    """The groups that have the same baselines."""

    title: str  # empty if it is the only one
    rows: list[Row]
    baselines: dict[str, Measures]
    curves: Picture | None


class Comparison(NamedTuple):
    world: str
    blocks: list[Block]
    names: list[str]  # of the groups
    differences: Differences
    on_unseen: bool
    pictures_differ: bool


def compare(findings: Sequence[Findings]) -> list[Comparison]:
    """One for each world that has several runs."""
    worlds = _grouped(findings, lambda found: found.world_key)
    return [_comparison(everyone) for everyone in worlds if len(everyone) > 1]


def _comparison(everyone: list[Findings]) -> Comparison:
    groups = _grouped(everyone, lambda found: (_method(found), found.baselines))
    differing = differences([_method(group[0]) for group in groups])
    names = group_names(differing, len(groups))
    # Tasks are told apart by what the baselines score: a goal code, say, changes nothing for them.
    tasks = _grouped(zip(names, groups, strict=True), lambda named: named[1][0].baselines)
    blocks = [
        _block(f"Task {number}" if len(tasks) > 1 else "", dict(named))
        for number, named in enumerate(tasks, 1)
    ]
    unseen = {tuple(row.name for row in found.picture_rows if row.unseen) for found in everyone}
    return Comparison(everyone[0].world, blocks, names, differing, any(unseen), len(unseen) > 1)


def _method(found: Findings) -> dict[str, Any]:
    """The settings, less what may differ between the seeds of one experiment."""
    config = found.run.config
    return config.model_dump(mode="json", exclude={"seed", "device"}) | {
        "cities": len(found.run.city_records),
        "transfer_from": config.transfer_from and "a run",
    }


def _block(title: str, groups: Mapping[str, list[Findings]]) -> Block:
    rows = [
        Row(name, [str(f.run.folder) for f in group], [f.headline for f in group])
        for name, group in groups.items()
    ]
    if len(rows) > 1:
        rows.append(Row("all of these", [], [each for row in rows for each in row.measures]))
    first = next(iter(groups.values()))[0]
    # Baselines do not look, so they score the same on any pictures.
    baselines = {
        name: measures | {ON_TRAINING_PICTURES: measures["oracle_ratio"]}
        for name, measures in first.baselines.items()
    }
    return Block(title, rows, baselines, _curves(title, groups, first.baseline_rewards))


def _curves(
    task: str, groups: Mapping[str, list[Findings]], baselines: Mapping[str, float]
) -> Picture | None:
    curves = {name: [f.curve for f in group if f.curve] for name, group in groups.items()}
    if not any(curves.values()):
        return None
    caption = "The mean of each group, in a band of one standard deviation."
    if not all(f.curve and len(f.curve.steps) for group in groups.values() for f in group):
        caption += " Runs that have no curve are left out."
    title = f"Learning curves, {task.lower()}" if task else "Learning curves"
    return Picture.of(title, caption, figures.learning(curves, baselines))


def _grouped(items: Iterable[T], key: Callable[[T], object]) -> list[list[T]]:
    """In order of first appearance. The keys need only be comparable."""
    keys: list[object] = []
    groups: list[list[T]] = []
    for item in items:
        if (own := key(item)) not in keys:
            keys.append(own)
            groups.append([])
        groups[keys.index(own)].append(item)
    return groups
