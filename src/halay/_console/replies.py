"""What the API answers with. Every error has the one shape, whoever has raised it."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from halay._cluster.errors import BadRequestError, ClusterError, NotFoundError, WrongStateError
from halay._console.work import StoppingError

_STATUSES = {BadRequestError: 400, NotFoundError: 404, WrongStateError: 409, StoppingError: 503}


@dataclasses.dataclass(frozen=True)
class Error:
    message: str
    field: str | None


@dataclasses.dataclass(frozen=True)
class Failure:
    error: Error


def reply(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """In ASCII, as a path need not be valid Unicode."""
    return Response(json.dumps(dataclasses.asdict(body)), status, headers, "application/json")


def failure(status: int, message: str, field: str | None = None, headers: Mapping[str, str] | None = None) -> Response:
    return reply(Failure(Error(message, field)), status, headers)


def explain_errors(app: FastAPI) -> None:
    @app.exception_handler(ClusterError)
    async def refused(_: Request, error: ClusterError) -> Response:
        return failure(_STATUSES.get(type(error), 500), error.text, getattr(error, "field", None))

    @app.exception_handler(RequestValidationError)
    async def malformed(_: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        field = next((part for part in first["loc"][1:] if isinstance(part, str)), None)
        if field is None:
            return failure(400, "The body must be a JSON object, sent with `Content-Type: application/json`.")
        return failure(400, f"{field[:80]}: {first['msg'].removeprefix('Value error, ')}.", field[:80])

    @app.exception_handler(HTTPException)
    async def unrouted(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.url.path[:200]}. /api/v1/openapi.json lists the calls."
        return failure(error.status_code, message, headers=error.headers)

    @app.exception_handler(Exception)
    async def crashed(_: Request, error: Exception) -> Response:
        return failure(500, f"The console has a bug ({error!r}). Its terminal shows the traceback: please report it.")
