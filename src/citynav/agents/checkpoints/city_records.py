"""Which city each goal pathway of a checkpoint learned, and under what rules."""

from collections.abc import Sequence
from pathlib import Path

from citynav.agents.checkpoints.weights import Weights
from citynav.city.store import City
from citynav.city.visits import Visit
from citynav.envs.tasks.task import TaskSettings
from citynav.errors import CitynavError
from citynav.settings import Settings


class CityRecord(Settings):
    folder: str
    fingerprint: str
    task: TaskSettings
    visits: tuple[str, ...] = ()
    """The fingerprints of the other pictures of its streets that were trained on."""

    @classmethod
    def of(cls, city: City, task: TaskSettings, visits: Sequence[Visit] = ()) -> "CityRecord":
        seen = tuple(visit.source.fingerprint for visit in visits)
        return cls(folder=str(city.path), fingerprint=city.fingerprint, task=task, visits=seen)

    @property
    def name(self) -> str:
        return Path(self.folder).name


def city_records_of(checkpoint: Weights) -> list[CityRecord]:
    return [CityRecord(**record) for record in checkpoint.metadata["locales"]]


def seen_fingerprints(city_records: Sequence[CityRecord]) -> frozenset[str]:
    """Of every city and visit that any pathway trained on: they all share one encoder."""
    return frozenset(
        each for record in city_records for each in (record.fingerprint, *record.visits)
    )


def pathway_for(city: City, city_records: Sequence[CityRecord], run: object) -> int:
    """The index of the city's pathway. `run` is named if there is none."""
    for index, record in enumerate(city_records):
        if record.fingerprint in city.fingerprints:
            return index
    names = ", ".join(record.name for record in city_records) or "GridWorld"
    raise CitynavError(f"{city.path} is not the city that {run} learned ({names})")
