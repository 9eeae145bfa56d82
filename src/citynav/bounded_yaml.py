"""Reading YAML within limits: a few lines of aliases can stand for billions of values."""

from pathlib import Path
from typing import Any, NamedTuple

import yaml

from citynav.errors import CitynavError

MAX_DEPTH = 32
_MAX_NUMBER_CHARACTERS, _MAX_VAST_NUMBERS = 100, 100
_MAX_DIRECTIVES = 100


class Limits(NamedTuple):
    """The most that a document may hold, with each alias counted as a copy of its anchor."""

    size_bytes: int
    values: int


_SETTINGS = Limits(1_000_000, 100_000)


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    _vast_numbers = 0

    def whole_number(self, node: yaml.Node) -> int:
        """Refuse integers that are slow: long ones in base 60, and many huge colliding keys."""
        problem = f"a whole number has more than the {_MAX_NUMBER_CHARACTERS} characters allowed"
        if len(node.value) <= _MAX_NUMBER_CHARACTERS:
            number = self.construct_yaml_int(node)
            self._vast_numbers += number.bit_length() > 64
            if self._vast_numbers <= _MAX_VAST_NUMBERS:
                return number
            problem = f"more than the {_MAX_VAST_NUMBERS} numbers allowed are past 64 bits"
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.whole_number)


class _Size(NamedTuple):
    values: int
    characters: int
    depth: int


def load_yaml(path: Path, limits: Limits = _SETTINGS) -> Any:
    """Parse a file within the limits. An `OSError` is left to the caller."""
    if path.exists() and not path.is_file():
        raise CitynavError(f"{path} is not a file")
    with path.open("rb") as file:
        return parse_yaml(file.read(limits.size_bytes + 1), str(path), limits)


def parse_yaml(
    text: str | bytes, what: str, limits: Limits = _SETTINGS, as_text: bool = False
) -> Any:
    """Parse within the limits. Errors begin with `what`. With `as_text`, values stay strings."""
    if len(text) > limits.size_bytes:
        raise CitynavError(f"{what} is larger than the {limits.size_bytes / 1e6:g} MB allowed")
    # libyaml takes quadratic time over %TAG directives. Dropping zeros finds them in UTF-16 too.
    plain = text if isinstance(text, str) else text.replace(b"\0", b"").decode("latin-1")
    if plain.count("%TAG") > _MAX_DIRECTIVES:
        raise CitynavError(f"{what} has more than the {_MAX_DIRECTIVES} %TAG directives allowed")
    try:
        _check_size(text, what, limits)
        return yaml.load(text, yaml.BaseLoader if as_text else _Loader)
    except CitynavError:
        raise
    except Exception as error:  # the constructor of each tag has errors of its own
        raise CitynavError(f"{what} is not valid YAML: {_cause(error)}") from error


def _check_size(text: str | bytes, what: str, limits: Limits) -> None:
    """Measure the document from the parser's events, so that nothing is built or expanded."""
    values = characters = 0
    anchored: dict[str | None, _Size] = {}
    unclosed: list[tuple[str | None, int, int]] = []  # anchors, and the counts before them
    depths = [0]  # of the deepest item so far, in the document and in each unclosed collection
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, values, characters))
            depths.append(0)
            added = _Size(1, len(event.tag or ""), 0)
        elif isinstance(event, yaml.CollectionEndEvent):
            (anchor, values_before, characters_before), depth = unclosed.pop(), depths.pop() + 1
            anchored[anchor] = _Size(values - values_before, characters - characters_before, depth)
            added = _Size(0, 0, depth)
        elif isinstance(event, yaml.ScalarEvent):
            added = anchored[event.anchor] = _Size(1, len(event.value) + len(event.tag or ""), 0)
        elif isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _, _ in unclosed):
                raise CitynavError(f"{what} has an alias inside its own anchor: *{event.anchor}")
            added = anchored.get(event.anchor, _Size(1, 0, 0))
        else:
            continue
        values, characters = values + added.values, characters + added.characters
        depths[-1] = max(depths[-1], added.depth)
        if len(unclosed) + added.depth > MAX_DEPTH:
            raise CitynavError(
                f"{what} is not valid YAML here: it nests past the {MAX_DEPTH} levels allowed"
            )
        if values > limits.values or characters > limits.size_bytes:
            most = f"{limits.values:,} values"
            most = most if values > limits.values else f"{limits.size_bytes / 1e6:g} MB"
            raise CitynavError(
                f"{what} holds more than the {most} allowed, with each alias counted as a copy"
            )


def _cause(error: Exception) -> str:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        words = ", ".join(filter(None, (error.context, error.problem)))
        return f"line {error.problem_mark.line + 1}: {words:.200}"
    if isinstance(error, yaml.reader.ReaderError):
        return f"{error.reason}; save it as UTF-8 text"
    return f"{' '.join(str(error).split()):.200}"
