"""Describe a Python interpreter and its installed packages, without importing any of them.

importlib.metadata takes longer to import than a build with nothing to do may take, and an installed
package's folder is named after its version, so a listing is enough.
"""

import json
import os
import sys
from functools import cached_property
from typing import Any

from enginebuild.errors import Unavailable
from enginebuild.store import digests

_DESCRIBE = "import json, sys, sysconfig; print(json.dumps([sys.version_info[:2], sysconfig.get_platform(), sys.path]))"
_LOCATE = "import importlib.util as u, json, sys; s = u.find_spec(sys.argv[1]); print(json.dumps(s and s.origin))"


class Python:
    """An interpreter that steps run under: this one, another on this machine, or a cluster's."""

    def __init__(self, executable: str, version: str, platform: str, path: list[str], node: Any = None) -> None:
        self.executable = executable
        self.version = version
        """Major and minor, such as "3.11"."""
        self.platform = platform
        """The OS and the CPU's architecture."""
        self.path = path
        """Its sys.path."""
        self.node = node
        """Where it runs, if not on this machine. Only cluster.py looks inside."""
        self._origins: dict[str, str | None] = {}
        """The answers of `_ask_finders`."""

    @cached_property
    def packages(self) -> dict[str, tuple[str, str]]:
        """Each installed distribution's version and metadata folder, as they were when first asked for."""
        return _installed(self.path)

    def has_changed(self) -> bool:
        """Whether anything has been installed or removed since `packages` was first asked for."""
        return self.packages != _installed(self.path)

    def version_of(self, distribution: str) -> str | None:
        if distribution not in self.packages:
            return None
        version, _ = self.packages[distribution]
        return version

    @property
    def pip(self) -> str:
        """The command that runs this interpreter's pip."""
        return "pip" if self.executable == sys.executable else f"{self.executable} -m pip"

    def install_command(self, extra: str) -> str:
        """The command that installs one of our extras for this interpreter."""
        return f'{self.pip} install "enginebuild[{extra}]"'

    def fingerprint(self, distribution: str) -> str:
        """A distribution's version, or "absent".

        If it was installed from git, a folder or a wheel file, its version proves little, so a digest of its files
        is added.
        """
        version, folder = self.packages.get(distribution, ("absent", ""))
        if not folder or not os.path.exists(f"{folder}/direct_url.json") or not os.path.exists(f"{folder}/RECORD"):
            return version
        with open(f"{folder}/RECORD", "rb") as listing:
            lines = sorted(line for line in listing if _is_package_file(line))
        digest = digests.of_bytes(b"".join(lines))
        return f"{version} ({digest[:12]})"

    def locate(self, module_file: str) -> str | None:
        """Where an import would find a file such as `package/module.py`."""
        for folder in self.path:
            candidate = os.path.join(folder, *module_file.split("/"))
            if os.path.isfile(candidate):
                return candidate
        top, _, rest = module_file.partition("/")
        if top not in self._origins:
            self._origins[top] = self._ask_finders(top.removesuffix(".py"))
        origin = self._origins[top]
        if origin and rest:
            return os.path.join(os.path.dirname(origin), *rest.split("/"))
        return origin

    def _ask_finders(self, name: str) -> str | None:
        """The file of a top-level module that is not on the path: editable installs have finders of their own."""
        if not name.isidentifier():
            return None
        if self.executable != sys.executable:
            origin: str | None = _ask(self.executable, _LOCATE, name)
            return origin
        for finder in sys.meta_path:
            if "editable" in f"{finder!r}{type(finder)}".lower():
                spec = finder.find_spec(name, None)
                if spec:
                    return spec.origin
        return None


def _installed(path: list[str]) -> dict[str, tuple[str, str]]:
    """Each distribution's version and metadata folder, by its normalised name. Of two, the first on the path wins."""
    found = []
    for folder in path:
        if not os.path.isdir(folder):
            continue
        for entry in sorted(os.listdir(folder)):
            stem, _, suffix = entry.rpartition(".")
            if suffix in ("dist-info", "egg-info") and "-" in stem:
                name, version = stem.split("-")[:2]
                normalised = name.lower().replace("_", "-").replace(".", "-")
                found.append((normalised, (version, os.path.join(folder, entry))))
    return dict(reversed(found))


def _is_package_file(line: bytes) -> bool:
    """Whether a line of a RECORD file has a hash, and is neither a script nor metadata, which differ by machine."""
    return b"sha256=" in line and not line.startswith(b"..") and b".dist-info/" not in line


def own() -> Python:
    """This interpreter, without the script's folder that Python puts first on the path."""
    has_script_folder = not getattr(sys.flags, "safe_path", False) and not sys.flags.isolated
    path = sys.path[1:] if has_script_folder else sys.path
    system = "win" if sys.platform == "win32" else sys.platform
    machine = os.uname().machine if hasattr(os, "uname") else os.environ.get("PROCESSOR_ARCHITECTURE", "")
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    return Python(sys.executable, version, f"{system}-{machine.lower()}", [os.path.abspath(entry) for entry in path])


def other(executable: str) -> Python:
    """Another interpreter on this machine."""
    (major, minor), platform, path = _ask(executable, _DESCRIBE)
    if (major, minor) < (3, 10):
        raise Unavailable(f"{executable} is Python {major}.{minor}, and steps need 3.10 or later")
    return Python(executable, f"{major}.{minor}", platform, [os.path.abspath(entry) for entry in path if entry])


def _ask(executable: str, program: str, *arguments: str) -> Any:
    """Run a program under another interpreter, and return the JSON on the last line that it prints."""
    import subprocess

    command = [executable, "-c", f"import sys; sys.path[:] = filter(None, sys.path); {program}", *arguments]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
        return json.loads(done.stdout.splitlines()[-1])
    except (OSError, subprocess.SubprocessError, ValueError, IndexError) as error:
        cause = getattr(error, "strerror", None) or getattr(error, "stderr", None) or "it is not Python"
        raise Unavailable(f"can't run the interpreter {executable}, which `python` names: {cause}") from None
