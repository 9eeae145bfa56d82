"""The frames of a topic of H.264 or H.265 packets."""

import math
import re
from collections import deque
from collections.abc import Collection, Iterator
from itertools import islice
from types import SimpleNamespace
from typing import Any

import av
import numpy as np

from citynav.city.cameras.pictures import PictureError
from citynav.errors import CitynavError
from citynav.importers.bags.drives import PACKED, Bag
from citynav.importers.bags.messages import VIDEO
from citynav.progress import progress_bar

MAX_FRAME_PIXELS, MAX_PACKETS_TO_KEYFRAME = 16_384 * 8_192, 2000
_CODECS = {"h264": "264|avc(?!odec)", "hevc": "265|hevc"}
_SLICES, _IDR, _SPS = (1, 5), 5, 7  # types of H.264's NAL units
_PLAIN_PROFILES = (66, 77, 88)
_SAMPLED, _LONG_LOSS_STEPS = 20, 9


class Video:
    """An index of the frames that decode whole, which takes one pass to make.

    Packets may come in another order than their frames are shown in. The frames take the `numbers`
    `[F]` of their packets in rising order, so that a later frame has a higher number.
    """

    def __init__(self, bag: Bag, topic: str) -> None:
        self._bag, self._topic, decoder = bag, topic, _Decoder(bag, topic)
        frames = progress_bar(decoder.frames(), "indexing", bag.counts[topic], unit=" frames")
        try:
            shown = {frame.pts: frame.key_frame for frame in frames}
        except PictureError as error:
            raise CitynavError(f"{bag.path}: a frame on {topic} is {error}") from error
        self._packets, is_key = np.array(list(shown.items()), int).T
        self._keys = np.maximum.accumulate(self._packets * is_key)
        self.numbers = np.sort(self._packets)

    def stamps_s(self, stamps_s: np.ndarray) -> np.ndarray:
        """The frames' stamps, from those of the packets `numbers`.

        Some publishers stamp a packet as its frame was taken, and others as it is sent. Sorting
        the stamps within each group of reordered frames serves both.
        """
        ends_group = np.maximum.accumulate(self._packets) == self.numbers
        return stamps_s[np.lexsort((stamps_s, ends_group.cumsum() - ends_group))]

    def frames(self, numbers: Collection[int]) -> Iterator[tuple[int, av.VideoFrame]]:
        """The frames with those numbers. Only as many packets are decoded as they need."""
        rows = np.flatnonzero(np.isin(self.numbers, list(numbers)))
        wanted = dict(zip(self._packets[rows].tolist(), self.numbers[rows].tolist(), strict=True))
        is_needed = np.zeros(self._bag.counts[self._topic], bool)
        for key, packet in zip(self._keys[rows], self._packets[rows], strict=True):
            is_needed[key : packet + 1] = True
        for frame in _Decoder(self._bag, self._topic).frames(is_needed) if wanted else ():
            if frame.pts in wanted:
                yield wanted.pop(frame.pts), frame
            if not wanted:
                return


def is_video(bag: Bag, topic: str) -> bool:
    firsts = bag.messages(topic, _SAMPLED) if bag.kinds[topic] in PACKED else ()
    return any(VIDEO.search(first.format) for first in firsts)


def first_image(bag: Bag, topic: str) -> Any:
    """The first frame that decodes, as an Image message. A `PictureError` says why none does."""
    decoder = _Decoder(bag, topic)
    for frame in decoder.frames(np.ones(MAX_PACKETS_TO_KEYFRAME, bool)):
        return image_of(frame, decoder.header)
    raise PictureError(f"video with no keyframe in its first {MAX_PACKETS_TO_KEYFRAME:,} packets")


def image_of(frame: av.VideoFrame, header: Any = None) -> Any:
    rgb = np.ascontiguousarray(frame.to_ndarray(format="rgb24"))
    size = {"width": frame.width, "height": frame.height, "step": 3 * frame.width}
    return SimpleNamespace(header=header, encoding="rgb8", data=rgb, **size)


class _Decoder:
    """Decodes a topic. After a lost packet it gives no frame until the next keyframe."""

    def __init__(self, bag: Bag, topic: str) -> None:
        first = next(bag.messages(topic))
        names = [name for name, told in _CODECS.items() if re.search(told, first.format.lower())]
        if not names:
            raise PictureError(f"{first.format} video, where only H.264 and H.265 are read")
        self._bag, self._topic, self.header = bag, topic, first.header
        self._context: Any = av.CodecContext.create(names[0], "r")
        self._context.thread_count = 1  # with threads, damaged frames are not marked
        self._context.options = {"max_pixels": str(MAX_FRAME_PIXELS)}
        self._count_bits, self._count = 0, 0

    def frames(self, is_needed: np.ndarray | None = None) -> Iterator[av.VideoFrame]:
        """Frames as shown, with their packets' numbers as `pts`. `is_needed` is bool `[N]`."""
        rows = islice(self._bag.rows([self._topic]), None if is_needed is None else len(is_needed))
        latest_s, steps_s = math.nan, deque[float](maxlen=_SAMPLED)
        for number, (_, _, raw) in enumerate(rows):
            if not (data := bytes(getattr(self._bag.parsed(self._topic, raw), "data", b""))):
                continue
            # The codecs' own counters wrap round, and so can miss a long loss.
            step_s, latest_s = self._bag.stamp_s(raw) - latest_s, self._bag.stamp_s(raw)
            is_late = len(steps_s) > 3 and step_s > _LONG_LOSS_STEPS * sum(steps_s) / len(steps_s)
            steps_s += [abs(step_s)] if abs(step_s) > 0 else []
            if (self._context.name == "h264" and self._follows_loss(data)) or is_late:
                yield from self._decoded(None)
                self._context.flush_buffers()
            packet = av.Packet(data)
            packet.pts = number
            is_skipped = is_needed is not None and not is_needed[number]
            self._context.skip_frame = "NONKEY" if is_skipped else "DEFAULT"
            yield from self._decoded(packet)
        yield from self._decoded(None)

    def _decoded(self, packet: av.Packet | None) -> Iterator[av.VideoFrame]:
        try:
            frames = self._context.decode(packet)
        except av.FFmpegError:  # as for each frame of H.265 that needs a lost one
            frames = []
        width, height = self._context.width, self._context.height
        if width * height > MAX_FRAME_PIXELS:
            raise PictureError(f"{width}x{height}, over the {MAX_FRAME_PIXELS:,} pixels allowed")
        for frame in frames:
            if frame.is_corrupt:
                return self._context.flush_buffers()
            yield frame

    def _follows_loss(self, data: bytes) -> bool:
        """Whether H.264's count of reference frames, `frame_num`, has a gap. FFmpeg hides one."""
        for start in re.finditer(rb"\x00\x00\x01(?=(.{2,512}))", data, re.DOTALL):
            is_reference, kind = start[1][0] >= 32, start[1][0] & 31
            bits = _Bits(start[1][1:])
            if kind == _SPS:
                self._count_bits = _frame_num_bits(bits)
            elif kind in _SLICES:
                bits.skip_numbers(3)
                count, expected = bits.fixed(self._count_bits), self._count % 2**self._count_bits
                self._count = count + is_reference
                return kind != _IDR and count != expected
        return False


class _Bits:
    """Reads the bits of a NAL unit, and zeros past its end."""

    def __init__(self, payload: bytes) -> None:
        unescaped = payload.replace(b"\0\0\3", b"\0\0")
        self._bits = (byte >> shift & 1 for byte in unescaped for shift in range(7, -1, -1))

    def fixed(self, count: int) -> int:
        return sum(next(self._bits, 0) << shift for shift in reversed(range(count)))

    def number(self) -> int:
        """An unsigned Exp-Golomb code."""
        zeros = next((count for count in range(32) if self.fixed(1)), 0)
        return 2**zeros - 1 + self.fixed(zeros)

    def skip_numbers(self, count: int) -> None:
        for _ in range(count):
            self.number()


def _frame_num_bits(bits: _Bits) -> int:
    """The width of `frame_num`, from a sequence parameter set, as in H.264, 7.3.2.1."""
    profile = bits.fixed(24) >> 16
    bits.skip_numbers(1)
    if profile not in _PLAIN_PROFILES:
        is_444 = bits.number() == 3
        bits.fixed(is_444)
        bits.skip_numbers(2)
        has_scaling_lists = bits.fixed(2) & 1
        for size in [16] * 6 + [64] * (6 if is_444 else 2) if has_scaling_lists else ():
            scale = 8 * bits.fixed(1)
            for _ in range(size):
                code = bits.number() if scale else 0
                scale = (scale + ((code + 1) // 2 if code % 2 else -code // 2)) % 256
    return min(bits.number() + 4, 16)
