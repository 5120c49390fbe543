import gc
import sys
import weakref

from enginebuild.core.discovery.places import Places
from enginebuild.core.toolchain import Python


def test_looking_at_the_callers_keeps_none_of_their_locals():
    """torch.export fails on a tensor that has more references than it should."""
    places = Places(Python(sys.executable, version="", platform="", path=[]), [], [], [])

    def caller():
        local = {"a set, since it takes a weak reference"}
        assert places.called_by_project()
        return weakref.ref(local)

    gc.disable()
    try:
        assert caller()() is None
    finally:
        gc.enable()
