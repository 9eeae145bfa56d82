"""Making one city of any number of recordings."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from citynav.city.assembly.shots import source_of_shots
from citynav.city.build import build_photo_city, check_size
from citynav.city.graph import StreetGraph
from citynav.city.sources.recording import Decode, Recording
from citynav.city.sources.source import Picture, Reading, Skipped
from citynav.city.store import City, Origin
from citynav.city.views.sizes import Band

Cut = Callable[[StreetGraph], StreetGraph]


def assemble_graph(
    recordings: Sequence[Recording], how: Reading, cut: Cut, skipped: Skipped
) -> StreetGraph:
    """Only the streets, for a city whose panoramas are rendered."""
    [recording] = recordings
    return cut(
        source_of_shots(recording.path, recording.shots, lambda _: iter(()), how, skipped).graph
    )


def assemble_city(
    recordings: Sequence[Recording], out: Path, how: Reading, cut: Cut, band: Band, skipped: Skipped
) -> City:
    """`skipped` holds what the readers left out, and gains what is left out here."""
    [recording] = recordings

    def rgb(decode: Decode, band: Band) -> np.ndarray:
        return decode(band).rgb

    def pictures(names: Sequence[str]) -> Iterator[Picture]:
        return (partial(rgb, decode) for _, decode in recording.decoders(names))

    source = source_of_shots(recording.path, recording.shots, pictures, how, skipped)
    check_size(cut(source.graph))
    assert source.checked_graph
    check_size(graph := cut(source.checked_graph()))
    return build_photo_city(out, graph, pictures(graph.ids.tolist()), Origin(skipped=skipped), band)
