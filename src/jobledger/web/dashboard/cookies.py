"""Signed cookies."""

from hashlib import sha256
from typing import Any

from itsdangerous import BadData, URLSafeTimedSerializer
from starlette.requests import Request
from starlette.responses import Response

from jobledger.web.dashboard.rendering import prefix_of
from jobledger.web.proxies import is_https


class SignedCookie:
    """JSON that the browser keeps for a while and cannot change. A new secret invalidates it."""

    def __init__(self, name: str, secret: str, seconds: int) -> None:
        self._name, self._seconds = name, seconds
        self._signer = URLSafeTimedSerializer(secret, name, signer_kwargs={"digest_method": sha256})

    def read(self, request: Request) -> Any:
        """Its value, or None if it is missing, changed or expired."""
        try:
            signed = request.cookies.get(self._name_for(request), "")
            return self._signer.loads(signed, max_age=self._seconds)
        except BadData:
            return None

    def write(self, request: Request, response: Response, value: Any) -> None:
        """None removes the cookie."""
        response.set_cookie(
            self._name_for(request),
            "" if value is None else self._signer.dumps(value),
            max_age=0 if value is None else self._seconds,
            path=prefix_of(request) or "/",
            secure=is_https(request),
            httponly=True,
            samesite="lax",
        )

    def _name_for(self, request: Request) -> str:
        # Browsers share cookies between ports, and send those of / to /ops too. Two servers must
        # not sign each other out.
        place = request.headers.get("host", "") + prefix_of(request)
        return f"{self._name}_{sha256(place.encode()).hexdigest()[:8]}"
