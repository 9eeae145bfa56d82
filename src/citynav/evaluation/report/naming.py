"""Naming groups of runs by the settings in which they differ."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

Differences = dict[str, list[str | None]]
"""For each dotted key, its value in each group; None where the section that holds it is null."""

_NAMED_KEYS, _VALUE_CHARACTERS = 3, 32
_BUDGETS = ("minutes", "steps")


def differences(settings: Sequence[Mapping[str, Any]]) -> Differences:
    """Between groups' settings, given as nested JSON values."""
    return dict(_differences(dict(enumerate(settings)), "", len(settings)))


def group_names(differing: Differences, groups: int) -> list[str]:
    """No two are the same. Of many keys, each has the few that best set it apart."""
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
    """`values` are those of `key`, in the groups that have its section."""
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
    """Greedily. Of keys that tell as much, whole sections come first and the budget last."""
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
    """The end is kept longer, since that is where paths differ."""
    if len(text) <= _VALUE_CHARACTERS:
        return text
    start = _VALUE_CHARACTERS // 4
    return f"{text[:start]}…{text[start + 1 - _VALUE_CHARACTERS :]}"
