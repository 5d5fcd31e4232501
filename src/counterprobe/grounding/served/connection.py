"""HTTP to one server: its key, what is tried again, and what each failure means."""

import base64
import os
import posixpath
import random
import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

import httpx2
from pydantic_core import to_json

from counterprobe.errors import InputError, RunError, say
from counterprobe.report import shortened

KEY = "COUNTERPROBE_API_KEY"
TRIES = 8
FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 8.0
# Seconds to wait while nothing is answered, for a server that says it is loading or busy.
_LOADING, _BUSY = 600, {429: 120, 503: 45}
_PASSING = 408, 409, 425, 429
_RESUME = "Finished work is kept: repeat the command to resume."

_T = TypeVar("_T")


class Failure(Exception):
    """A request that got no answer. Without a response, its status is 0."""

    def __init__(self, status: int, text: str, wait: float = 0) -> None:
        super().__init__(f"HTTP {status}: {text}" if status else text)
        self.status, self.wait, said = status, wait, text.casefold()
        # llama.cpp answers 500 to an image that it has no encoder for.
        lasting = "insufficient_quota" in said or (status >= 500 and "not supported" in said)
        self.may_pass = not lasting and (status in (0, *_PASSING) or status >= 500)
        busy = max(_BUSY.get(status, 0), min(3 * wait, _LOADING))
        patience = _LOADING if re.search(r"\bloading", said) else busy
        self.patience = patience if self.may_pass else 0
        """How many seconds without any answer it is worth waiting."""


class Connection:
    def __init__(self, address: str) -> None:
        try:
            url = httpx2.URL(address.strip())
        except httpx2.InvalidURL:
            url = httpx2.URL()
        if url.scheme not in ("http", "https") or not url.host:
            raise InputError("--server must be a whole address, as in http://localhost:8000/v1.")
        key = os.environ.get(KEY, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise InputError(f"{KEY} holds characters that no key has. Set it again.")
        login = base64.b64encode(f"{url.username}:{url.password}".encode()).decode()
        secrets = [key, url.password, login if url.userinfo else "", *url.params.values()]
        self._secrets = sorted(filter(None, secrets), key=len, reverse=True)
        self._headers = {"Content-Type": "application/json"}
        if key or url.userinfo:
            self._headers["Authorization"] = f"Bearer {key}" if key else f"Basic {login}"
        path = url.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
        self._url = url.copy_with(userinfo=b"", path=path, fragment=None)
        self.address = str(self._url.copy_with(query=None))
        self._own, self._clients = threading.local(), list[httpx2.Client]()
        self._certificates = url.scheme == "https" and httpx2.create_ssl_context()
        self._answered, self._slowest, self._said_so = 0.0, 0.0, False
        self.closed = threading.Event()
        self.was_away = False
        """Whether the server may have been restarted since it first answered."""

    def close(self) -> None:
        self.closed.set()
        for client in self._clients:
            client.close()

    def hidden(self, text: str, shortest: int = 1) -> str:
        """A server may echo what it was sent."""
        for secret in self._secrets:
            text = text.replace(secret, "…") if len(secret) >= shortest else text
        return text

    def send(
        self,
        path: str,
        body: Any,
        parse: Callable[[bytes], _T],
        tries: int = TRIES,
        *,
        patient: bool = True,
    ) -> _T:
        """POST the body, or GET without one. What may pass is tried again, with back-off."""
        began, pause = time.monotonic(), FIRST_PAUSE
        while True:
            try:
                return self._once(path, body, parse, time.monotonic() - began)
            except Failure as failure:
                is_loading = failure.patience == _LOADING
                if self._answered and (is_loading or not failure.status):
                    self.was_away = True
                wait = max(pause * random.uniform(0.8, 1.2), failure.wait)
                pause = min(2 * pause, _LONGEST_PAUSE)
                idle = time.monotonic() + wait - max(began, self._answered)
                if is_loading or (patient and failure.patience):
                    if idle > failure.patience:
                        raise
                    if idle > 5 and not self._said_so:
                        self._said_so = True
                        say(f"Waiting for the server ({failure}).", aside=True)
                else:
                    # An address that has never answered is probably wrong.
                    tries -= 1 if failure.status or self._answered else 3
                is_late = time.monotonic() + wait - began > _LOADING
                is_hopeless = tries <= 0 or is_late or not failure.may_pass
                if is_hopeless or self.closed.wait(wait):
                    raise

    def explained(self, failure: Failure, hint: str = "") -> Exception:
        """For a failure that every request would have."""
        server = f"The server at {self.address}"
        if failure.status in (401, 403):
            sent = "the key or login" if "Authorization" in self._headers else "to work with no key"
            # Its own words may quote a part of the key.
            return InputError(f"{server} refuses {sent} (HTTP {failure.status}). Set {KEY}.")
        if 300 <= failure.status < 400:
            return InputError(
                f"{server} redirects elsewhere (HTTP {failure.status}), and images go only where "
                "you say. Give the final address as --server."
            )
        if not (failure.status or self._answered):
            return InputError(f"{server} cannot be reached ({failure}). Start it, or fix --server.")
        if failure.may_pass or self._answered:
            return RunError(f"{server} has stopped answering ({failure}). {_RESUME}")
        return InputError(f"{server} refuses a plain question about an image ({failure}). {hint}")

    def _once(self, path: str, body: Any, parse: Callable[[bytes], _T], spent: float) -> _T:
        if not hasattr(self._own, "client"):
            # One for each thread, since a shared pool slows down with many connections. A proxy
            # is used only under TLS, where it cannot see the images.
            self._own.client = httpx2.Client(
                headers=self._headers,
                follow_redirects=False,
                verify=self._certificates,
                trust_env=bool(self._certificates),
            )
            self._clients.append(self._own.client)
        url = self._url.copy_with(path=posixpath.normpath(f"{self._url.path}/{path}"))
        # A request that hangs is told from a slow one by how long the others took.
        longest = max(60, 10 * self._slowest, 2 * spent) if self._answered else _LOADING
        timeout, began = httpx2.Timeout(longest, connect=5), time.monotonic()
        try:
            method, content = ("GET", None) if body is None else ("POST", to_json(body))
            response = self._own.client.request(method, url, content=content, timeout=timeout)
        except httpx2.HTTPError as error:
            raise Failure(0, self.hidden(str(error) or type(error).__name__)) from None
        if response.is_success:
            with suppress(ValueError):
                found = parse(response.content)
                if body:
                    self._answered = time.monotonic()
                    self._slowest = max(self._slowest, self._answered - began)
                return found
        text = re.sub(r"base64,[\w+/=\\]*", "base64,…", self.hidden(response.text))
        text = shortened(" ".join(text.split()), 300)
        if response.is_success:
            # Gateways put errors under 200 too. A page of HTML means a wrong address.
            raise Failure(404 if text.startswith("<") and not self._answered else 502, text)
        raise Failure(response.status_code, text, _seconds(response.headers.get("Retry-After", "")))


def _seconds(retry_after: str) -> float:
    with suppress(ValueError):
        return float(retry_after)
    with suppress(ValueError):
        return max(parsedate_to_datetime(retry_after).timestamp() - time.time(), 0)
    return 0
