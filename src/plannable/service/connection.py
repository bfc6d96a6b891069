"""JSON over a connection that stays open. A request that is safe to repeat is sent again if that has gone stale."""

import http.client
import json
import threading
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from plannable.runtime.errors import PlannableError, require
from plannable.service.wire import packed, unpack_object


class Unavailable(PlannableError):
    """The server is away or overloaded, so the same request may succeed later."""


class Connection:
    """Threads may share it: each has a socket of its own."""

    def __init__(self, url: str, token: str | None, timeout: float) -> None:
        self.url = url
        self._parts = urlsplit(url)
        self._timeout = timeout
        self._own = threading.local()
        require(
            self._parts.scheme in ("http", "https") and self._parts.hostname,
            f"'{url}' is no http:// or https:// address.",
        )
        self._headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {token.strip()}"} if token else {}
        )

    def __call__(self, method: str, path: str, content: dict[str, Any] | None = None) -> Any:
        body = None if content is None else json.dumps(content, default=_plain).encode()
        try:
            status, text = self._exchange(method, self._parts.path.rstrip("/") + path, body)
            answer = json.loads(text, object_hook=unpack_object)
        except (OSError, http.client.HTTPException, ValueError) as error:
            raise Unavailable(f"{self.url} does not answer as a plannable server ({error!r}).") from None
        if status >= 400:
            kind = Unavailable if status >= 500 or status in (408, 429) else PlannableError
            raise kind(answer["error"] if isinstance(answer, dict) and "error" in answer else f"HTTP {status}")
        return answer

    def _exchange(self, method: str, path: str, body: bytes | None) -> tuple[int, bytes]:
        if not hasattr(self._own, "link"):
            kind = http.client.HTTPSConnection if self._parts.scheme == "https" else http.client.HTTPConnection
            self._own.link = kind(self._parts.netloc, timeout=self._timeout)
        link = self._own.link
        was_open = link.sock is not None
        try:
            link.request(method, path, body, self._headers)
            response = link.getresponse()
            return response.status, response.read()
        except BaseException as error:
            link.close()
            if was_open and isinstance(error, ConnectionError) and path.split("/")[-1] != "rollback":
                return self._exchange(method, path, body)  # the server may have closed an idle connection
            raise


def _plain(value: Any) -> Any:
    array = np.asarray(value.cpu() if hasattr(value, "cpu") else value)
    return array.tolist() if array.dtype.kind in "UT" or not array.ndim else packed(array)
