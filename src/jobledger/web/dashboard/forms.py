"""Reading a posted form, and the redirect that follows it."""

from urllib.parse import parse_qsl

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from jobledger.web.dashboard.rendering import local_path, prefix_of

MAX_FORM_BYTES = 64 * 1024
# For a form that can carry a job's arguments, or the IDs of millions of jobs.
MAX_LARGE_FORM_BYTES = 32 * 1024 * 1024


async def read_form(request: Request, max_bytes: int = MAX_FORM_BYTES) -> dict[str, str]:
    """The fields of a form that one of our own pages posted."""
    if request.headers.get("sec-fetch-site", "same-origin") not in ("same-origin", "none"):
        raise HTTPException(403, "This form was sent from another site. Nothing was changed.")
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > max_bytes:
            raise HTTPException(413, f"A form is limited to {max_bytes:,} bytes.")
    # A browser sends each line break as CRLF. Drop the CR, which a page would show as an escape.
    fields = parse_qsl(body.decode(errors="replace"))
    return {name: text.replace("\r\n", "\n") for name, text in fields}


def redirect(request: Request, path: str) -> Response:
    """It names no scheme or host, so it is right behind any proxy."""
    return RedirectResponse(prefix_of(request) + local_path(path), 303)
