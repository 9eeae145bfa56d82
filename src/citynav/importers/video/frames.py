"""Decoding some of a video's frames, and as few of the others as its coding allows."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import dropwhile, groupby

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import Interpolation, VideoReformatter

from citynav.city.cameras.looks import is_twin_fisheye
from citynav.city.cameras.patches import Patch, enough_px, patch_of
from citynav.city.cameras.pictures import WHOLE, PictureError
from citynav.city.views.sizes import Band
from citynav.files import reading
from citynav.importers.source import Decode
from citynav.importers.video.clip import Clip, open_video
from citynav.importers.video.index import pts_of
from citynav.machine import cores

_LATE_S = 0.25  # a frame may stand in for one that the index put this much earlier
_MOST_THREADS = 8  # each holds frames of its own
_ACCURATE_RND, _FULL_CHR_H_INT = 0x40000, 0x2000  # FFmpeg's, which PyAV 17 does not name
# Without the last two flags, colours come out about two levels too dark.
_SCALING = Interpolation.AREA | _ACCURATE_RND | _FULL_CHR_H_INT


def decode_frames(clip: Clip, rows: Sequence[int]) -> Iterator[Decode]:
    """A job for each of those frames, whose rows ascend. A job holds its frame at full size."""
    with reading(clip.path), open_video(clip.path) as (container, stream):
        stream.thread_type, stream.thread_count = "AUTO", min(cores(), _MOST_THREADS)
        for after, group in groupby(rows, lambda row: np.searchsorted(clip.keys, row, "right")):
            wanted = deque(clip.pts[list(group)].tolist())
            key_pts = int(clip.pts[clip.keys[after - 1]])
            with suppress(av.InvalidDataError, av.EOFError, av.PermissionError):
                for frame in _from_key_frame(container, stream, key_pts, set(wanted)):
                    while wanted and frame.pts is not None and frame.pts >= wanted[0]:
                        is_late = (frame.pts - wanted.popleft()) * clip.tick_s > _LATE_S
                        is_lost = is_late or frame.is_corrupt
                        yield _damaged if is_lost else partial(_patch, clip, frame)
            yield from [_damaged] * len(wanted)


def _from_key_frame(
    container: InputContainer, stream: av.VideoStream, key_pts: int, wanted: set[int]
) -> Iterator[av.VideoFrame]:
    """The frames that are wanted, among those that they refer to, in the order of showing."""
    # A transport stream has no index, and a seek in it may land a little late.
    early = 90_000 if container.format.name == "mpegts" else 0
    container.seek(key_pts - early, stream=stream)
    packets = ((pts, p) for p in container.demux(stream) if (pts := pts_of(p)) is not None)
    decoder, last_pts = stream.codec_context, max(wanted)
    for pts, packet in dropwhile(lambda p: p[0] < key_pts or not p[1].is_keyframe, packets):
        if packet.is_corrupt:
            break
        packet.pts = pts
        decoder.skip_frame = "DEFAULT" if pts in wanted or packet.is_keyframe else "NONREF"
        yield from decoder.decode(packet)
        wanted.discard(pts)
        if not wanted or (packet.dts is not None and packet.dts > last_pts):
            break
    yield from decoder.decode(None)


def _patch(clip: Clip, frame: av.VideoFrame, band: Band) -> Patch:
    width, height = enough_px(clip.optics, band)
    if clip.quarter_turns % 2:
        width, height = height, width
    # A frame's own reformatter would be shared by the jobs that hold it.
    small = VideoReformatter().reformat(
        frame, width, height, "rgb24", interpolation=_SCALING, threads=1
    )
    upright = np.ascontiguousarray(np.rot90(small.to_ndarray(), clip.quarter_turns))
    if clip.optics == WHOLE and is_twin_fisheye(upright):
        raise PictureError("unstitched fisheye pictures")
    return patch_of(upright, clip.optics, band)


def _damaged(band: Band) -> Patch:
    raise PictureError("damaged frames")
