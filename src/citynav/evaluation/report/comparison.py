"""Several runs side by side: in groups of seeds, beside the baselines of their task."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from citynav.evaluation.episodes import Measures
from citynav.evaluation.report import figures
from citynav.evaluation.report.findings import ON_TRAINING_PICTURES, Findings, Picture

Differences = dict[str, list[str | None]]
"""For each dotted key, its value in each group; None where the section that holds it is null."""

_NAMED_KEYS, _VALUE_CHARACTERS = 3, 32
_BUDGETS = ("minutes", "steps")
T = TypeVar("T")


class Row(NamedTuple):
    name: str
    runs: list[str]  # none for a row that sums up others
    measures: list[Measures]


class Block(NamedTuple):
    """The groups of runs that share their baselines."""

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
    """A comparison for each world that has several runs."""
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
    return Picture(title, caption, figures.webp(figures.learning(curves, baselines)))


def _grouped(items: Iterable[T], key: Callable[[T], object]) -> list[list[T]]:
    """Group items by equal keys, which need not be hashable, in order of first appearance."""
    keys: list[object] = []
    groups: list[list[T]] = []
    for item in items:
        if (own := key(item)) not in keys:
            keys.append(own)
            groups.append([])
        groups[keys.index(own)].append(item)
    return groups


def differences(settings: Sequence[Mapping[str, Any]]) -> Differences:
    """The settings in which groups differ. Each group's are nested JSON values."""
    return dict(_differences(dict(enumerate(settings)), "", len(settings)))


def group_names(differing: Differences, groups: int) -> list[str]:
    """A unique name for each group, from the few settings that best set it apart."""
    names = []
    for group in range(groups):
        values = {key: text for key, row in differing.items() if (text := row[group]) is not None}
        keys = list(values) if len(values) <= _NAMED_KEYS else _telling_keys(differing, group)
        name = ", ".join(f"{key}={_shortened(values[key])}" for key in keys) or "agent"
        names.append(f"{name} (+{more} more)" if (more := len(values) - len(keys)) else name)
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} #{n}" for n, name in enumerate(names, 1)]


def _differences(
    values: dict[int, Any], key: str, groups: int
) -> Iterator[tuple[str, list[str | None]]]:
    """Find where `values` differ, which are those of `key` in the groups that have its section."""
    texts = {group: _text(value) for group, value in values.items()}
    if len(set(texts.values())) > 1:
        yield key, [texts.get(group) for group in range(groups)]
    sections = {group: value for group, value in values.items() if isinstance(value, Mapping)}
    for name in dict.fromkeys(name for section in sections.values() for name in section):
        inner = {group: section.get(name, "unset") for group, section in sections.items()}
        yield from _differences(inner, f"{key}.{name}" if key else name, groups)


def _text(value: Any) -> str:
    if isinstance(value, Mapping):
        return "on"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _telling_keys(differing: Differences, group: int) -> list[str]:
    """Greedily choose keys that tell a group from the others. Ties go to whole sections."""
    keys = [key for key, row in differing.items() if row[group] is not None]
    keys.sort(key=lambda key: (key in _BUDGETS, key.count(".")))
    alike = {
        key: {n for n, text in enumerate(differing[key]) if text == differing[key][group]}
        for key in keys
    }
    chosen: list[str] = []
    confused = set(range(len(differing[keys[0]])))
    while len(confused) > 1 and len(chosen) < _NAMED_KEYS:
        chosen.append(
            min((k for k in keys if k not in chosen), key=lambda k: len(confused & alike[k]))
        )
        confused &= alike[chosen[-1]]
    return chosen


def _shortened(text: str) -> str:
    """Shorten a text, keeping more of its end, since that is where paths differ."""
    if len(text) <= _VALUE_CHARACTERS:
        return text
    start = _VALUE_CHARACTERS // 4
    return f"{text[:start]}…{text[start + 1 - _VALUE_CHARACTERS :]}"
