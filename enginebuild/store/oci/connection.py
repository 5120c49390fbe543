"""HTTP requests to one registry, with the login that it asks for.

This is on urllib, because a serving host pulls with the base install. PyPI's `oras` would not serve even as an extra:
it sets no time limits, and does not renew a token that expires during a long push.

Credentials go only to the registry and to the token service that it names. They never follow a redirect to another
host, such as the bucket that holds the blobs.
"""

import json
import ssl
import threading
import urllib.error
import urllib.request
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from http import HTTPStatus
from http.client import HTTPMessage, HTTPResponse
from typing import IO
from urllib.parse import urlencode, urljoin, urlsplit

from enginebuild.errors import Unavailable
from enginebuild.store.oci import credentials
from enginebuild.store.oci.credentials import Credentials
from enginebuild.store.oci.reference import DOCKER_HUB, Reference
from enginebuild.store.remotes import transport

Body = Callable[[], Iterable[bytes]]
"""Gives a request's content, from the start. It is called again if the request is sent again."""

_LONGEST_ANSWER = 1 << 16
"""Of an error, or of a token service."""
_PASSING_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)


class Connection:
    """Sends requests about one repository. Safe in any thread. As a Backend does, it makes one attempt."""

    def __init__(self, reference: Reference, actions: str) -> None:
        self._reference = reference
        self._scope = f"repository:{reference.repository}:{actions}"
        self._authorization: str | None = None
        self._mutex = threading.Lock()
        proxies = urllib.request.ProxyHandler({} if reference.is_on_loopback else None)
        self._opener = urllib.request.build_opener(proxies, _Redirects)

    def request(
        self,
        method: str,
        path: str,
        headers: Mapping[str, str] = {},
        body: Body | None = None,
        seconds: float = transport.READ_SECONDS,
    ) -> HTTPResponse:
        """A successful response, which the caller closes. `path` is from the repository's URL, or is a whole URL.

        Raises FileNotFoundError for a 404, PermissionError for a refusal, and Unavailable for other lasting failures.
        """
        url = urljoin(f"{self._origin}/v2/{self._reference.repository}/", path)
        is_registry = _origin_of(url) == _origin_of(self._origin)

        def send() -> HTTPResponse:
            request = urllib.request.Request(url, body() if body else None, dict(headers), method=method)
            return self._open(request, self._authorization if is_registry else None, seconds)

        try:
            try:
                return send()
            except urllib.error.HTTPError as answer:
                if answer.code != HTTPStatus.UNAUTHORIZED or _origin_of(answer.url) != _origin_of(self._origin):
                    raise
                with answer, self._mutex:
                    self._authorization = self._log_in(answer.headers.get("WWW-Authenticate", ""))
            return send()
        except urllib.error.HTTPError as answer:
            with answer:
                raise self._failure(answer) from None

    @cached_property
    def _origin(self) -> str:
        """As in Docker, only a registry on this machine may do without TLS."""
        host = self._reference.host
        secure = f"https://registry-1.{host}" if host == DOCKER_HUB else f"https://{host}"
        if not self._reference.is_on_loopback:
            return secure
        try:
            self._open(urllib.request.Request(f"{secure}/v2/"), None, transport.READ_SECONDS).close()
        except urllib.error.HTTPError as answer:
            answer.close()
        except ssl.SSLError:
            return f"http://{host}"
        return secure

    @cached_property
    def _credentials(self) -> Credentials | None:
        """Looked for only once the registry has asked."""
        return credentials.find(self._reference.host)

    def _open(self, request: urllib.request.Request, authorization: str | None, seconds: float) -> HTTPResponse:
        if urlsplit(request.full_url).scheme not in ("http", "https"):
            raise Unavailable("the registry named an address that is not HTTP")
        request.add_header("User-Agent", "enginebuild")
        if authorization:
            request.add_unredirected_header("Authorization", authorization)
        try:
            response: HTTPResponse = self._opener.open(request, timeout=seconds)
        except urllib.error.HTTPError:
            raise
        except urllib.error.URLError as error:
            if isinstance(error.reason, ssl.SSLCertVerificationError):
                fix = "for a private authority, set SSL_CERT_FILE"
                raise Unavailable(f"its certificate is not trusted ({error.reason.verify_message}): {fix}") from None
            if isinstance(error.reason, ssl.SSLError) and not self._reference.is_on_loopback:
                raise ConnectionError(f"HTTPS failed, and only localhost may use plain HTTP: {error.reason}") from None
            raise (error.reason if isinstance(error.reason, OSError) else error) from None
        return response

    def _log_in(self, challenge: str) -> str | None:
        """The Authorization header that answers a WWW-Authenticate header."""
        scheme, _, rest = challenge.partition(" ")
        if scheme.lower() != "bearer":
            return self._credentials.basic if self._credentials else None
        pairs = (item.partition("=") for item in urllib.request.parse_http_list(rest))
        fields = {name.lower(): value.strip('"') for name, _, value in pairs}
        scopes = list(dict.fromkeys([self._scope, *fields.get("scope", "").split()]))
        return f"Bearer {self._token(fields.get('realm', ''), fields.get('service', ''), scopes)}"

    def _token(self, realm: str, service: str, scopes: list[str]) -> str:
        """Ask the registry's token service. Without credentials, it gives a token for public images."""
        if not realm.startswith(("https://", f"{urlsplit(self._origin).scheme}://")):
            raise Unavailable("the registry's token service does not use HTTPS")
        known = self._credentials
        if known and known.is_identity_token:
            form = {"grant_type": "refresh_token", "refresh_token": known.secret, "client_id": "enginebuild"}
            form |= {"service": service, "scope": " ".join(scopes)}
            request = urllib.request.Request(realm, urlencode(form).encode())
            authorization = None
        else:
            request = urllib.request.Request(with_query(realm, service=service, scope=scopes))
            authorization = known.basic if known else None
        with self._open(request, authorization, transport.READ_SECONDS) as response:
            try:
                answer = json.loads(response.read(_LONGEST_ANSWER))
                return str(answer.get("token") or answer["access_token"])
            except (ValueError, KeyError, AttributeError):
                raise Unavailable("the registry's token service gave no token") from None

    def _failure(self, answer: urllib.error.HTTPError) -> Exception:
        message = f"the registry answered {answer.code} {answer.reason}{_explanation(answer)}"
        if answer.code == HTTPStatus.NOT_FOUND:
            return FileNotFoundError(message)
        if answer.code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            host = self._reference.host
            config = credentials.config_path()
            if self._credentials:
                return PermissionError(f"{message}: check the credentials for {host} in {config}, and their rights")
            return PermissionError(f"{message}, and {config} has no credentials for it: run `docker login {host}`")
        if answer.code >= HTTPStatus.INTERNAL_SERVER_ERROR or answer.code in _PASSING_STATUSES:
            return ConnectionError(message)
        return Unavailable(message)


class _Redirects(urllib.request.HTTPRedirectHandler):
    """Keeps a HEAD a HEAD, which a signed URL insists on, and keeps the login where the host stays the same."""

    def redirect_request(
        self, old: urllib.request.Request, fp: IO[bytes], code: int, msg: str, headers: HTTPMessage, newurl: str
    ) -> urllib.request.Request | None:
        if old.get_method() not in ("GET", "HEAD"):
            return None
        new = urllib.request.Request(newurl, headers=old.headers, method=old.get_method())
        authorization = old.get_header("Authorization")
        if authorization and _origin_of(newurl) == _origin_of(old.full_url):
            new.add_unredirected_header("Authorization", authorization)
        return new

    http_error_308 = urllib.request.HTTPRedirectHandler.http_error_307  # which Python 3.10 lacks


def with_query(url: str, **fields: str | list[str]) -> str:
    """`url` with more fields in its query."""
    return f"{url}{'&' if '?' in url else '?'}{urlencode(fields, doseq=True)}"


def _origin_of(url: str) -> tuple[str, str]:
    parts = urlsplit(url)
    return parts.scheme, parts.netloc.lower().removesuffix(":443" if parts.scheme == "https" else ":80")


def _explanation(answer: urllib.error.HTTPError) -> str:
    """The registry's own words for a failure, in brackets, if it sent any."""
    try:
        errors = json.loads(answer.read(_LONGEST_ANSWER))["errors"]
        return f" ({'; '.join(error['message'] for error in errors)})"
    except (OSError, ValueError, KeyError, TypeError):
        return ""
