"""Listing every item in a box.

Panoramax's own server gives those nearest the box's middle, up to a limit, and no link to any
more. So a box whose reply is full is asked for again in quarters. Other STAC servers' `next` links
are followed.
"""

import json
import logging
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import urljoin

from citynav.errors import CitynavError, parsing
from citynav.importers.panoramax.client import Client, Refused, Unavailable

PAGE_ITEMS = 1_000
MAX_ITEMS, MAX_PAGES = 200_000, 3_000

_LEAST_SIDE_DEG = 2e-5
_ROUNDING_DEG = 1e-4  # PostGIS compares boxes in single precision

Item = dict[str, Any]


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
    """Each item once. They all have an `id`, and nothing else of them is checked."""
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
