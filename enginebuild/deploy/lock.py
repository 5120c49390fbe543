from pathlib import Path
from typing import Any


class Lock:
    @classmethod
    def read(cls, path: Path) -> "Lock":
        return cls()

    def results(self) -> dict[str, Any]:
        return {}
