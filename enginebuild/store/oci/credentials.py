"""A registry's credentials, from Docker's config.json and the credential helpers that it names."""

import base64
import json
import os
import subprocess
from pathlib import Path
from typing import NamedTuple

from enginebuild.errors import Unavailable
from enginebuild.store.oci.reference import DOCKER_HUB

_DOCKER_HUB_KEY = "https://index.docker.io/v1/"
_HELPER_SECONDS = 120
_TOKEN_USER = "<token>"
"""The user's name by which a helper says that its secret is an identity token."""


class Credentials(NamedTuple):
    """What `docker login` stored for one registry."""

    user: str
    secret: str

    @property
    def is_identity_token(self) -> bool:
        """Whether the secret is an OAuth refresh token, as Azure's is, and not a password."""
        return self.user == _TOKEN_USER

    @property
    def basic(self) -> str:
        """The value of an Authorization header."""
        return "Basic " + base64.b64encode(f"{self.user}:{self.secret}".encode()).decode()


def config_path() -> Path:
    return Path(os.path.expanduser(os.environ.get("DOCKER_CONFIG") or "~/.docker"), "config.json")


def find(host: str) -> Credentials | None:
    """Raises Unavailable if the config or its helper is broken."""
    path = config_path()
    key = _DOCKER_HUB_KEY if host == DOCKER_HUB else host
    try:
        config = json.loads(path.read_bytes().strip() or b"{}")
        helpers = config.get("credHelpers") or {}
        helper = helpers.get(key, helpers.get(host, config.get("credsStore")))
        entries = [entry for name, entry in (config.get("auths") or {}).items() if _host_of(name) == host]
        stored = next(filter(None, map(_from_entry, entries)), None)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise Unavailable(f"can't read Docker's config {path}: {error.strerror}") from None
    except (ValueError, AttributeError, TypeError) as error:
        raise Unavailable(f"Docker's config {path} is damaged: {error}") from None
    from_helper = _from_helper(f"docker-credential-{helper}", key) if helper else None
    return from_helper or stored


def _host_of(key: str) -> str:
    """A key of `auths` may be a URL."""
    host = key.rpartition("://")[2].partition("/")[0]
    return DOCKER_HUB if host == f"index.{DOCKER_HUB}" else host


def _from_entry(entry: dict[str, str]) -> Credentials | None:
    if entry.get("identitytoken"):
        return Credentials(_TOKEN_USER, entry["identitytoken"])
    if entry.get("auth"):
        user, _, password = base64.b64decode(entry["auth"]).decode().partition(":")
        return Credentials(user, password.rstrip("\r\n"))  # as `echo user:password | base64` leaves it
    if entry.get("username"):
        return Credentials(entry["username"], entry.get("password", ""))
    return None


def _from_helper(program: str, key: str) -> Credentials | None:
    named = f"{program}, which {config_path()} names,"
    try:
        done = subprocess.run([program, "get"], input=key, capture_output=True, text=True, timeout=_HELPER_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Unavailable(f"{named} can't be run: {getattr(error, 'strerror', None) or 'it timed out'}") from None
    if done.returncode and "credentials not found" in done.stdout:  # the protocol's words for "none"
        return None
    if done.returncode:
        raise Unavailable(f"{named} failed: {(done.stderr or done.stdout).strip()}")
    try:
        answer = json.loads(done.stdout)
        return Credentials(answer["Username"], answer["Secret"]) if answer["Secret"] else None
    except (ValueError, KeyError, TypeError):
        raise Unavailable(f"{named} did not answer with credentials") from None
