"""A space of bytes of varying length, which Gymnasium's async vector environments can share."""

import multiprocessing
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import utils


class ByteString(spaces.Sequence):
    """Uint8 `[L]`. A process has room to share up to `most_bytes` of them."""

    def __init__(self, most_bytes: int) -> None:
        super().__init__(spaces.Box(0, 255, (), np.uint8), stack=True)
        self.record = np.dtype([("length", np.int64), ("bytes", np.uint8, (most_bytes,))])

    def contains(self, x: Any) -> bool:
        return isinstance(x, np.ndarray) and x.dtype == np.uint8 and x.ndim == 1


class _SharedBatch(Sequence):
    """Gymnasium reads the memory once, and returns a deep copy of the result at each step."""

    def __init__(self, records: np.ndarray) -> None:
        self._records = records

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: Any) -> Any:
        return self._records["bytes"][index, : self._records["length"][index]]

    def __deepcopy__(self, _memo: object) -> tuple[np.ndarray, ...]:
        return tuple(each.copy() for each in self)


@utils.create_shared_memory.register(ByteString)
def _create(space: ByteString, n: int = 1, ctx: Any = multiprocessing) -> Any:
    return ctx.RawArray("B", n * space.record.itemsize)


@utils.read_from_shared_memory.register(ByteString)
def _read(space: ByteString, shared_memory: Any, n: int = 1) -> Any:
    return _SharedBatch(np.frombuffer(shared_memory, space.record, n))


@utils.write_to_shared_memory.register(ByteString)
def _write(space: ByteString, index: int, value: np.ndarray, shared_memory: Any) -> None:
    records = np.frombuffer(shared_memory, space.record)
    records["length"][index], records["bytes"][index, : len(value)] = len(value), value
