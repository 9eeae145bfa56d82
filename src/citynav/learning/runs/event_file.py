"""A TensorBoard log that its caller writes, so that a full disk is the caller's error.

TensorBoard's own writer has a thread, which would die with a traceback.
"""

import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from citynav.files import make_subfolder, writing


class EventFile:
    def __init__(self, folder: Path) -> None:
        make_subfolder(folder)
        # Readers take the files in the order of their names.
        self._path = folder / "events.out.tfevents.{}.{:09}".format(*divmod(time.time_ns(), 10**9))
        with writing(self._path):
            self._records = RecordWriter(self._path.open("xb"))
        self._add(file_version="brain.Event:2")

    def add_scalar(self, name: str, value: float, step: int) -> None:
        self._add(step=step, summary={"value": [{"tag": name, "simple_value": value}]})

    def flush(self) -> None:
        with writing(self._path):
            self._records.flush()

    def close(self) -> None:
        with suppress(OSError):
            self._records.close()

    def _add(self, **fields: Any) -> None:
        with writing(self._path):
            self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())
