"""KernelBot's HTTP routes, with every failure sorted by whether the server can have acted on the request."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx
import yaml

from leaderboard.errors import BoardError
from leaderboard.terminal import plain_lines

DEFAULT_URL = "https://site--bot--dxfjds728w5v.code.run"
REGISTER = "`popcorn register discord` (or `github`)"


class Refused(BoardError):
    """The request had no effect: the server said no, or was never reached."""

    def __init__(self, message: str, wait_s: int | None = None) -> None:
        super().__init__(plain_lines(message))
        self.wait_s = wait_s  # set when a quota is the reason


class Unreachable(Refused):
    """No connection could be made."""


class NoAnswer(BoardError):
    """The request may or may not have taken effect."""

    exit_code = 1

    def __init__(self, message: str) -> None:
        super().__init__(plain_lines(message))


def read_login() -> str:
    """The secret id that popcorn-cli stores. No message quotes the file, since any line of it may be the id."""
    path = Path.home() / ".popcorn.yaml"
    try:
        settings = yaml.load(path.read_bytes(), yaml.BaseLoader)
    except OSError as error:
        raise BoardError(f"no popcorn login in {path} ({error.strerror}); get one with {REGISTER}") from None
    except yaml.YAMLError:
        raise BoardError(f"{path} is not valid YAML; get a new login with {REGISTER}") from None
    login = settings.get("cli_id") if isinstance(settings, dict) else None
    if not isinstance(login, str) or login in ("null", "~") or not re.fullmatch(r"[!-~]+", login):
        raise BoardError(f"{path} has no usable cli_id; get one with {REGISTER}")
    return login


class Client:
    def __init__(self, login: str | None = None) -> None:
        self.url = server_url()
        self._login = login

    def ranking(self, leaderboard: str, gpu: str, limit: int) -> Any:
        return self._call("GET", _route("submissions", leaderboard, gpu), params={"limit": limit})

    def submit(self, leaderboard: str, gpu: str, mode: str, name: str, text: str) -> int:
        """Queue a job, and return the submission's id."""
        reply = self._call("POST", _route("submission", leaderboard, gpu, mode), files={"file": (name, text.encode())})
        try:
            return int(reply["details"]["id"])
        except (KeyError, TypeError, ValueError):
            raise NoAnswer("the server's reply has no submission id") from None

    def submission(self, number: int) -> dict[str, Any]:
        reply = self._call("GET", _route("user", "submissions", str(number)))
        if not isinstance(reply, dict):
            raise NoAnswer("the server's reply is not a submission")
        return reply

    def find_submission(self, leaderboard: str, name: str) -> int | None:
        """The id of the user's recent submission of a file called `name`."""
        recent = self._call("GET", _route("user", "submissions"), params={"leaderboard": leaderboard, "limit": 100})
        try:
            return next((int(item["id"]) for item in recent if item["file_name"] == name), None)
        except (KeyError, TypeError, ValueError):
            raise NoAnswer("the server's reply is not a list of submissions") from None

    def events(self, leaderboard: str, gpu: str, mode: str, name: str, text: str) -> Iterator[tuple[str, Any]]:
        """Run a job over one connection, yielding server-sent events. Only this route returns a profile."""
        with self._response("POST", _route(leaderboard, gpu, mode), files={"file": (name, text.encode())}) as response:
            kind, data = "", []
            for line in response.iter_lines():
                field, _, value = line.partition(":")
                if field == "event":
                    kind = value.strip()
                elif field == "data":
                    data.append(value)
                elif not line and data:
                    payload = self._parse("\n".join(data))
                    if kind == "error":
                        raise _failure(payload.get("status_code", 500), payload)
                    yield kind, payload
                    kind, data = "", []

    def _call(self, method: str, route: str, **request: Any) -> Any:
        with self._response(method, route, **request) as response:
            return self._parse(response.read())

    @contextmanager
    def _response(self, method: str, route: str, **request: Any) -> Iterator[httpx.Response]:
        """Redirects are not followed, since they would take the login elsewhere."""
        headers = {"X-Popcorn-Cli-Id": self._login} if self._login else {}
        timeout = httpx.Timeout(90, connect=15)
        try:
            with httpx.stream(method, self.url + route, headers=headers, timeout=timeout, **request) as response:
                if not response.is_success:
                    try:
                        body = self._parse(response.read())
                    except NoAnswer:
                        body = response.reason_phrase
                    raise _failure(response.status_code, body)
                yield response
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.InvalidURL) as error:
            raise Unreachable(f"cannot reach {self.url}: {error}") from None
        except httpx.HTTPError as error:
            raise NoAnswer(f"the connection to {self.url} broke ({type(error).__name__})") from None

    def _parse(self, text: str | bytes) -> Any:
        try:
            return self._without_login(json.loads(text))
        except ValueError:
            raise NoAnswer(f"the reply of {self.url} is not JSON") from None

    def _without_login(self, value: Any) -> Any:
        """A server may quote the login back. It goes no further than here."""
        if isinstance(value, dict):
            return {key: self._without_login(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._without_login(item) for item in value]
        return value.replace(self._login, "[login]") if self._login and isinstance(value, str) else value


def server_url() -> str:
    url = os.environ.get("POPCORN_API_URL", DEFAULT_URL).strip().rstrip("/")
    if not re.match(r"https?://[^/]", url, re.IGNORECASE):
        raise BoardError(f"POPCORN_API_URL must start with http:// or https://, not {url!r}")
    return url


def _route(*parts: str) -> str:
    return "".join(f"/{quote(part, safe='')}" for part in parts)


def _failure(status: int, body: Any) -> BoardError:
    """KernelBot's status codes say little, so its own words are always shown."""
    keys = ("detail", "message", "raw_error")
    detail = "; ".join(str(body[key]) for key in keys if body.get(key)) if isinstance(body, dict) else str(body)
    if status >= 500:
        return NoAnswer(f"the server failed ({status}): {detail}")
    if status == 401:
        return Refused(f"the server does not know this login ({detail}); get a new one with `popcorn reregister`")
    wait = re.search(r"Try again in (\d+)s", detail)
    if wait or status == 429:
        return Refused(f"the hourly quota is used up: {detail}", wait_s=int(wait[1]) if wait else 60)
    if "deadline" in detail.lower():
        return Refused(f"this board is closed: {detail}\nChoose an open one with --leaderboard.")
    return Refused(f"the server refused ({status}): {detail}")
