"""Open street photographs from a Panoramax server, through its STAC API.

The pictures in a box are one recording, whose tracks are Panoramax's sequences.
"""

import hashlib
import io
import json
import logging
import math
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urljoin

import numpy as np
import requests
import urllib3
from PIL import ImageOps
from requests.adapters import HTTPAdapter

from citynav.city.cameras.patches import Optics, Patch, Tilt, enough_px, lens_of, patch_of, span_deg
from citynav.city.cameras.pictures import WHOLE, Cover, PictureError, is_two_to_one, open_picture
from citynav.city.geodesy import LocalFrame, on_earth, wrap_deg
from citynav.city.view_sizes import Band
from citynav.compat import parse_iso_time
from citynav.errors import CitynavError, parsing
from citynav.files import cache_folder, replace_file, require_no_link
from citynav.importers import source
from citynav.importers.photos.tags import FILM_DIAGONAL_MM, number, one_line
from citynav.importers.source import Decode, Reading, Recording, Shot, Skipped
from citynav.progress import progress_bar

DEFAULT_SERVER = "https://api.panoramax.xyz/api"
MAX_SIDE_M = 20_000.0
MAX_REPLY_BYTES = 100_000_000
RETRIES, BACKOFF_S, MOST_RETRY_AFTER_S = 5, 1.0, 120
SILENCE_S, REPLY_S = 60.0, 600.0
PAGE_ITEMS, MAX_ITEMS, MAX_PAGES = 1_000, 200_000, 3_000
MAX_FAILURES = 5  # downloads in a row, after which it is the server that fails and not a picture

_CONNECTIONS = 8
_BUSY = (408, 429, *range(500, 600))
_LEAST_SIDE_DEG = 2e-5
_ROUNDING_DEG = 1e-4  # PostGIS compares boxes in single precision
_WIDTHS_PX = {"thumb": 500, "sd": 2048, "hd": math.inf}
_USUAL_SIZE_PX, _MAX_SIDE_PX, _PREVIEW_PX = (4000, 3000), 1_000_000, 256
_HEADING_TAGS = ("Xmp.GPano.PoseHeadingDegrees", "Xmp.Camera.Yaw")
_STEADY_DEG = 5.0
_NO_FIELD = "flat, with no field of view: give --field-of-view"

Item = dict[str, Any]


class Refused(PictureError):
    """Asking again would not help."""


class Unavailable(CitynavError):
    """The server or the network failed, each time that it was tried."""


def is_web_address(link: Any) -> bool:
    return isinstance(link, str) and link.lower().startswith(("http://", "https://"))


class Client(requests.Session):
    """For any number of threads."""

    def __init__(self) -> None:
        super().__init__()
        retry = urllib3.Retry(
            RETRIES,
            status_forcelist=_BUSY,
            backoff_factor=BACKOFF_S,
            retry_after_max=MOST_RETRY_AFTER_S,
            raise_on_status=False,
        )
        for scheme in ("http://", "https://"):
            self.mount(scheme, HTTPAdapter(max_retries=retry))
        self.headers["User-Agent"] = "citynav"
        self.max_redirects = 5
        self._connections = threading.Semaphore(_CONNECTIONS)

    def fetch(self, url: str, query: Mapping[str, str] | None = None) -> bytes:
        """The errors' messages are a few words, which do not name the address."""
        if not is_web_address(url):
            raise Refused("links that are not http or https")
        # urllib3 retries up to a reply's headers, and not a body that breaks off.
        for _ in range(RETRIES + 1):
            try:
                with (
                    self._connections,
                    self.get(url, params=query, stream=True, timeout=SILENCE_S) as reply,
                ):
                    return _body(reply)
            except CitynavError:
                raise
            except (ValueError, requests.TooManyRedirects) as error:
                raise Refused("links that cannot be followed") from error
            except requests.exceptions.SSLError as error:
                raise Unavailable("no trusted TLS connection") from error
            except requests.RequestException as error:
                raise Unavailable("no answer") from error
            except urllib3.exceptions.HTTPError:
                time.sleep(BACKOFF_S)
        raise Unavailable("replies that break off")


def _body(reply: requests.Response) -> bytes:
    if reply.status_code != 200:
        fault = Unavailable if reply.status_code in _BUSY else Refused
        raise fault(f"HTTP status {reply.status_code}")
    body, deadline = bytearray(), time.monotonic() + REPLY_S
    while chunk := reply.raw.read1(1 << 16, decode_content=True):
        body += chunk
        if len(body) > MAX_REPLY_BYTES:
            raise Refused(f"replies larger than the {MAX_REPLY_BYTES / 1e6:g} MB allowed")
        if time.monotonic() > deadline:
            raise Unavailable(f"replies that take over {REPLY_S:g} s")
    return bytes(body)


class Box(NamedTuple):
    """In degrees."""

    south: float
    west: float
    north: float
    east: float

    def quarters(self) -> list["Box"]:
        lat, lng = (self.south + self.north) / 2, (self.west + self.east) / 2
        return [
            Box(south, west, north, east)
            for south, north in ((self.south, lat), (lat, self.north))
            for west, east in ((self.west, lng), (lng, self.east))
        ]

    def is_far_from(self, item: Item) -> bool:
        with suppress(KeyError, TypeError, ValueError, OverflowError):
            lng, lat = item["geometry"]["coordinates"][:2]
            outside_deg = max(self.south - lat, lat - self.north, self.west - lng, lng - self.east)
            return bool(outside_deg > _ROUNDING_DEG)
        return False


def search(client: Client, server: str, whole: Box) -> Iterator[Item]:
    """Each item once. They all have an `id`, and nothing else of them is checked.

    Panoramax's own server gives those nearest the box's middle, up to a limit, and no link to any
    more. So a box whose reply is full is asked for again in quarters. Other STAC servers' `next`
    links are followed.
    """
    url, seen = f"{server}/search", set[str]()
    boxes = [whole]
    if whole.west > whole.east:
        boxes = [whole._replace(east=180.0), whole._replace(west=-180.0)]
    asks: list[tuple[Box, str | None]] = [(box, None) for box in boxes]
    followed = set()
    for _ in range(MAX_PAGES):
        box, link = asks.pop()
        items, more, matched = _page(client, url, box, link)
        if any(map(box.is_far_from, items)):
            raise CitynavError(f"{url} gives pictures outside the box that it is asked for")
        for item in items:
            if (name := str(item["id"])) not in seen:
                seen.add(name)
                yield item
        if max(len(seen), matched) > MAX_ITEMS:
            raise CitynavError(
                f"{server} has more than the {MAX_ITEMS:,} pictures allowed: give a smaller --bbox"
            )
        if more in followed:
            raise CitynavError(f"{url} gives pages that lead back to one another")
        if more and items:
            followed.add(more)
            asks.append((box, more))
        elif link is None and (len(items) >= PAGE_ITEMS or matched > len(items)):
            if max(box.north - box.south, box.east - box.west) > _LEAST_SIDE_DEG:
                asks += [(quarter, None) for quarter in box.quarters()]
            else:
                spot = f"{box.south:.5f},{box.west:.5f}"
                logging.getLogger(__name__).warning(f"{url} lists only some pictures at {spot}")
        if not asks:
            return
    raise CitynavError(f"{url} takes more than the {MAX_PAGES:,} pages allowed: shrink --bbox")


def _page(
    client: Client, url: str, box: Box, link: str | None
) -> tuple[list[Item], str | None, int]:
    """The items, the link to the next page, and how many match in all, or 0 if it is not told."""
    corners = ",".join(f"{side:.8f}" for side in (box.west, box.south, box.east, box.north))
    query = None if link else {"bbox": corners, "limit": str(PAGE_ITEMS)}
    advice = "--server is the address of the API, which usually ends in /api"
    try:
        reply = client.fetch(link or url, query)
    except Unavailable as error:
        raise CitynavError(f"{url}: {error}; check the network, or try again later") from error
    except Refused as error:
        raise CitynavError(f"{url}: {error}; {advice}") from error
    if not reply.lstrip().startswith(b"{"):
        raise CitynavError(f"{url} does not answer in JSON; {advice}")
    with parsing(f"the reply of {url}"):
        page = json.loads(reply)
        items = [{**item, "id": item["id"]} for item in page["features"]]
        links = [each["href"] for each in page.get("links") or [] if each.get("rel") == "next"]
        more = urljoin(link or url, links[0]) if links else None
        return items, more, int(page.get("numberMatched") or 0)


class Downloads:
    """Pictures, kept on the disk so that an import that stopped can resume."""

    def __init__(self, client: Client) -> None:
        self._client, self._folder = client, cache_folder() / "panoramax"
        self._failures, self._cause = 0, "no answer"

    def rgb(self, url: str, least_px: int) -> np.ndarray:
        """Upright, `[H, W, 3]`. A large JPEG is decoded smaller, down to `least_px` a side."""
        file = self._folder / hashlib.sha256(url.encode(errors="replace")).hexdigest()
        with suppress(PictureError, OSError):
            if file.is_file():
                return _decoded(file, least_px)
        require_no_link(self._folder)
        rgb = _decoded(io.BytesIO(data := self._fetched(url)), least_px)
        # Another import may be fetching the same picture, so the draft's name is not fixed.
        draft = file.with_name(f".{uuid.uuid4().hex}.draft")
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            replace_file(draft, data)
            draft.replace(file)
        except (OSError, CitynavError) as error:
            advice = "set CITYNAV_CACHE to a folder that can be written"
            raise CitynavError(f"{error}; {advice}") from error
        return rgb

    def _fetched(self, url: str) -> bytes:
        if self._failures < MAX_FAILURES:
            try:
                data, self._failures = self._client.fetch(url), 0
                return data
            except Unavailable as error:
                self._failures, self._cause = self._failures + 1, str(error)
        if self._failures < MAX_FAILURES:
            raise PictureError(f"not downloaded: {self._cause}")
        raise CitynavError(
            f"{MAX_FAILURES} downloads in a row failed, up to {url!r} ({self._cause}): the same"
            " command resumes with the pictures that are missing"
        )


def _decoded(file: Path | io.BytesIO, least_px: int) -> np.ndarray:
    with open_picture(file) as picture:
        picture.draft("RGB", (least_px, least_px))
        return np.asarray(ImageOps.exif_transpose(picture).convert("RGB"))


class View(NamedTuple):
    """A part of the sphere, or else a flat picture's field."""

    cover: Cover | None
    field_deg: float = 360.0
    line: Callable[[int, int], float] = lambda width, _: width  # the pixels that the field spans
    is_guessed: bool = False  # to be a sphere, from its shape alone

    def optics(self, width: int, height: int) -> Optics:
        return self.cover or lens_of(width, height, self.field_deg, self.line(width, height))


class Photo(NamedTuple):
    shot: Shot
    order: tuple[float, float, str]  # within its sequence
    view: View
    size_px: tuple[int, int]  # upright; a usual one if it is not told
    tilt: Tilt
    assets: list[tuple[float, str]]  # widths in pixels and addresses, from the smallest
    yaw_deg: float  # either its heading or its angle to the azimuth; 0 if it is not told
    is_yaw_heading: bool  # by this picture alone: the yaw repeats its azimuth or its heading tag

    def rgb(self, downloads: Downloads, size_px: tuple[int, int]) -> np.ndarray:
        """From the smallest asset that is at least so wide, or else from the largest."""
        fine = [url for width_px, url in self.assets if width_px >= size_px[0]]
        for url in fine[:-1]:
            with suppress(Refused):  # a server may not have made its smaller pictures yet
                return downloads.rgb(url, min(size_px))
        return downloads.rgb(self.assets[-1][1], min(size_px))

    def preview(self, downloads: Downloads) -> np.ndarray | None:
        with suppress(PictureError):
            return self.rgb(downloads, (2 * _PREVIEW_PX, _PREVIEW_PX))
        return None

    def decode(self, downloads: Downloads, band: Band) -> Patch:
        rgb = self.rgb(downloads, enough_px(self.view.optics(*self.size_px), band))
        return patch_of(rgb, self.view.optics(rgb.shape[1], rgb.shape[0]), band, self.tilt)


def is_panoramax(path: Path, has_bbox: bool) -> bool:
    return path == Path("panoramax") and (has_bbox or not path.exists())


@contextmanager
def open_panoramax(paths: Sequence[Path], how: Reading) -> Iterator[list[Recording]]:
    """A shot's name is its picture's id. Most pictures are fetched only when their jobs run."""
    if how.bbox is None:
        raise CitynavError("the source panoramax needs --bbox S,W,N,E")
    box, server = Box(*how.bbox), DEFAULT_SERVER if how.server is None else how.server
    width_deg = min(box.east - box.west + 360 * (box.west > box.east), 90)
    if LocalFrame(box.south, 0.0).to_xy_m(box.north, width_deg).max() > MAX_SIDE_M:
        raise CitynavError(f"--bbox may be at most {MAX_SIDE_M / 1000:g} km a side for panoramax")
    if not is_web_address(server):
        raise CitynavError(f"--server must begin with http:// or https://, and is {server!r}")
    server = server.rstrip("/").removesuffix("/search")
    photos, sequences, shots, skipped = {}, defaultdict(list), list[Shot](), Skipped()
    with Client() as client:
        for item in progress_bar(search(client, server, box), "searching", unit=" pictures"):
            try:
                photos[str(item["id"])] = photo_of(item, how.field_of_view)
            except PictureError as error:
                skipped[str(error)].append(str(item["id"]))
        for photo in sorted(photos.values(), key=lambda each: (each.shot.track, each.order)):
            sequences[photo.shot.track].append(photo)
        downloads = Downloads(client)
        for sequence in sequences.values():
            guessed = [photo for photo in sequence if photo.view.is_guessed]
            if source.have_open_seams(photo.preview(downloads) for photo in source.a_few(guessed)):
                skipped[_NO_FIELD] += [photo.shot.name for photo in guessed]
                sequence = [photo for photo in sequence if not photo.view.is_guessed]
            shots += _shots(sequence)
        if not shots:
            nothing = f"{server} has no usable picture in that --bbox, which is S,W,N,E"
            raise CitynavError("; ".join([nothing, *skipped.lines()]))

        def decoders(names: Collection[str]) -> Iterator[tuple[str, Decode]]:
            return ((name, partial(photos[name].decode, downloads)) for name in names)

        yield [Recording(paths[0], shots, decoders, skipped)]


def _shots(sequence: Sequence[Photo]) -> Iterator[Shot]:
    """A sequence's own order counts above its times, which are made never to run backwards.

    The server defines `pers:yaw` as an angle to the azimuth, but fills it from compass tags. A
    camera is fixed to its carrier, so a yaw that varies is a heading, and one that holds through a
    bend is not. On a straight street the pictures' own tags decide.
    """
    yawed = [photo for photo in sequence if photo.yaw_deg]
    is_heading = _varies([photo.yaw_deg for photo in yawed]) or (
        not _varies([photo.shot.heading_deg for photo in yawed])
        and 2 * sum(photo.is_yaw_heading for photo in yawed) > len(yawed)
    )
    times_s = accumulate((photo.shot.time_s for photo in sequence), max)
    for photo, time_s in zip(sequence, times_s, strict=True):
        shot, yaw_deg = photo.shot._replace(time_s=time_s), photo.yaw_deg
        if is_heading:
            yield shot._replace(heading_deg=yaw_deg or shot.heading_deg)
        else:
            yield shot._replace(heading_deg=(shot.heading_deg + yaw_deg) % 360, mount_deg=yaw_deg)


def _varies(angles_deg: list[float]) -> bool:
    return any(abs(wrap_deg(np.subtract(angles_deg, angles_deg[:1]))) > 2 * _STEADY_DEG)


def photo_of(item: Item, field_of_view_deg: float | None) -> Photo:
    """A `PictureError` says why the item cannot serve."""
    try:
        return _photo(item, field_of_view_deg)
    except PictureError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise PictureError("malformed items") from error


def _photo(item: Item, field_of_view_deg: float | None) -> Photo:
    told = item["properties"]
    lng_deg, lat_deg = map(float, item["geometry"]["coordinates"][:2])
    if not on_earth(lat_deg, lng_deg) or lat_deg == lng_deg == 0:
        raise PictureError("no position")
    camera, exif = told.get("pers:interior_orientation") or {}, told.get("exif") or {}
    view = _view(camera, exif, field_of_view_deg)
    width, height = map(int, camera.get("sensor_array_dimensions") or _USUAL_SIZE_PX)
    if not (0 < width <= _MAX_SIDE_PX and 0 < height <= _MAX_SIDE_PX):
        raise PictureError("malformed items")
    orientation = number(exif.get("Exif.Image.Orientation"), 1)
    size_px = (height, width) if orientation > 4 else (width, height)
    shot = Shot(
        str(item["id"]),
        str(item.get("collection") or item["id"]),
        source.posix_s(parse_iso_time(told["datetime"])),
        lat_deg,
        lng_deg,
        number(told.get("view:azimuth")) % 360,
        span_deg=span_deg(view.optics(*size_px)),
        error_m=abs(number(told.get("quality:horizontal_accuracy"))) or math.nan,
        credit=_credit(item),
    )
    rank = number(told.get("geovisio:rank_in_collection"), 0)
    tilt = Tilt(number(told.get("pers:pitch"), 0), number(told.get("pers:roll"), 0))
    # A sphere's thumbnail is only its middle, and no thumbnail has the tag that sets it upright.
    has_thumbnail = view.cover is None and bool(exif) and orientation == 1
    order = rank, shot.time_s, str(told.get("original_file:name"))
    yaw_deg = number(told.get("pers:yaw"), 0) % 360
    headings_deg = np.array([shot.heading_deg, *(number(exif.get(tag)) for tag in _HEADING_TAGS)])
    is_heading = any(abs(wrap_deg(headings_deg - yaw_deg)) <= _STEADY_DEG)
    links = {
        name: item["assets"][name].get("href") for name in _WIDTHS_PX if name in item["assets"]
    }
    assets = [
        (_WIDTHS_PX[name], link)
        for name, link in links.items()
        if is_web_address(link) and (has_thumbnail or name != "thumb")
    ]
    if not assets:
        raise PictureError("no http or https link to a picture")
    return Photo(shot, order, view, size_px, tilt, assets, yaw_deg, is_heading)


def _view(camera: dict[str, Any], exif: dict[str, Any], given_deg: float | None) -> View:
    field_deg, size = number(camera.get("field_of_view")), camera.get("sensor_array_dimensions")
    if field_deg == 360 and size and (margins := camera.get("visible_area")):
        left, top, right, bottom = (a / b for a, b in zip(margins, size * 2, strict=True))
        cover = Cover(left, top, 1 - left - right, 1 - top - bottom)
        if not (0 < cover.width <= 1 and 0 < cover.height <= 1 and abs(left) <= 1 >= abs(top)):
            raise PictureError("malformed items")
        return View(cover)
    if field_deg == 360:
        return View(WHOLE)
    if 10 <= field_deg < 360:
        return View(None, field_deg, max)
    if 5 <= (focal_mm := number(exif.get("Exif.Photo.FocalLengthIn35mmFilm"))) <= 200:
        return View(None, 2 * math.degrees(math.atan(FILM_DIAGONAL_MM / 2 / focal_mm)), math.hypot)
    if given_deg:
        return View(WHOLE if given_deg == 360 else None, given_deg)
    if size and is_two_to_one(*size):
        return View(WHOLE, is_guessed=True)
    raise PictureError(_NO_FIELD)


def _credit(item: Item) -> str:
    told = item["properties"]
    makers = [
        provider.get("name")
        for provider in item.get("providers") or []
        if "producer" in (provider.get("roles") or ["producer"])
    ]
    # An account's name and its photographs' artist are often one name in two spellings.
    names = {str(n).casefold(): str(n) for n in [told.get("geovisio:producer"), *makers] if n}
    links = [each.get("href") for each in item.get("links") or [] if each.get("rel") == "license"]
    licence = told.get("license")
    if links and licence in (None, "proprietary", "various", "other"):
        licence = links[0]
    maker = " and ".join(names.values()) or "an unnamed producer"
    return one_line(f"{maker}, {licence or 'no licence stated'}, via Panoramax")
