"""Networks as safetensors bytes, the same on a topic and in a checkpoint."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from xxhash import xxh3_128_hexdigest

from citynav.agents.network import CityNav, NetworkSettings
from citynav.agents.route_table import RouteTable
from citynav.city.projection import ViewSettings
from citynav.city.store import City
from citynav.city.visits import Visit
from citynav.envs.grid import Board
from citynav.envs.tasks import TaskSettings
from citynav.errors import CitynavError
from citynav.perception.descriptors import Descriptor, build_descriptor
from citynav.perception.encoders import UserEncoder
from citynav.perception.retrieval import ViewMemory
from citynav.settings import Settings

_NETWORK = "network."
DESCRIPTOR, _MEMORIES = "network.encoder.descriptor.", "network.encoder.memories."
_ROUTE_TABLES = "network.route_tables."
_FROZEN = DESCRIPTOR, _MEMORIES, _ROUTE_TABLES


@dataclass(frozen=True)
class Weights:
    """Named tensors, a network's among them, and metadata about them that fit in JSON."""

    tensors: dict[str, Tensor]
    metadata: dict[str, Any]

    @classmethod
    def of(cls, network: CityNav, dtype: torch.dtype = torch.float32, **metadata: Any) -> "Weights":
        """Take a network's weights, with its parameters but not its buffers rounded to `dtype`."""
        tensors = {
            name: value.detach().to(dtype) if isinstance(value, nn.Parameter) else value
            for name, value in network.state_dict(keep_vars=True).items()
        }
        if isinstance(network.encoder, UserEncoder):  # whose layers may share their weights
            tensors |= {k: v.clone() for k, v in tensors.items() if k.startswith("encoder.")}
        layout = {
            "goal_sizes": network.goal_sizes,
            "network": network.settings.model_dump(),
            "board": network.board and network.board.model_dump(mode="json"),
            "view": network.view.model_dump(),
        }
        return cls({_NETWORK + name: value for name, value in tensors.items()}, layout | metadata)

    @classmethod
    def from_bytes(cls, data: bytes) -> "Weights":
        tensors = safetensors.torch.load(data)
        # safetensors reads metadata only from files; in bytes it follows the header's length.
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        return cls(tensors, json.loads(header["__metadata__"]["citynav"]))

    def to_bytes(self) -> bytes:
        tensors = {name: value.contiguous() for name, value in self.tensors.items()}
        return safetensors.torch.save(tensors, {"citynav": json.dumps(self.metadata)})

    def put(self, prefix: str, tensors: dict[str, Tensor]) -> None:
        self.tensors.update({prefix + name: value for name, value in tensors.items()})

    def under(self, prefix: str) -> dict[str, Tensor]:
        return {k.removeprefix(prefix): v for k, v in self.tensors.items() if k.startswith(prefix)}

    @property
    def board(self) -> Board | None:
        """The board of a GridWorld agent, or None."""
        return self.metadata["board"] and Board(**self.metadata["board"])

    @property
    def view(self) -> ViewSettings:
        return ViewSettings(**self.metadata.get("view", {}))

    @property
    def is_mapped(self) -> bool:
        """Whether they are the mapped agent's, which has a descriptor and maps but no network."""
        return self.metadata.get("agent") == "mapped"

    @property
    def class_names(self) -> list[object]:
        """The names of its encoder, its tasks and its extra loss, built in or a user's."""
        tasks = [each["task"].get("kind") for each in self.metadata.get("locales", [])]
        return [self.metadata["network"].get("encoder"), self.metadata.get("extra_loss"), *tasks]

    def frozen_part(self) -> "Weights | None":
        """A pretrained encoder's tensors, which no update changes, and a digest of them."""
        tensors = {name: value for name, value in self.tensors.items() if name.startswith(_FROZEN)}
        digest = xxh3_128_hexdigest(Weights(tensors, {}).to_bytes())
        return Weights(tensors, {"frozen_digest": digest}) if tensors else None

    def without(self, frozen: "Weights") -> "Weights":
        """These weights less the `frozen` tensors, marked with the digest of those."""
        tensors = {k: v for k, v in self.tensors.items() if k not in frozen.tensors}
        return Weights(tensors, self.metadata | frozen.metadata)

    def joined(self, frozen: "Weights") -> "Weights":
        """Put back the frozen tensors that `without` removed."""
        metadata = {k: v for k, v in self.metadata.items() if k not in frozen.metadata}
        return Weights(self.tensors | frozen.tensors, metadata)

    def build_descriptor(self) -> Descriptor:
        descriptor = build_descriptor(self.view.shape, self.metadata["network"]["encoder"])
        descriptor.load_state_dict(self.under(DESCRIPTOR))
        return descriptor

    def add_memories_to(self, network: CityNav) -> None:
        """Give the network each city's stored views and route table, where there are any."""
        cities = range(len(self.metadata["goal_sizes"]))
        memories = (ViewMemory(**self.under(f"{_MEMORIES}{i}.")) for i in cities)
        tables = (RouteTable.from_tensors(self.under(f"{_ROUTE_TABLES}{i}.")) for i in cities)
        network.remember(
            list(memories) if self.under(_MEMORIES) else [],
            list(tables) if self.under(_ROUTE_TABLES) else [],
        )

    def build_network(self) -> CityNav:
        settings = NetworkSettings(**self.metadata["network"])
        # Initialising layers draws random numbers, which must not disturb the caller's seed.
        with torch.random.fork_rng(devices=[]):
            network = CityNav(self.metadata["goal_sizes"], settings, self.board, self.view)
        self.add_memories_to(network)
        if network.descriptor and f"{DESCRIPTOR}rows" in self.tensors:
            network.descriptor.keep_rows(0, self.view.size_px)  # to be overwritten
        self.copy_into(network)
        return network

    def copy_into(self, network: CityNav) -> None:
        """Copy every tensor, or none if any does not fit."""
        tensors, wanted = self.under(_NETWORK), network.state_dict()
        if "frozen_digest" in self.metadata:
            wanted = {k: v for k, v in wanted.items() if not (_NETWORK + k).startswith(_FROZEN)}
        if _shapes(tensors) != _shapes(wanted):
            raise RuntimeError("the weights are those of another network")
        with torch.no_grad():
            for name, tensor in wanted.items():
                tensor.copy_(tensors[name])

    def check_finite(self) -> None:
        if name := self.first_not_finite():
            raise CitynavError(f"{name} is not finite: training has diverged")

    def first_not_finite(self) -> str | None:
        # Sums are several times quicker than `isfinite` on every number. A GPU is waited for once.
        sums = [tensor.sum().float() for tensor in self.tensors.values()]
        sums = [each.to(sums[0].device) for each in sums]  # an optimiser may count on the CPU
        totals = zip(self.tensors, torch.stack(sums).tolist() if sums else [], strict=True)
        return next((name for name, total in totals if not math.isfinite(total)), None)


def _shapes(tensors: dict[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}


class CityRecord(Settings):
    """What a checkpoint records about the city of one goal pathway."""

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
    """The fingerprints of every pathway's city and visits, since the pathways share one encoder."""
    return frozenset(
        each for record in city_records for each in (record.fingerprint, *record.visits)
    )


def pathway_for(city: City, city_records: Sequence[CityRecord], run: object) -> int:
    """The index of the city's pathway. If there is none, the error names `run`."""
    for index, record in enumerate(city_records):
        if record.fingerprint in city.fingerprints:
            return index
    names = ", ".join(record.name for record in city_records) or "GridWorld"
    raise CitynavError(f"{city.path} is not the city that {run} learned ({names})")
