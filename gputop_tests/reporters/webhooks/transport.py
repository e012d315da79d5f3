"""One attempt to reach a receiver. Failures are put in our own words, since a library's may quote the URL."""

from __future__ import annotations

import contextlib
import http.client
import json
import os
import re
import socket
import ssl
import urllib.error
import urllib.request
from typing import Any

from gputop_tests import __version__
from gputop_tests.reporters.webhooks.address import Address
from gputop_tests.reporters.webhooks.request import Failure, Request

TIMEOUT_S = 10.0
MAX_REPLY_BYTES = 4096
MAX_RETRY_AFTER_S = 300.0


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Following one would turn the POST into a GET that succeeds and delivers nothing."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


def knock(address: Address) -> Failure | None:
    """Connect and send nothing, to learn of a dead receiver before an alert depends on it."""
    if _proxies(address):
        return None
    try:
        socket.create_connection((address.host, address.port), TIMEOUT_S).close()
    except OSError as error:
        return _failure(error)
    return None


def post(address: Address, request: Request) -> Failure | None:
    headers = {"User-Agent": f"gputop-tests/{__version__}", "Content-Type": "application/json", **request.headers}
    if address.authorization:
        headers["Authorization"] = address.authorization
    try:
        opener = urllib.request.build_opener(_NoRedirects, urllib.request.ProxyHandler(_proxies(address)))
        opener.open(urllib.request.Request(address.url, request.body, headers), timeout=TIMEOUT_S).close()
    except urllib.error.HTTPError as reply:
        with reply:
            why = f"it answered HTTP {reply.code} {http.client.responses.get(reply.code, '')}".strip()
            passing = reply.code in (408, 425, 429) or reply.code >= 500
            return Failure(why, passing, _retry_after_s(reply) if passing else None)
    except urllib.error.URLError as error:
        return _failure(error.reason)
    except (OSError, ValueError, http.client.HTTPException) as error:
        return _failure(error)
    return None


def _proxies(address: Address) -> dict[str, str]:
    """The proxy that the environment names for this address. No proxy can reach our own loopback."""
    scheme = address.url.partition(":")[0]
    proxy = urllib.request.getproxies().get(scheme)
    local = re.fullmatch(r"localhost|::1|127(\.\d+){3}", address.host)
    return {scheme: proxy} if proxy and not local and not urllib.request.proxy_bypass(address.host) else {}


def _failure(error: object) -> Failure:
    if isinstance(error, ssl.SSLCertVerificationError):
        return Failure("its TLS certificate is not trusted (SSL_CERT_FILE can name your own authority)", passing=False)
    if isinstance(error, ssl.SSLError):
        return Failure("the TLS handshake failed")
    if isinstance(error, socket.gaierror):
        return Failure("its host name does not resolve")
    if isinstance(error, TimeoutError):
        return Failure("it did not answer in time")
    if isinstance(error, OSError) and error.errno:
        return Failure(os.strerror(error.errno).lower())
    return Failure("it gave no HTTP answer")


def _retry_after_s(reply: urllib.error.HTTPError) -> float | None:
    """Slack says it in a header, Discord in the body."""
    with contextlib.suppress(OSError, ValueError, TypeError, LookupError, RecursionError, http.client.HTTPException):
        seconds = float(reply.headers.get("Retry-After") or str(json.loads(reply.read(MAX_REPLY_BYTES))["retry_after"]))
        if seconds >= 0:
            return min(seconds, MAX_RETRY_AFTER_S)
    return None
