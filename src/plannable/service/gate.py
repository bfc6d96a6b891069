"""What every request passes before any route sees it: its origin, its token, its size and the server's load."""

import asyncio
import base64
import ipaddress
import logging
import time
from collections.abc import Callable, Mapping
from urllib.parse import urlsplit

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from plannable.runtime.errors import is_out_of_memory
from plannable.service.access import Limits, Member, Refusal, at_most, digest, overloaded
from plannable.service.learning import Metrics

OPEN_PATHS = ("/health", "/docs", "/openapi.json")
BODY_SECONDS = 30.0
SMALL_BODY = 64 << 10  # bytes. A plan's request is smaller, and is admitted however many large ones are arriving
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

        def count(received: int) -> None:
            """Only bytes that have arrived count, so that a stalled upload keeps nobody else out."""
            nonlocal size
            size, self._bytes = size + received, self._bytes + received
            at_most(size, self._limits.body_bytes, "bytes")
            if self._bytes > self._limits.queued_bytes and size > SMALL_BODY:
                raise overloaded()

        is_working = False
        try:
            headers = {name: value.decode("latin-1") for name, value in scope["headers"]}
            self._check_origin(headers)
            scope["member"] = None if scope["path"] in OPEN_PATHS else self._member(headers.get(b"authorization", ""))
            has_body = scope["method"] == "POST" and scope["member"]
            if has_body:
                at_most(int(headers.get(b"content-length", 0)), self._limits.body_bytes, "bytes")
            messages = [await self._body(receive, count)] if has_body else [{"type": "http.request"}]
            if has_body and self._requests >= self._limits.queue:
                raise overloaded()
            self._requests, is_working = self._requests + 1, True

            async def receiving() -> Message:
                return messages.pop() if messages else await receive()

            await self._app(scope, receiving, sending)
        except Refusal as refusal:
            await error_response(refusal.status, str(refusal))(scope, receive, sending)
        except Exception as error:
            logging.getLogger(__name__).exception("A request failed")
            if not status and is_out_of_memory(error):
                await error_response(503, "The server is out of memory. Send less at once.")(scope, receive, sending)
            elif not status:
                await error_response(500, "The server failed. Its log has the cause.")(scope, receive, sending)
        finally:
            self._requests, self._bytes = self._requests - is_working, self._bytes - size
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

    async def _body(self, receive: Receive, count: Callable[[int], None]) -> Message:
        body, more = bytearray(), True
        try:
            async with asyncio.timeout(BODY_SECONDS):
                while more:
                    message = await receive()
                    count(len(piece := message.get("body", b"")))
                    body += piece
                    more = message.get("more_body", False)
        except TimeoutError:
            raise Refusal(408, f"The body did not arrive within {BODY_SECONDS:.0f} s.") from None
        # Parsed, each item takes far more memory and time than its bytes do.
        at_most(body.count(b",") + body.count(b"["), MOST_ITEMS, "JSON items, where packed arrays would do")
        at_most(body.count(b":"), MOST_KEYS, "JSON keys")
        return {"type": "http.request", "body": bytes(body)}
