"""Recognise URLs, and hide their passwords and tokens, which must not reach a log, a record or the manifest.

By the standard, a `/`, `?` or `#` ends the host, so a password must not hold one. But people paste such passwords, and
a path may hold an `@`. So `me:pa/ss@host.com/x` and `host.com:80/pkg@1.0/x` are told apart by which of the two
readings has a believable host.

`public` is in cache keys and `scrubbed` is in the lock file's digests: a change to their results makes things stale.
"""

import re

from enginebuild.common import light

_SCHEME = r"[a-zA-Z][a-zA-Z0-9+.-]+://"
"""It has at least two letters, so that a Windows drive is not one."""

_AFTER_SCHEME = r"(?<!file)://((?:(?!://).)*)"
"""What follows a scheme, up to the next one: fsspec chains URLs, as in `zip://m.onnx::https://host/m.zip`."""

_ADDRESS = r"localhost|\d+\.\d+\.\d+\.\d+|\[[0-9a-fA-F:.]+\]"
_DOMAIN = r"[\w.-]+\.[a-zA-Z]{2,}"
_POSSIBLE_HOST = r"[\w.-]+(:\d{1,5})?"
_SURE_HOST = rf"({_ADDRESS}|{_DOMAIN})(:\d*)?"
_AT_SURE_HOST = rf"@({_DOMAIN}(?=/)|({_ADDRESS}|[\w.-]+:\d+|[\w.-]+\.(com|org|net|io))(?![\w.@-]))"
"""An `@` before a host, and not before a version or the end of a file's name, as in `pkg@1.0/` and `net@2x.onnx`."""

_SHORTEST_SOUGHT_PASSWORD = 4
"""A shorter one would be found inside the ordinary words of a message."""


def is_url(text: str) -> bool:
    return re.match(_SCHEME, text) is not None


def public(url: str) -> str:
    """`url` without its user and password, and with a digest in place of its query. A path is left as it is."""
    if not is_url(url):
        return url
    before, login, after = _split_at_login(url)
    without_login = before + after.removeprefix("@") if login is not None else url
    address, _, query = without_login.partition("?")
    if not query:
        return address
    return f"{address}?{light.sha256(query.encode()).hexdigest()[:12]}"


def escaped(url: str) -> str:
    """`url` as a library must be given it, or it would take part of the password for the host, and print that."""
    before, login, after = _split_at_login(url)
    if login is None:
        return url
    return before + re.sub(r"[/?#\[\]]|(?<=:):", lambda match: f"%{ord(match[0]):02X}", login) + after


def is_ambiguous(url: str) -> bool:
    """Whether both readings have a believable host, as in `nexus:8081/bob@corp.com/x`. Neither may be connected to."""
    login = _split_at_login(url)[1]
    return login is not None and re.match(r"[\w.-]+:\d{1,5}/", login) is not None


def scrubbed(text: str) -> str:
    """A library's message, with `public` applied to each URL in it."""
    return re.sub(rf"{_SCHEME}[^\s'\"]+", lambda match: public(match[0]), text)


def without_secrets(text: str, url: str) -> str:
    """As `scrubbed`, for a message about `url`. A library may quote the password or the query apart from the rest."""
    if not is_url(url):
        return scrubbed(text)
    logins = [login for spelling in (url, escaped(url)) if (login := _split_at_login(spelling)[1])]
    for login in logins:
        text = text.replace(f"{login}@", "")
    if query := escaped(url).partition("?")[2]:
        text = text.replace(f"?{query}", "")
    text = scrubbed(text)
    for login in logins:
        password = login.partition(":")[2]
        if len(password) >= _SHORTEST_SOUGHT_PASSWORD:
            text = text.replace(password, "***")
    return text


def _split_at_login(url: str) -> tuple[str, str | None, str]:
    """What comes before `user:password`, that itself (None if there is none), and the rest from its `@` on."""
    for match in re.finditer(_AFTER_SCHEME, url):
        length = _login_length(match[1])
        if length >= 0:
            start = match.start(1)
            return url[:start], url[start : start + length], url[start + length :]
    return url, None, ""


def _login_length(text: str) -> int:
    """The index of the `@` that ends the user and password in `text`, which follows `://`. -1 if there is none."""
    authority = re.split(r"/|\?\w+=", text, maxsplit=1)[0]
    standard_end = authority.rfind("@")
    host = re.split(r"[?#]", authority[standard_end + 1 :], maxsplit=1)[0]
    if ":" not in authority or re.fullmatch(_SURE_HOST, host):
        return standard_end
    before_sure_hosts = [match.start() for match in re.finditer(_AT_SURE_HOST, text) if match.start() >= standard_end]
    if before_sure_hosts:
        return before_sure_hosts[-1]
    if re.fullmatch(_POSSIBLE_HOST, host):
        return standard_end
    return text.rfind("@")
