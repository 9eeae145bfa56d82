"""OpenStreetMap's ways and relations, whichever format they came in."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

Place = tuple[float, float]  # latitude and longitude


class Way(Protocol):
    """It may be valid only until the next is taken."""

    @property
    def id(self) -> int: ...
    @property
    def tags(self) -> Mapping[str, str]: ...


class Relation(NamedTuple):
    id: int
    tags: dict[str, str]
    way_ids: list[int]


class OsmFile(Protocol):
    """What the file holds today: nothing deleted, and no earlier versions."""

    def ways(self) -> Iterator[Way]: ...

    def relations(self, *keys: str) -> Iterator[Relation]:
        """Those with one of the `keys` among their tags."""

    def node_ids(self, way: Way) -> Sequence[int]:
        """Several times quicker than `nodes`."""

    def nodes(self, way: Way) -> list[tuple[int, Place | None]]:
        """Each one's id and place, which is None where the file lacks it."""
