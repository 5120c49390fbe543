"""The name of an image: `oci://HOST/REPOSITORY:TAG`, or with `@sha256:DIGEST`."""

import ipaddress
import re
from typing import NamedTuple

from enginebuild.common import urls

SCHEME = "oci://"
DOCKER_HUB = "docker.io"

_HOST = r"([a-zA-Z0-9]([a-zA-Z0-9.-]*[a-zA-Z0-9])?|\[[0-9a-fA-F:]+\])(:[0-9]{1,5})?"
_COMPONENT = r"[a-z0-9]+((\.|_|__|-+)[a-z0-9]+)*"
_TAG = r"[a-zA-Z0-9_][a-zA-Z0-9_.-]{0,127}"
DIGEST = r"sha256:[0-9a-f]{64}"


class Reference(NamedTuple):
    """Where an image is. It has a tag, a digest, or both."""

    host: str
    """With its port, if it has one."""
    repository: str
    tag: str | None
    digest: str | None

    @property
    def version(self) -> str:
        """What to ask the registry for. As in Docker, a digest outranks a tag."""
        return self.digest or self.tag or "latest"

    @property
    def name(self) -> str:
        """As Docker and Kubernetes spell it."""
        tag = f":{self.tag}" if self.tag else ""
        digest = f"@{self.digest}" if self.digest else ""
        return f"{self.host}/{self.repository}{tag}{digest}"

    @property
    def is_on_loopback(self) -> bool:
        hostname = re.sub(r":[0-9]+$", "", self.host).strip("[]")
        try:
            return ipaddress.ip_address(hostname).is_loopback
        except ValueError:
            return hostname == "localhost"


def parse(url: str) -> Reference:
    """Raises ValueError, whose message does not repeat the URL: it may hold a password."""
    if not url.startswith(SCHEME):
        raise ValueError(f"an image is named {SCHEME}HOST/REPOSITORY:TAG")
    host, _, path = url.removeprefix(SCHEME).partition("/")
    path, at, digest = path.removesuffix("/").partition("@")
    repository, colon, tag = path.partition(":")
    if "@" in host or (at and "/" in digest):
        raise ValueError("credentials come from Docker's config, and not from the URL: run `docker login`")
    if not re.fullmatch(_HOST, host) or not repository:
        raise ValueError(f"an image is named {SCHEME}HOST/REPOSITORY:TAG")
    if (port := re.search(r":([0-9]+)$", host)) and int(port[1]) > 0xFFFF:
        raise ValueError("a port is at most 65535")
    if not re.fullmatch(f"{_COMPONENT}(/{_COMPONENT})*", repository):
        raise ValueError("a repository's name has only lower-case letters and digits, with . _ - or / between them")
    if colon and not re.fullmatch(_TAG, tag):
        raise ValueError("a tag has 1 to 128 letters, digits and _ . -, and starts with neither . nor -")
    if at and not re.fullmatch(DIGEST, digest):
        raise ValueError("a digest is sha256: and 64 hexadecimal digits")
    if host in (DOCKER_HUB, f"index.{DOCKER_HUB}", f"registry-1.{DOCKER_HUB}"):
        host = DOCKER_HUB
        repository = repository if "/" in repository else f"library/{repository}"
    return Reference(host, repository, tag or (None if digest else "latest"), digest or None)


def parse_as_docker(text: str) -> Reference:
    """As `parse`, but it also takes what a Dockerfile's FROM does, such as `ubuntu:24.04`."""
    if urls.is_url(text):
        return parse(text)
    first, slash, _ = text.partition("/")
    has_host = slash and ("." in first or ":" in first or first == "localhost")
    return parse(f"{SCHEME}{text}" if has_host else f"{SCHEME}{DOCKER_HUB}/{text}")
