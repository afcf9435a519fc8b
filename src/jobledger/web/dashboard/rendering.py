"""Builds links and renders templates. Text from jobs is always escaped."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any
from urllib.parse import quote, urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from jobledger.admin import JobRow
from jobledger.web.dashboard.filters import LABELS
from jobledger.web.dashboard.formats import FILTERS, escape_controls

HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def _is_retryable(job: JobRow) -> bool:
    is_stuck = (job.waiting_on or "").startswith(("held", "backoff"))
    return is_stuck or job.state in ("failed", "cancelled")


_templates = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    finalize=escape_controls,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.filters.update(FILTERS)
_templates.tests["retryable"] = _is_retryable
_templates.globals["filter_labels"] = LABELS


def prefix_of(request: Request) -> str:
    """The path at which the app is mounted."""
    return quote(request.scope.get("root_path", "").rstrip("/"))


def local_path(path: str) -> str:
    """The path, in a form that no browser takes for another site."""
    return "/" + quote(path.lstrip("/"), safe="/?&=%+")


def address(path: str, /, **query: Any) -> str:
    """Add a query to the path. A list repeats its name, and an empty value is left out."""
    given = {
        name: value.isoformat(" ") if isinstance(value, datetime) else value
        for name, value in query.items()
        if value not in (None, "", [])
    }
    return f"{path}{'?' if given else ''}{urlencode(given, doseq=True)}"


def render_pieces(request: Request, template: str, **context: Any) -> Iterator[str]:
    prefix = prefix_of(request)

    def link(path: str, /, **query: Any) -> str:
        return prefix + address(path, **query)

    path = quote(request.scope["path"]).removeprefix(prefix)
    here = f"{path}?{request.query_params}".rstrip("?")
    page = _templates.get_template(f"{template}.html")
    return page.generate(context, link=link, here=here, path=path)


def render(request: Request, template: str, status: int = 200, **context: Any) -> Response:
    return HTMLResponse("".join(render_pieces(request, template, **context)), status, HEADERS)
