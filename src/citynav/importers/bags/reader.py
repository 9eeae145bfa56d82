"""ROS 1 and ROS 2 bags as recordings, one for each drive.

Where the clocks or an odometry reset leave the robot's motion in doubt, the pictures decide.
"""

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import av
import numpy as np
from scipy.spatial.transform import Rotation

from citynav.city.cameras.looks import look_alike
from citynav.city.cameras.mounts import angles_of, tilt_of
from citynav.city.cameras.patches import Patch, Tilt, enough_px, patch_of
from citynav.city.cameras.pictures import WHOLE, Cover, PictureError, is_two_to_one
from citynav.city.geodesy import LocalFrame, bearing_deg, wrap_deg
from citynav.city.places import NAMING_TOPIC, checked_name
from citynav.city.view_sizes import DEFAULT_BAND, Band
from citynav.errors import CitynavError
from citynav.importers.assembly.motion import measure_motions
from citynav.importers.bags import poses
from citynav.importers.bags.drives import IMAGES, Bag, open_drives
from citynav.importers.bags.messages import frame_rgb, frame_size
from citynav.importers.bags.motion import Motion, offset, read_motions
from citynav.importers.bags.topics import Camera, choose_topics
from citynav.importers.bags.video import Video, image_of
from citynav.importers.source import Decode, NamedShot, Reading, Recording, Shot, Skipped

MAX_MESSAGES = 10_000_000
_TOPIC = re.compile(r"/*(.*?)(?:@(stamp|receipt))?", re.DOTALL)
_PAIR_S, _WINDOW_PAIRS = 0.5, 24  # of the frames that tell two clocks apart
_MOVING_M, _TURN_DEG, _NOISE_DEG = 0.5, 5.0, 3.0
_HARMLESS_M, _HARMLESS_DEG = 3.0, 10.0


@contextmanager
def open_bags(paths: Sequence[Path], how: Reading) -> Iterator[list[Recording]]:
    """A shot's name is `frame` and its number on its topic, after its camera's name in a rig."""
    asked = [found.groups("") for name in how.topic if (found := _TOPIC.fullmatch(name))]
    clock = max((each for _, each in asked), default="")
    with ExitStack() as opened:
        bags, recordings = open_drives(paths, opened), []
        with_pictures = [bag for bag in bags if bag.topics(*IMAGES)]
        known = {topic.lstrip("/") for bag in bags for topic in bag.kinds}
        for bag in bags:
            if with_pictures and bag not in with_pictures and bag.path not in paths:
                logging.getLogger(__name__).warning(f"left out {bag.path}, which has no camera")
                continue
            of_others = known - {topic.lstrip("/") for topic in bag.kinds}
            drive = _Drive(bag, {name for name, _ in asked} - of_others, how)
            recordings.append(drive.recording(clock))
        yield recordings


class _Drive:
    def __init__(self, bag: Bag, named: set[str], how: Reading) -> None:
        self._bag, self._named, self._topics = bag, named, choose_topics(bag, named, how)
        self._cameras = cameras = {each.topic: each for each in self._topics.cameras}
        self._first = next(iter(cameras))
        if (total := sum(bag.counts[topic] for topic in self._topics.names)) > MAX_MESSAGES:
            raise CitynavError(
                f"{bag.path} has {total:,} frames, fixes and turns, more than the"
                f" {MAX_MESSAGES:,} allowed"
            )
        if not cameras[self._first].is_sphere and len(bag.topics(*IMAGES)) > len(cameras):
            bag.warn(f"of its pictures, {' and '.join(cameras)} were taken; --topic chooses")
        self._videos = {topic: Video(bag, topic) for topic in cameras if cameras[topic].is_video}
        self._labels = {t: re.sub(r"\W+", "_", t).strip("_") * (len(cameras) > 1) for t in cameras}
        self._tilts: dict[str, Tilt] = {}  # of each frame, by the motion last asked about

    def recording(self, clock: str) -> Recording:
        """`clock` is "stamp" or "receipt" to settle what the clocks leave in doubt, or empty."""
        bag, position, skipped = self._bag, self._topics.position, Skipped()
        by_stamp, by_receipt, doubts = read_motions(bag, self._topics, self._videos, skipped)
        if doubts:
            doubt = offset(*next(iter(doubts.items())), position)
            if not (clock := clock or self._likelier_clock(by_stamp, by_receipt)):
                raise CitynavError(
                    f"{bag.path}: {doubt}, and the pictures do not show why: give --topic"
                    f" {position}@stamp for latency, or {position}@receipt for clocks that differ"
                )
            cause = "latency" if clock == "stamp" else "clocks that differ, and corrected"
            bag.warn(f"{doubt}: this was taken for {cause}")
        motion = by_receipt if clock == "receipt" else by_stamp
        shots = [shot for topic in self._cameras for shot in self._shots(topic, motion)]
        if unplaced := [shot.name for shot in shots if np.isnan(shot.lat_deg)]:
            skipped["frames with no fix near them in time"] = unplaced
        if len(unplaced) == len(shots):
            frames_s, places_s = motion.frames[self._first][:, 0], motion.places[:, 0]
            raise CitynavError(
                f"{bag.path}: no frame lies between fixes at most {poses.MOST_GAP_S:g} s apart;"
                f" {self._first} is stamped from {frames_s[0]:.0f} to {frames_s[-1]:.0f} s, and"
                f" {position} from {places_s[0]:.0f} to {places_s[-1]:.0f} s"
            )
        if motion.path:
            self._check_jumps(motion.path, motion.frames[self._first])
        shots = sorted((s for s in shots if not np.isnan(s.lat_deg)), key=lambda s: s.time_s)
        return Recording(bag.path, shots, self._decoders, skipped, self._places(shots, skipped))

    def _name(self, topic: str, number: float) -> str:
        return f"{self._labels[topic]}_frame{int(number):06d}".lstrip("_")

    def _shots(self, topic: str, motion: Motion) -> Iterator[Shot]:
        camera, label = self._cameras[topic], self._labels[topic]
        times_s, numbers = motion.frames[topic].T
        body_deg = motion.angles_at(times_s)
        if label and camera.mounting is None:  # only a lone camera is taken to face forward
            body_deg[:] = np.nan, 0, 0
        tilted = Rotation.from_euler("YX", body_deg[:, 1:], degrees=True)
        angles_deg = angles_of(tilted * camera.turn)
        headings_deg = (90 - body_deg[:, 0] - angles_deg[:, 0]) % 360
        rig = label, round(-float(angles_of(camera.turn)[0]), 6) % 360, camera.span_deg()
        is_dead_reckoned = bool(motion.path and motion.path.is_dead_reckoned)
        rows = np.c_[times_s, headings_deg, motion.places_at(times_s), motion.odometry_at(times_s)]
        for number, row, angles in zip(numbers, rows.tolist(), angles_deg, strict=True):
            time_s, heading_deg, lat, lng, error_m, *odometry = row
            name = self._name(topic, number)
            self._tilts[name] = tilt_of(angles)
            placed = name, self._bag.path.name, time_s, lat, lng, heading_deg
            body = tuple(odometry), camera.offset_m, is_dead_reckoned
            yield Shot(*placed, *rig, error_m, "", *body)

    def _decoders(self, names: Collection[str]) -> Iterator[tuple[str, Decode]]:
        wanted, numbers, bag = set(names), Counter[str](), self._bag
        for topic, video in self._videos.items():
            own = [n for n in video.numbers.tolist() if self._name(topic, n) in wanted]
            for number, frame in video.frames(own):
                name = self._name(topic, number)
                yield name, partial(_patch, bag, self._cameras[topic], frame, self._tilts[name])
        for topic, _, raw in bag.rows(self._cameras.keys() - self._videos.keys()):
            if (name := self._name(topic, numbers[topic])) in wanted:
                wanted.remove(name)
                yield name, partial(_patch, bag, self._cameras[topic], raw, self._tilts[name])
            if not wanted:
                return
            numbers[topic] += 1

    def _compared(self, pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The clockwise turns `[P]` between frames `[P, 2]`, or NaN, and if they look alike."""
        names = [[self._name(self._first, number) for number in pair] for pair in pairs]
        patches, pictures = {}, {}
        for name, decode in self._decoders({name for pair in names for name in pair}):
            with suppress(PictureError):
                rgb, seen, source = decode(DEFAULT_BAND)
                assert source
                patches[name], pictures[name] = Patch(rgb, seen), source.reduced().rgb
        turn_deg, is_alike = np.full(len(pairs), np.nan), np.zeros(len(pairs), bool)
        for row, (a, b) in enumerate(names):
            if a in patches and b in patches:
                turn_deg[row] = measure_motions([patches[a], patches[b]])[0, 0]
                is_alike[row] = look_alike(pictures[a], pictures[b])
        return turn_deg, is_alike

    def _likelier_clock(self, by_stamp: Motion, by_receipt: Motion) -> str:
        """The clock by which the robot turns when the pictures do; empty if they do not tell.

        If both clocks give nearly the same city, the stamps are believed.
        """
        times_s, numbers = by_stamp.frames[self._first].T
        rows = np.unique(times_s // _PAIR_S, return_index=True)[1]
        frame, places, bearings = LocalFrame(*by_stamp.places[0, 1:3]), [], []
        for motion in (by_receipt, by_stamp):
            shots = list(self._shots(self._first, motion))
            told = np.array([(s.lat_deg, s.lng_deg, s.heading_deg, s.odometry[2]) for s in shots])
            lat_deg, lng_deg, heading_deg, yaw_rad = told[rows].T
            places.append(xy_m := frame.to_xy_m(lat_deg, lng_deg))
            bearings.append([heading_deg, -np.degrees(yaw_rad), _course_deg(xy_m)])
        # By each clock, the turns of the heading, the odometry and the course: [2, 3, R - 1].
        told_deg = wrap_deg(np.diff(bearings))
        told_deg[:, np.isnan(told_deg).any(axis=0)] = np.nan
        # Only the windows in which the clocks differ most are decoded.
        differ_deg = _sway_deg(told_deg[0] - told_deg[1])
        worst = differ_deg.argsort()[:, -2:][np.sort(differ_deg)[:, -2:] > _NOISE_DEG]
        seen_deg = np.full(len(rows) - 1, np.nan)
        at = np.flatnonzero(np.isin(np.arange(len(seen_deg)) // _WINDOW_PAIRS, worst))
        seen_deg[at] = self._compared(numbers[np.c_[rows[at], rows[at + 1]]])[0]
        misfit_deg = _sway_deg(told_deg - seen_deg)
        wins = (2 * misfit_deg + _NOISE_DEG < misfit_deg[::-1]) & (_sway_deg(seen_deg) > _TURN_DEG)
        if wins[0].any() != wins[1].any():
            return "receipt" if wins[0].any() else "stamp"
        is_moved = np.hypot(*(places[0] - places[1]).T) > _HARMLESS_M
        is_turned = abs(wrap_deg(bearings[0][0] - bearings[1][0])) > _HARMLESS_DEG
        return "" if (is_moved | is_turned).mean() > 0.01 else "stamp"

    def _check_jumps(self, path: poses.Path, frames: np.ndarray) -> None:
        """Refuses a pose that is wrong on one side of a jump, unless the pictures vouch for it."""
        bag, topic = self._bag, self._topics.position
        blind_s = np.reshape(path.resets, (-1, 3))[:, :2]
        blind_s = blind_s[np.diff(blind_s)[:, 0] > poses.BLIND_S]
        around = frames[:, 0].searchsorted(blind_s + np.r_[1e-3, -1e-3]) - (1, 0)
        turn_deg, is_alike = self._compared(frames[around.clip(0, len(frames) - 1), 1])
        went_straight = (np.diff(blind_s)[:, 0] <= poses.MOST_GAP_S) & (abs(turn_deg) < _TURN_DEG)
        stood = is_alike & ~(abs(turn_deg) > _TURN_DEG)
        for start_s, end_s in blind_s[~(stood | went_straight)]:
            raise CitynavError(
                f"{bag.path}: {topic} was reset between {start_s:.1f} and {end_s:.1f} s, while the"
                " pictures moved on, so the rest of the drive cannot be placed: choose another"
                " position with --topic, or cut the bag there and give each part its --origin"
            )
        for time_s, _, length_m in path.corrections if topic.lstrip("/") not in self._named else ():
            if length_m > poses.MOST_CORRECTION_M:
                raise CitynavError(
                    f"{bag.path}: {topic} jumps by {length_m:.0f} m at {time_s:.1f} s, so it is"
                    " wrong before or after that: choose another position with --topic, cut the"
                    f" bag there, or keep the jump with --topic {topic}"
                )
        for jumps, what in (
            (path.resets, "was reset, and its path was carried on from where the robot had been"),
            (path.corrections, "jumps, which was taken for a correction of its place in the map"),
        ):
            if jumps:
                bag.warn(f"{topic} {what}: {len(jumps)} times, first at {jumps[0][1]:.1f} s")

    def _places(self, shots: list[Shot], skipped: Skipped) -> list[NamedShot]:
        """Gives each name to the last frame before it, or to the nearest frame among `shots`."""
        bag, label = self._bag, self._labels[self._first]
        naming = [t for t in bag.topics("std_msgs/String") if t.rpartition("/")[2] == NAMING_TOPIC]
        usable = np.sort([int(s.name.rpartition("frame")[2]) for s in shots if s.camera == label])
        places, number = [], -1
        for topic, received_ns, raw in bag.rows([self._first, *naming]) if naming else ():
            if topic == self._first:
                number += 1
            elif len(usable):
                shot = self._name(self._first, usable[abs(usable - number).argmin()])
                try:
                    name = checked_name(getattr(bag.parsed(topic, raw), "data", ""))
                    places.append(NamedShot(name, shot))
                except CitynavError:
                    skipped["names that no place can have"].append(f"at {received_ns / 1e9:.2f} s")
        return places


def _sway_deg(turns_deg: np.ndarray) -> np.ndarray:
    """In each window `[..., W]`, the standard deviation of a bearing that makes those turns."""
    starts = np.arange(_WINDOW_PAIRS, turns_deg.shape[-1], _WINDOW_PAIRS)
    bearings_deg = np.insert(np.nancumsum(wrap_deg(turns_deg), axis=-1), 0, 0, axis=-1)
    return np.stack([each.std(axis=-1) for each in np.split(bearings_deg, starts, -1)], axis=-1)


def _course_deg(xy_m: np.ndarray) -> np.ndarray:
    """The bearings `[N]` of a track `[N, 2]`. Where it stands, they turn evenly."""
    padded_m = np.pad(xy_m, ((1, 1), (0, 0)), "edge")
    chords_m = padded_m[2:] - padded_m[:-2]
    if not len(moving := np.flatnonzero(np.hypot(*chords_m.T) > _MOVING_M)):
        return np.full(len(xy_m), np.nan)
    bearings_deg = np.unwrap(bearing_deg(chords_m[moving]), period=360)
    return np.interp(np.arange(len(xy_m)), moving, bearings_deg)


def _patch(bag: Bag, camera: Camera, raw: bytes | av.VideoFrame, tilt: Tilt, band: Band) -> Patch:
    message = image_of(raw) if isinstance(raw, av.VideoFrame) else bag.parsed(camera.topic, raw)
    if message is None:
        raise PictureError("damaged messages")
    width, height = frame_size(message)
    if camera.lens and abs(width / height * camera.size[1] / camera.size[0] - 1) > 0.02:
        raise PictureError(f"{width}x{height} is not the shape of the camera's first frame")
    is_whole = is_two_to_one(width, height)
    if not (camera.lens or is_whole or width > 2 * height):
        raise PictureError(f"{width}x{height} is no panorama")
    optics = camera.lens or (WHOLE if is_whole else Cover.all_round(width, height))
    return patch_of(frame_rgb(message, enough_px(optics, band)[0]), optics, band, tilt)
