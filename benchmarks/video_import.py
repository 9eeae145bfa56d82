"""Time `citynav city import` on made-up 4K videos of a drive, of growing lengths.

Usage: python benchmarks/video_import.py [MINUTES ...]   (needs 0.6 GB in TMPDIR a minute)
"""

import sys
import tempfile
import time
from datetime import datetime, timedelta, timezone
from itertools import islice
from pathlib import Path

import av
import cv2
import numpy as np

from citynav.city.geodesy import LocalFrame
from citynav.evaluation.bench import run_measured
from citynav.machine import cores

WIDTH, HEIGHT, RATE_HZ, BIT_RATE = 3840, 2160, 30, 45_000_000
PIECE_S, SPEED_M_S = 2, 10.0
START = datetime(2026, 5, 1, 12, tzinfo=timezone.utc)


def write_piece(path: Path) -> None:
    """A texture that slides past, in H.264 with CABAC, B-frames and a key frame each second."""
    rng, frames = np.random.default_rng(0), PIECE_S * RATE_HZ
    coarse = rng.integers(16, 235, (HEIGHT // 8, WIDTH // 8), np.uint8)
    texture = cv2.resize(coarse, (WIDTH + 7 * frames, HEIGHT * 3 // 2))
    coding = f"keyint={RATE_HZ}:scenecut=0:bframes=2:b-adapt=0"
    with av.open(str(path), "w") as file:
        stream = file.add_stream("libx264", RATE_HZ, {"preset": "superfast", "x264-params": coding})
        stream.width, stream.height, stream.bit_rate = WIDTH, HEIGHT, BIT_RATE
        stream.thread_type = "FRAME"  # or each frame is cut into slices, as a camera's is not
        for n in range(frames):
            planes = np.ascontiguousarray(texture[:, 7 * n :][:, :WIDTH])
            file.mux(stream.encode(av.VideoFrame.from_ndarray(planes, "yuv420p")))
        file.mux(stream.encode())


def write_video(path: Path, piece: Path, seconds: int) -> None:
    with av.open(str(path), "w") as file:
        file.metadata["creation_time"] = START.isoformat()
        for start_s in range(0, seconds, PIECE_S):
            with av.open(str(piece)) as source:
                if not start_s:
                    stream = file.add_stream_from_template(source.streams.video[0])
                for packet in source.demux():
                    if packet.dts is not None:
                        ticks = int(start_s / packet.time_base)
                        packet.pts, packet.dts = packet.pts + ticks, packet.dts + ticks
                        packet.stream = stream
                        file.mux(packet)


def write_track(path: Path, seconds: int) -> None:
    """Straight to the north-east."""
    points, frame = [], LocalFrame(48.0, 2.0)
    for second in range(seconds + 1):
        lat_deg, lng_deg = frame.to_lat_lng(np.full(2, SPEED_M_S * second / 2**0.5))
        when = (START + timedelta(seconds=second)).isoformat()
        points.append(f'<trkpt lat="{lat_deg}" lon="{lng_deg}"><time>{when}</time></trkpt>')
    path.write_text(f"<gpx><trk><trkseg>{''.join(points)}</trkseg></trk></gpx>")


def decoder_hz(video: Path) -> float:
    """Frames a second when every one is decoded, on every core, and nothing is done with it."""
    with av.open(str(video)) as file:
        stream = file.streams.video[0]
        stream.thread_type, stream.thread_count = "AUTO", cores()
        start_s = time.monotonic()
        frames = sum(1 for _ in islice(file.decode(stream), 10 * RATE_HZ))
        return frames / (time.monotonic() - start_s)


def measure(video: Path, out: Path) -> tuple[float, float]:
    """Seconds, and the peak of private memory in MB."""
    command = [sys.executable, "-m", "citynav.cli", "city", "import", video, out]
    start_s = time.monotonic()
    _, peak_mb = run_measured([*command, "--field-of-view", "90"])
    return time.monotonic() - start_s, peak_mb


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        piece, video = Path(scratch, "piece.mp4"), Path(scratch, "drive.mp4")
        write_piece(piece)
        for run, minutes in enumerate(map(float, sys.argv[1:] or (1, 10))):
            playing_s = PIECE_S * max(1, round(60 * minutes / PIECE_S))
            write_video(video, piece, playing_s)
            write_track(video.with_suffix(".gpx"), playing_s)
            seconds, peak_mb = measure(video, Path(scratch, f"city{run}"))
            print(
                f"{playing_s} s of 4K at {video.stat().st_size * 8e-6 / playing_s:.0f} Mbit/s:"
                f" {seconds:.1f} s, {playing_s / seconds:.2f} times as fast as it plays,"
                f" {peak_mb:.0f} MB of private memory; the bare decoder gives"
                f" {decoder_hz(video):.0f} frames a second on {cores()} cores"
            )
