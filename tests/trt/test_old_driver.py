"""Every call that we make of NVIDIA's driver, through the real cuda-bindings, on the mock of old_driver.c."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.project import REPO

USE_EVERYTHING = """
import ctypes, json, sys
from cuda.bindings import driver as bindings
from enginebuild.common import driver
from enginebuild.trt.runtime.cuda import Device

called = set()

class Recorder:
    def __getattr__(self, name):
        called.add(name)
        return getattr(bindings, name)

sys.modules["cuda.bindings.driver"] = Recorder()
sys.modules["pynvml"] = None  # as on a Jetson, where it lists no card
device = Device()
sent = ctypes.create_string_buffer(b"abc")
received = ctypes.create_string_buffer(4)
with device:
    first = device.create_stream()
    second = device.create_stream()
    address = device.allocate(4)
    device.upload(address, ctypes.addressof(sent), 4, first)
    device.order_streams(first, second)
    other_address = device.allocate(4)
    device.copy(other_address, address, 4, second)
    graph = device.capture(device.is_capturing)
    device.launch(graph, second)
    device.wait_quietly(second)
    device.destroy_graph(graph)
    device.download(ctypes.addressof(received), other_address, 4, second)
    device.wait(second)
    found = {"times": device.time(lambda: None, first, 3), "free": device.free_memory()}
    device.wait_for_all_streams()
    device.free(address)
    device.destroy_stream(first)
found |= {"device": str(device), "received": received.value.decode(), "cards": driver.cards(None)}
print(json.dumps({**found, "called": sorted(called)}))
"""


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    pytest.importorskip("cuda.bindings")
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("the mock driver needs Linux and a C compiler")
    folder = tmp_path_factory.mktemp("driver")
    source = Path(__file__).with_name("old_driver.c")
    command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", folder / "libcuda.so.1", source]
    subprocess.run(command, check=True)
    env = {**os.environ, "LD_LIBRARY_PATH": str(folder)}
    return json.loads(subprocess.check_output([sys.executable, "-c", USE_EVERYTHING], env=env, cwd=REPO))


def test_running_and_timing_an_engine_need_only_cuda_12_2(found):
    assert found["device"] == "Orin (sm87)"
    assert found["received"] == "abc"
    assert found["times"] == [2, 2, 2]
    assert found["free"] == 6 << 30


def test_no_call_of_the_driver_is_left_out(found):
    calls = set()
    for path in (REPO / "enginebuild").rglob("*.py"):
        code = path.read_text("utf-8")
        if "cuda.bindings" in code:
            calls.update(re.findall(r"\.(cu[A-Z]\w+)\(", code))
    assert calls == {name for name in found["called"] if name.startswith("cu")}


def test_cards_are_listed_without_nvml(found):
    described = {"name": "Orin", "sm": 87, "cores": 1024, "memory_gib": 8, "cuda": "12.2"}
    assert found["cards"] == [{"uuid": "0", "driver": "unknown", **described}]
