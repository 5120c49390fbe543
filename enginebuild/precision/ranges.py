"""What calibration learns of each layer's input, and the file that holds it."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

_FILE = "ranges.json"


@dataclass(frozen=True)
class Range:
    int8: float
    """The largest magnitude to represent in int8, after smoothing."""
    fp8: float
    smoothing: list[float] | None = None
    """For int8: divide each channel by this, and multiply the weights that read it."""


Ranges = dict[str, Range]
"""By tensor name. A tensor that no sample reached has none."""


def write(ranges: Ranges, folder: Path) -> None:
    document = {"version": 1, "ranges": {name: asdict(found) for name, found in ranges.items()}}
    (folder / _FILE).write_bytes(json.dumps(document).encode())


def read(folder: Path | None) -> Ranges:
    if folder is None:
        return {}
    return {name: Range(**found) for name, found in json.loads((folder / _FILE).read_bytes())["ranges"].items()}
