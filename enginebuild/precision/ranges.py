"""What calibration learns of each activation, and the file that holds it."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

_FILE = "ranges.json"


@dataclass(frozen=True)
class Range:
    """The largest magnitude of one tensor that a quantised format should represent. Larger ones are clipped.

    One calibration serves every precision, so there are two limits, and formats.py says which one a format uses.
    The fields are stored in caches under these names.
    """

    int8: float
    """The limit after smoothing. By default it clips outliers, which suits evenly spaced values."""
    fp8: float
    """The limit with no smoothing. By default it clips nothing, which suits a float format."""
    smoothing: list[float] | None = None
    """A factor for each channel. The channel is divided by it, and the weights that read it are multiplied."""


Ranges = dict[str, Range]
"""By tensor name. A tensor that no sample reached has no range."""


def write(ranges: Ranges, folder: Path) -> None:
    by_tensor = {name: asdict(tensor_range) for name, tensor_range in ranges.items()}
    document = {"version": 1, "ranges": by_tensor}
    (folder / _FILE).write_bytes(json.dumps(document).encode())


def read(folder: Path | None) -> Ranges:
    """The ranges that a calibrate step wrote into `folder`. With no folder, there are none."""
    if folder is None:
        return {}
    document = json.loads((folder / _FILE).read_bytes())
    return {name: Range(**fields) for name, fields in document["ranges"].items()}
