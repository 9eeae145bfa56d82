"""Finding the known views that look most like a new one, without comparing it with all of them."""

from typing import NamedTuple

import numpy as np
import torch
from numba import njit
from torch import Tensor, nn
from torch.nn import functional

from citynav.perception.features import DESCRIPTOR_SIZE, unit

_RETRIEVED = 16
_SHARPNESS = 30.0  # log-weight for a unit of similarity
_ROUNDS, _SAMPLES_A_LIST, _CHUNK = 6, 32, 16_384
FEW_LISTS, MANY_LISTS = 10, 64  # to search; many cost little beside a backbone
_MAX_VIEWS = 2**20


Clusters = tuple[np.ndarray, np.ndarray, np.ndarray]
"""The centroids, where each one's list starts, and the lists' rows."""


def cluster(table: np.ndarray, seen: np.ndarray) -> Clusters:
    """Spherical k-means of a `table` `[..., 128]` where `seen` `[...]`. Rows count it flattened."""
    vectors, rng = table.reshape(-1, table.shape[-1]), np.random.default_rng(0)
    rows = rng.permutation(np.flatnonzero(seen))[:_MAX_VIEWS]
    lists = min(round(2 * len(rows) ** 0.5), len(rows))
    sample = unit(vectors[rows[: _SAMPLES_A_LIST * lists]])
    centroids = sample[:lists].copy()
    for _ in range(_ROUNDS):
        np.add.at(centroids, (sample @ centroids.T).argmax(axis=1), sample)
        centroids = unit(centroids)
    chunks = np.array_split(rows, -(-len(rows) // _CHUNK))
    nearest = np.concatenate([(unit(vectors[c]) @ centroids.T).argmax(axis=1) for c in chunks])
    order = np.argsort(nearest, kind="stable")
    return centroids, np.searchsorted(nearest[order], np.arange(lists + 1)), rows[order]


class PlaceIndex(NamedTuple):
    """An inverted file: list i holds `vectors[start[i]:start[i + 1]]`."""

    centroids: np.ndarray  # float32 [lists, 128]
    start: np.ndarray
    vectors: np.ndarray  # int8 [M, 128]
    scale: np.ndarray  # [M], to unit length

    @classmethod
    def of(cls, centroids: np.ndarray, start: np.ndarray, vectors: np.ndarray) -> "PlaceIndex":
        # The compiled search checks no index, so all that it relies on is checked here.
        found = [(each.dtype, each.shape) for each in (centroids, start, vectors)]
        wanted = [
            (np.float32, (len(start) - 1, DESCRIPTOR_SIZE)),
            (np.int64, (len(start),)),
            (np.int8, (start[-1], DESCRIPTOR_SIZE)),
        ]
        if found != wanted or start[0] or (start[1:] < start[:-1]).any():
            raise ValueError("the parts of its index do not fit together")
        squares = np.einsum("ij,ij->i", vectors, vectors, dtype=np.float32, casting="unsafe")
        return cls(centroids, start, vectors, squares.clip(min=1) ** -0.5)

    def nearest(self, descriptors: np.ndarray, lists: int) -> tuple[np.ndarray, np.ndarray]:
        """The views most like `descriptors` `[B, 128]`, and their similarities, `[B, 16]`."""
        return _nearest(self, np.ascontiguousarray(descriptors, np.float32), lists)


@njit(cache=True, fastmath=True, forceinline=True)
def dot(vector: np.ndarray, descriptor: np.ndarray) -> float:
    total = np.float32(0)
    for i in range(DESCRIPTOR_SIZE):
        total += np.float32(vector[i]) * descriptor[i]
    return total  # type: ignore[return-value]


@njit(cache=True, nogil=True, fastmath=True)
def search(
    index: PlaceIndex, descriptor: np.ndarray, count: int, searched: int
) -> tuple[np.ndarray, np.ndarray]:
    """Find roughly the `count` most similar vectors in the `searched` nearest lists."""
    lists, nearness = np.full(searched, -1), np.full(searched, -2.0)
    for each in range(len(index.centroids)):
        near = dot(index.centroids[each], descriptor)
        if near > nearness[-1]:
            _insert(lists, nearness, each, near)
    found, similarity = np.full(count, -1), np.full(count, -2.0)
    for each in lists[lists >= 0]:
        for row in range(index.start[each], index.start[each + 1]):
            near = dot(index.vectors[row], descriptor) * index.scale[row]
            if near > similarity[-1]:
                _insert(found, similarity, row, near)
    return found[found >= 0], similarity[found >= 0]


@njit(cache=True, forceinline=True)
def _insert(items: np.ndarray, scores: np.ndarray, item: int, score: float) -> None:
    """Insert an item into a ranking, best first, and drop the last."""
    rank = len(items) - 1
    while rank and scores[rank - 1] < score:
        items[rank], scores[rank] = items[rank - 1], scores[rank - 1]
        rank -= 1
    items[rank], scores[rank] = item, score


@njit(cache=True, nogil=True, fastmath=True)
def _nearest(
    index: PlaceIndex, descriptors: np.ndarray, lists: int
) -> tuple[np.ndarray, np.ndarray]:
    rows = np.zeros((len(descriptors), _RETRIEVED), np.int64)
    similarities = np.full(rows.shape, -2, np.float32)
    for i in range(len(descriptors)):
        found, similarity = search(index, descriptors[i], rows.shape[1], lists)
        for rank in range(len(found)):  # numba takes seconds to compile the copy of a slice
            rows[i, rank], similarities[i, rank] = found[rank], similarity[rank]
    return rows, similarities


class Retrieved(NamedTuple):
    """The training views that B new ones look most like."""

    rows: Tensor  # [B, 16], of the memory
    weights: Tensor  # [B, 16], which add up to 1


class ViewMemory(nn.Module):
    """The indexed descriptors of one city's training views, with a value for each.

    The values are the descriptors themselves, or in some older runs `codes` of what the views show.
    A perceptron that is given raw descriptors learns cues that hold for one day only, such as which
    walls the sun lights. Retrieval gives it only descriptors that it has trained on.
    """

    centroids: Tensor
    start: Tensor
    vectors: Tensor  # int8 [M, 128]
    codes: Tensor | None  # int8 [M, at most 128]

    def __init__(
        self, centroids: Tensor, start: Tensor, vectors: Tensor, codes: Tensor | None = None
    ) -> None:
        super().__init__()
        self._index = PlaceIndex.of(*(each.cpu().numpy() for each in (centroids, start, vectors)))
        if not len(vectors):
            raise ValueError("its memory is empty")
        if codes is not None and (
            vectors[:, : codes.shape[-1]].shape != codes.shape or codes.dtype != torch.int8
        ):
            raise ValueError("its codes do not fit its index")
        buffers = {"centroids": centroids, "start": start, "vectors": vectors, "codes": codes}
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)

    @property
    def values(self) -> Tensor:
        return self.vectors if self.codes is None else self.codes

    def forward(self, descriptors: Tensor) -> Tensor:
        """A blend `[B, 128]` of the values of the views most like `descriptors` `[B, 128]`."""
        return self.blend(self.find(descriptors))

    def find(self, descriptors: Tensor, lists: int = FEW_LISTS) -> Retrieved:
        """Search so many of the index's `lists`. On a GPU, or in ONNX, all views are compared."""
        if descriptors.is_cpu and not torch.compiler.is_compiling():
            found = self._index.nearest(descriptors.numpy(), lists)
            rows, similarity = map(torch.from_numpy, found)
            return Retrieved(rows, (_SHARPNESS * similarity).softmax(-1))
        return self.find_exhaustively(descriptors)

    def find_exhaustively(self, descriptors: Tensor) -> Retrieved:
        with torch.autocast(descriptors.device.type, enabled=False):
            known = functional.normalize(self.vectors.float())
            similarity, rows = (descriptors @ known.T).topk(_RETRIEVED)
            return Retrieved(rows, (_SHARPNESS * similarity).softmax(-1))

    def blend(self, retrieved: Retrieved) -> Tensor:
        """Average the retrieved values as unit vectors, so disagreement shortens the blend."""
        with torch.autocast(retrieved.rows.device.type, enabled=False):
            values = self.values[retrieved.rows].float()
            weights = retrieved.weights / values.norm(dim=-1).clamp(min=1e-9)
            blend = (weights[:, None] @ values)[:, 0]
        return functional.pad(blend, (0, self.vectors.shape[1] - blend.shape[1]))
