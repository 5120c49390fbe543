"""Choose the backend for a URL. Each backend's module, with its libraries, is imported only when a URL needs it."""

import importlib

from enginebuild.common import urls
from enginebuild.errors import Unavailable
from enginebuild.store.remotes import transport
from enginebuild.store.remotes.backend import Backend

MODULES = {
    "file": "enginebuild.store.remotes.folder",
    "local": "enginebuild.store.remotes.folder",
    "http": "enginebuild.store.remotes.http",
    "https": "enginebuild.store.remotes.http",
    "oci": "enginebuild.store.remotes.oci",
    "s3": "enginebuild.store.remotes.s3",
    "s3a": "enginebuild.store.remotes.s3",
}
"""For each URL scheme, a module with a function `connect(url) -> Backend`.

That function sends nothing. It raises ImportError, saying what to install, if a package is missing, and ValueError
for a URL that it can't use.
"""

_ANY_OTHER_SCHEME = "enginebuild.store.remotes.generic"


def connect(url: str) -> Backend:
    """The backend for a URL, or for the path of a folder. Raises Unavailable if there is none."""
    scheme = url.partition("://")[0] if urls.is_url(url) else "file"
    if urls.is_ambiguous(url):
        fix = "write `/` as %2F in a password, and `@` as %40 in a path"
        raise Unavailable(f"can't tell the host of {urls.public(url)} from its password: {fix}")
    try:
        module = importlib.import_module(MODULES.get(scheme, _ANY_OTHER_SCHEME))
        backend: Backend = module.connect(urls.escaped(url))
    except ImportError as error:
        raise Unavailable(f"{scheme}:// needs another package: {error}") from None
    except ValueError as error:
        raise Unavailable(f"can't use {urls.public(url)}: {transport.describe(error, url)}") from None
    return backend
