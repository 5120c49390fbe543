"""An interpreter and what is installed for it, found without importing any of it.

importlib.metadata takes longer to import than a build with nothing to do may take, and an installed
package's folder is named after its version, so a listing is enough.
"""

import hashlib
import json
import os
import sys
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from enginebuild.errors import Unavailable

_DESCRIBE = "import json, sys, sysconfig; print(json.dumps([sys.version_info[:2], sysconfig.get_platform(), sys.path]))"
_LOCATE = "import importlib.util as u, json, sys; s = u.find_spec(sys.argv[1]); print(json.dumps(s and s.origin))"


class Python:
    def __init__(self, executable: str, version: str, platform: str, path: list[str], node: Any = None) -> None:
        self.executable, self.version, self.path = executable, version, path
        self.platform = platform
        """The OS and the CPU's architecture."""
        self.node = node
        """Where it runs, if not on this machine."""
        self._located: dict[str, str | None] = {}

    @cached_property
    def packages(self) -> dict[str, tuple[str, str]]:
        """Each installed distribution's version and metadata folder."""
        return dict(reversed(list(distributions(self.path))))

    def has_changed(self) -> bool:
        return self.packages != dict(reversed(list(distributions(self.path))))

    def version_of(self, distribution: str) -> str | None:
        return self.packages.get(distribution, (None,))[0]

    def install_command(self, extra: str) -> str:
        pip = "pip" if self.executable == sys.executable else f"{self.executable} -m pip"
        return f'{pip} install "enginebuild[{extra}]"'

    def fingerprint(self, distribution: str) -> str:
        """The version; for a package from git, a folder or a wheel file, whose version proves little, its content."""
        version, folder = self.packages.get(distribution, ("absent", ""))
        if not folder or not os.path.exists(f"{folder}/direct_url.json") or not os.path.exists(f"{folder}/RECORD"):
            return version
        with open(f"{folder}/RECORD", "rb") as record:
            lines = [x for x in record if b"sha256=" in x and not x.startswith(b"..") and b".dist-info/" not in x]
        return f"{version} ({hashlib.sha256(b''.join(sorted(lines))).hexdigest()[:12]})"

    def locate(self, module_file: str) -> str | None:
        """Where an import would find a file such as `package/module.py`."""
        for folder in self.path:
            if os.path.isfile(found := os.path.join(folder, *module_file.split("/"))):
                return found
        top, _, rest = module_file.partition("/")
        if top not in self._located:
            self._located[top] = self._ask_finders(top.removesuffix(".py"))
        origin = self._located[top]
        return os.path.join(os.path.dirname(origin), *rest.split("/")) if origin and rest else origin

    def _ask_finders(self, name: str) -> str | None:
        """Editable installs answer through finders of their own."""
        if not name.isidentifier():
            return None
        if self.executable != sys.executable:
            return _ask(self.executable, _LOCATE, name)  # type: ignore[no-any-return]
        editable = [f for f in sys.meta_path if "editable" in f"{f!r}{type(f)}".lower()]
        return next((spec.origin for finder in editable if (spec := finder.find_spec(name, None))), None)


def distributions(path: list[str]) -> Iterator[tuple[str, tuple[str, str]]]:
    """Normalised name, then version and metadata folder, in the order that imports would meet them."""
    for folder in path:
        for entry in sorted(os.listdir(folder)) if os.path.isdir(folder) else ():
            stem, _, suffix = entry.rpartition(".")
            if suffix in ("dist-info", "egg-info") and "-" in stem:
                name, version = stem.split("-")[:2]
                yield name.lower().replace("_", "-").replace(".", "-"), (version, os.path.join(folder, entry))


def own() -> Python:
    """This interpreter, without the script's folder that Python puts first on the path."""
    path = sys.path if getattr(sys.flags, "safe_path", False) or sys.flags.isolated else sys.path[1:]
    machine = os.uname().machine if hasattr(os, "uname") else os.environ.get("PROCESSOR_ARCHITECTURE", "")
    platform = f"{'win' if sys.platform == 'win32' else sys.platform}-{machine.lower()}"
    return Python(sys.executable, "{}.{}".format(*sys.version_info), platform, [os.path.abspath(p) for p in path])


def other(executable: str) -> Python:
    """Another interpreter on this machine."""
    version, platform, path = _ask(executable, _DESCRIBE)
    if version < [3, 10]:
        raise Unavailable(f"{executable} is Python {version[0]}.{version[1]}, and steps need 3.10 or later")
    return Python(executable, "{}.{}".format(*version), platform, [os.path.abspath(p) for p in path if p])


def _ask(executable: str, program: str, *arguments: str) -> Any:
    import subprocess

    command = [executable, "-c", f"import sys; sys.path[:] = filter(None, sys.path); {program}", *arguments]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
        return json.loads(done.stdout.splitlines()[-1])
    except (OSError, subprocess.SubprocessError, ValueError, IndexError) as error:
        cause = getattr(error, "strerror", None) or getattr(error, "stderr", None) or "it is not Python"
        raise Unavailable(f"can't run the interpreter {executable}, which `python` names: {cause}") from None
