"""The application: the API and the page's files, behind the guard."""

from collections.abc import Collection
from importlib import resources
from pathlib import PurePath

from fastapi import FastAPI, Request, Response
from starlette.types import ASGIApp

from halay._cluster.jupyter import Labs
from halay._console import api
from halay._console.guard import Guard
from halay._console.replies import explain_errors
from halay._console.work import Work
from halay._version import VERSION

# Not from the system's table, in which a wrong entry would make the browser refuse the scripts.
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}


def make_app(token: str, hosts: Collection[str], work: Work, labs: Labs) -> ASGIApp:
    app = FastAPI(
        title="Halay console",
        version=VERSION,
        openapi_url=f"{api.PREFIX}/openapi.json",
        docs_url=None,  # Both of these pages load their scripts from elsewhere.
        redoc_url=None,
        redirect_slashes=False,
    )
    app.include_router(api.make_router(work, labs))
    explain_errors(app)
    page = _read_page()

    async def serve_file(request: Request) -> Response:
        content, kind = page[request.scope["path"]]
        return Response(content, media_type=kind)

    for path in page:
        app.add_route(path, serve_file, include_in_schema=False)
    return Guard(app, token, hosts, page)


def _read_page() -> dict[str, tuple[bytes, str]]:
    """Once, so that the page fits the API even if Halay is upgraded while the console runs."""
    page = {
        f"/static/{file.name}": (file.read_bytes(), kind)
        for file in resources.files("halay._console").joinpath("static").iterdir()
        if (kind := _TYPES.get(PurePath(file.name).suffix))
    }
    page["/"] = page.pop("/static/index.html")
    return page
