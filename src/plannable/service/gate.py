"""What every request passes before any route sees it: its origin, its token, its size and the server's load."""

import asyncio
import base64
import ipaddress
import logging
import time
from collections.abc import Mapping
from urllib.parse import urlsplit

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from plannable.service.limits import Limits, Refusal, at_most, overloaded
from plannable.service.metrics import Metrics
from plannable.service.tokens import Member, digest

OPEN_PATHS = ("/health", "/docs", "/openapi.json")
BODY_SECONDS = 30.0
MOST_ITEMS, MOST_KEYS = 1_500_000, 40_000
HEADERS = {401: {"WWW-Authenticate": 'Basic realm="plannable"'}, 503: {"Retry-After": "1"}}


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def error_response(status: int, message: str) -> JSONResponse:
    return JSONResponse({"error": message[:2000].encode(errors="replace").decode()}, status, HEADERS.get(status))


class Gate:
    def __init__(self, app: ASGIApp, members: Mapping[str, Member] | None, limits: Limits, metrics: Metrics) -> None:
        self._app, self._members, self._limits, self._metrics = app, members, limits, metrics
        self._requests = self._bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        began, status, size = time.perf_counter(), 0, 0

        async def sending(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        self._requests += 1
        try:
            headers = {name: value.decode("latin-1") for name, value in scope["headers"]}
            self._check_origin(headers)
            scope["member"] = None if scope["path"] in OPEN_PATHS else self._member(headers.get(b"authorization", ""))
            size = self._admitted(headers) if scope["method"] == "POST" and scope["member"] else 0
            self._bytes += size
            messages = [await self._body(receive)] if size else [{"type": "http.request"}]

            async def receiving() -> Message:
                return messages.pop() if messages else await receive()

            await self._app(scope, receiving, sending)
        except Refusal as refusal:
            await error_response(refusal.status, str(refusal))(scope, receive, sending)
        except Exception:
            logging.getLogger(__name__).exception("A request failed")
            if not status:
                await error_response(500, "The server failed. Its log has the cause.")(scope, receive, sending)
        finally:
            self._requests, self._bytes = self._requests - 1, self._bytes - size
            self._metrics.count(getattr(scope.get("route"), "path", "other"), status, time.perf_counter() - began)

    def _check_origin(self, headers: Mapping[bytes, str]) -> None:
        """A page in a browser on this machine can reach loopback, directly or by rebinding its own name."""
        host, origin = headers.get(b"host", ""), headers.get(b"origin")
        try:
            is_foreign = self._members is None and not is_loopback(urlsplit(f"//{host}").hostname)
            is_foreign |= origin is not None and urlsplit(origin).netloc != host
        except ValueError:
            is_foreign = True
        if is_foreign:
            raise Refusal(403, "The request's Host or Origin is not this server's.")

    def _member(self, authorization: str) -> Member:
        """A browser gives the token as the password."""
        if self._members is None:
            return Member(None, True)
        scheme, _, token = authorization.partition(" ")
        try:
            token = base64.b64decode(token).decode().partition(":")[2] if scheme.lower() == "basic" else token
        except ValueError:
            token = ""
        if (member := self._members.get(digest(token))) is None:
            raise Refusal(401, "This server needs a contributor's token: Authorization: Bearer TOKEN.")
        return member

    def _admitted(self, headers: Mapping[bytes, str]) -> int:
        """The bytes to set aside for the body. One of unknown length counts as the largest."""
        size = self._limits.body_bytes if b"transfer-encoding" in headers else int(headers.get(b"content-length", 0))
        at_most(size, self._limits.body_bytes, "bytes")
        if self._requests > self._limits.queue or self._bytes + size > self._limits.queued_bytes:
            raise overloaded()
        return size

    async def _body(self, receive: Receive) -> Message:
        body, more = bytearray(), True
        try:
            async with asyncio.timeout(BODY_SECONDS):
                while more:
                    message = await receive()
                    body += message.get("body", b"")
                    at_most(len(body), self._limits.body_bytes, "bytes")
                    more = message.get("more_body", False)
        except TimeoutError:
            raise Refusal(408, f"The body did not arrive within {BODY_SECONDS:.0f} s.") from None
        # Parsed, each item takes far more memory and time than its bytes do.
        at_most(body.count(b",") + body.count(b"["), MOST_ITEMS, "JSON items, where packed arrays would do")
        at_most(body.count(b":"), MOST_KEYS, "JSON keys")
        return {"type": "http.request", "body": bytes(body)}
