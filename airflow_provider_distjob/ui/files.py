"""Serves the Job tab's static files. They contain no job data, so they need no login."""

from pathlib import Path

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route

_STATIC = Path(__file__).with_name("static")
_FILES = {path.relative_to(_STATIC).as_posix(): path for path in _STATIC.rglob("*") if path.is_file()}
_POLICY = "default-src 'none'; script-src 'self'; connect-src 'self'; style-src 'self'; img-src data:"


async def _serve(request: Request) -> Response:
    if path := _FILES.get(request.path_params["name"]):
        return FileResponse(path, headers={"Content-Security-Policy": _POLICY, "Cache-Control": "no-cache"})
    return Response(status_code=404)


application = Starlette(routes=[Route("/{name:path}", _serve)])
