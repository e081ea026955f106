"""Guards the dashboard with a token, because every user of a login node can reach a port on loopback."""

import hmac
import secrets
from collections.abc import Callable, Iterable
from typing import Any
from urllib.parse import parse_qs
from wsgiref.types import StartResponse, WSGIApplication

_REFUSAL = b"This dashboard needs its token. Open the address that `autotune dashboard` printed.\n"


def new_token() -> str:
    return secrets.token_hex(24)


def requiring_token(app: WSGIApplication, token: str) -> WSGIApplication:
    """Wraps the app so that a request needs the token in its URL, or the cookie that such a request sets."""
    # A browser shares cookies among a host's ports, so each dashboard needs a name of its own.
    cookie = f"autotune-{secrets.token_hex(4)}"

    def matches(offered: Iterable[str]) -> bool:
        return any(hmac.compare_digest(one.encode(), token.encode()) for one in offered)

    def guarded(environ: dict[str, Any], start_response: StartResponse) -> Iterable[bytes]:
        added = [("Referrer-Policy", "no-referrer")]
        if matches(parse_qs(environ.get("QUERY_STRING", "")).get("token", ())):
            added.append(("Set-Cookie", f"{cookie}={token}; Path=/; HttpOnly; SameSite=Lax"))
        elif not matches(_cookie_values(environ, cookie)):
            start_response("403 Forbidden", [("Content-Type", "text/plain; charset=utf-8")])
            return [_REFUSAL]

        def start(status: str, headers: list[tuple[str, str]], *rest: Any) -> Callable[[bytes], object]:
            return start_response(status, [*headers, *added], *rest)

        return app(environ, start)

    return guarded


def _cookie_values(environ: dict[str, Any], name: str) -> list[str]:
    """`http.cookies` drops the whole header if another program on this host has set an unusual cookie."""
    pairs = (pair.strip().partition("=") for pair in environ.get("HTTP_COOKIE", "").split(";"))
    return [value for key, _, value in pairs if key == name]
