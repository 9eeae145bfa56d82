"""Asking a server, with retries and limits, for the items in a box and for their pictures."""

import hashlib
import io
import json
import logging
import threading
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urljoin

import numpy as np
import requests
import urllib3
from PIL import ImageOps
from requests.adapters import HTTPAdapter

from citynav.city.cameras.pictures import PictureError, open_picture
from citynav.errors import CitynavError, parsing
from citynav.files import cache_folder, require_no_link

MAX_REPLY_BYTES = 100_000_000
RETRIES, BACKOFF_S, MOST_RETRY_AFTER_S = 5, 1.0, 120
SILENCE_S, REPLY_S = 60.0, 600.0
PAGE_ITEMS, MAX_ITEMS, MAX_PAGES = 1_000, 200_000, 3_000
MAX_FAILURES = 5  # downloads in a row, after which it is the server that fails and not a picture

_CONNECTIONS = 8
_BUSY = (408, 429, *range(500, 600))
_LEAST_SIDE_DEG = 2e-5
_ROUNDING_DEG = 1e-4  # PostGIS compares boxes in single precision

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
            asks += [(quarter, None) for quarter in _smaller(box)]
        if not asks:
            return
    raise CitynavError(f"{url} takes more than the {MAX_PAGES:,} pages allowed: shrink --bbox")


def _smaller(box: Box) -> list[Box]:
    if max(box.north - box.south, box.east - box.west) > _LEAST_SIDE_DEG:
        return box.quarters()
    logging.getLogger(__name__).warning(
        f"more pictures lie at {box.south:.5f},{box.west:.5f} than the server lists at once;"
        " the rest are left out"
    )
    return []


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
        self._client, self._folder, self._failures = client, cache_folder() / "panoramax", 0

    def rgb(self, url: str, least_px: int) -> np.ndarray:
        """Upright, `[H, W, 3]`. A large JPEG is decoded smaller, down to `least_px` a side."""
        file = self._folder / hashlib.sha256(url.encode(errors="replace")).hexdigest()
        with suppress(PictureError, OSError):
            if file.is_file():
                return _decoded(file, least_px)
        require_no_link(self._folder)
        data = self._fetched(url)
        rgb = _decoded(io.BytesIO(data), least_px)
        self._keep(file, data)
        return rgb

    def _fetched(self, url: str) -> bytes:
        cause = "no answer"
        if self._failures < MAX_FAILURES:
            try:
                data = self._client.fetch(url)
            except Unavailable as error:
                self._failures, cause = self._failures + 1, str(error)
            else:
                self._failures = 0
                return data
        if self._failures < MAX_FAILURES:
            raise PictureError(f"not downloaded: {cause}")
        raise CitynavError(
            f"{MAX_FAILURES} downloads in a row failed, up to {url!r} ({cause}): the same command"
            " resumes with the pictures that are missing"
        )

    def _keep(self, file: Path, data: bytes) -> None:
        # Another import may be fetching the same picture, so the draft's name is not fixed.
        draft = file.with_name(f".{uuid.uuid4().hex}.draft")
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            try:
                with draft.open("xb") as opened:
                    opened.write(data)
                draft.replace(file)
            finally:
                draft.unlink(missing_ok=True)
        except OSError as error:
            raise CitynavError(
                f"{self._folder}: {error.strerror}; set CITYNAV_CACHE to a folder that can be"
                " written"
            ) from error


def _decoded(file: Path | io.BytesIO, least_px: int) -> np.ndarray:
    with open_picture(file) as picture:
        picture.draft("RGB", (least_px, least_px))
        return np.asarray(ImageOps.exif_transpose(picture).convert("RGB"))
