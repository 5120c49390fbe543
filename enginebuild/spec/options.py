"""The `options` key of a model or a target."""

from enginebuild.spec.values import Many, Path, Section, Size


class Options(Section):
    """Builder options. Those left out keep the builder's own defaults."""

    workspace: Size | None = None
    """The most scratch memory that a layer may use: `8GiB`."""
    plugins: Many[Path] = []
    """Plugin libraries to load."""
    timing_cache: Path | None = None
    """A timing cache to build from, for repeatable tactics. It is part of the engine's key."""
