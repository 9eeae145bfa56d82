"""Fetching from a server, with retries and limits."""

import threading
import time
from collections.abc import Mapping
from typing import Any

import requests
import urllib3
from requests.adapters import HTTPAdapter

from citynav.city.cameras.pictures import PictureError
from citynav.errors import CitynavError

MAX_REPLY_BYTES = 100_000_000
RETRIES, BACKOFF_S, MOST_RETRY_AFTER_S = 5, 1.0, 120
SILENCE_S, REPLY_S = 60.0, 600.0

_CONNECTIONS = 8
_BUSY = (408, 429, *range(500, 600))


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
