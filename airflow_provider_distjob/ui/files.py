"""Serves the tab's files. They hold no data, so they need no login."""

from __future__ import annotations

from importlib import metadata
from pathlib import Path

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route

_FILES = {
    **{path.name: path for path in Path(__file__).with_name("static").iterdir()},
    "plotly.js": Path(str(metadata.distribution("plotly").locate_file("plotly/package_data/plotly.min.js"))),
}
# Plotly sets styles inline.
_POLICY = "default-src 'none'; script-src 'self'; connect-src 'self'; style-src 'self' 'unsafe-inline'; img-src data:"


async def _serve(request: Request) -> Response:
    name = request.path_params["name"]
    if name not in _FILES:
        return Response(status_code=404)
    caching = "max-age=86400" if name == "plotly.js" else "no-cache"
    return FileResponse(_FILES[name], headers={"Content-Security-Policy": _POLICY, "Cache-Control": caching})


application = Starlette(routes=[Route("/{name}", _serve)])
