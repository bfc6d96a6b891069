"""A fleet over HTTP."""

import logging
import os
import socket
import threading
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, PlainTextResponse
from starlette.exceptions import HTTPException

from plannable.fleet.fleet import Fleet
from plannable.fleet.ledger import Conflict
from plannable.runtime.errors import PlannableError, require, require_positive
from plannable.service.access import Limits, Member, Refusal, read_members
from plannable.service.gate import Gate, error_response, is_loopback
from plannable.service.goals import Goals
from plannable.service.learning import POLICY, Learning, Metrics, status_page
from plannable.service.predictions import Predictions
from plannable.service.schemas import Failure


def make_app(fleet: Fleet, members: Mapping[str, Member] | None = None, limits: Limits | None = None) -> FastAPI:
    """With no `members` it answers only to loopback names, and anyone there may do anything."""
    limits, metrics = limits or Limits(), Metrics(fleet)
    app = FastAPI(title="plannable", redoc_url=None, responses={"4XX": {"model": Failure}, 503: {"model": Failure}})
    app.state.learning = learning = Learning(fleet, limits, metrics)
    app.include_router(Predictions(fleet, limits).router)
    app.include_router(Goals(fleet, limits).router)
    app.include_router(learning.router)
    app.add_middleware(Gate, members=members, limits=limits, metrics=metrics)
    for kind in (PlannableError, RequestValidationError, HTTPException, OSError):
        app.add_exception_handler(kind, _failure)

    @app.get("/health")
    async def health() -> dict[str, Any]:
        return {"status": "ok", "version": fleet.versions.current.number}

    @app.get("/metrics", response_class=PlainTextResponse)
    def prometheus() -> bytes:
        return metrics.text()

    @app.get("/", response_class=HTMLResponse)
    def status() -> HTMLResponse:
        return HTMLResponse(
            status_page(fleet, learning.model(), learning.priorities(8)), headers={"Content-Security-Policy": POLICY}
        )

    return app


async def _failure(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        return error_response(422, f"{'.'.join(map(str, first['loc'][:4]))}: {first['msg']}.")
    if isinstance(error, HTTPException):
        response = error_response(error.status_code, error.detail)
        response.headers.update(error.headers or {})
        return response
    if isinstance(error, OSError):
        logging.getLogger(__name__).error("%s", error)
        return error_response(503, "The server cannot use its disk. Its log has the cause.")
    return error_response(
        error.status if isinstance(error, Refusal) else 409 if isinstance(error, Conflict) else 422, str(error)
    )


def check_address(host: str, port: int, tokens: Path | None) -> None:
    require(0 <= port < 65536, f"--port must be 0 to 65535, but is {port}.")
    require(
        tokens or is_loopback(host),
        f"Other machines could reach {host}, so each contributor needs a token. Make them with "
        "`plannable token NAME --tokens FILE`, and pass --tokens FILE.",
    )


def serve(
    fleet: Fleet,
    host: str = "127.0.0.1",
    port: int = 8000,
    *,
    tokens: Path | None = None,
    update_after: int | None = None,
    limits: Limits | None = None,
    ready: Callable[[str], object] = lambda url: None,
) -> None:
    """Serve until interrupted. Port 0 takes a free one, and `ready` is told the address."""
    check_address(host, port, tokens)
    require_positive(update_after=update_after)
    app = make_app(fleet, read_members(tokens) if tokens else None, limits)
    stop = threading.Event()
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=2048
        )
    except OSError as error:
        raise PlannableError(f"Cannot listen on {host}:{port} ({error.strerror}). Choose another --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    is_small = not fleet.model.has_heavy_encoder and fleet.model.config.predictor.width < 256
    if is_small and "OMP_NUM_THREADS" not in os.environ:
        # A small model gains little from more, and their idle spinning starves the HTTP work.
        torch.set_num_threads(max(1, torch.get_num_threads() // 2))
    if update_after:
        threading.Thread(target=app.state.learning.update_when_due, args=(update_after, stop), daemon=True).start()
    with closing(listener):
        ready(f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}")
        settings = uvicorn.Config(
            app,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            ws="none",
            timeout_keep_alive=60,
            timeout_graceful_shutdown=5,
        )
        try:
            uvicorn.Server(settings).run([listener])
        finally:
            stop.set()
