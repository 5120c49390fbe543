"""Builds on a real two-node Ray cluster, on loopback."""

import importlib.util
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.models import ADA, linear, onnx_model, simple
from tests.project import linux_only, wait_until
from tests.servers import free_port

QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1",  # the head reports even that reporting is off
    "RAY_DISABLE_IMPORT_WARNING": "1",
    "RAY_health_check_period_ms": "500",
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_prestart_worker_first_driver": "0",
    "AWS_EC2_METADATA_DISABLED": "true",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": "d" * 64,
}
HOLD = """
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
/* On the second node, says that a step has got there, and never returns. */
__attribute__((constructor)) void hold(void) {
    if (getenv("HOLD")) { fclose(fopen(getenv("HOLD"), "w")); sleep(1000); }
}
"""

pytestmark = [
    linux_only,
    pytest.mark.plain,
    pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the ray extra"),
]


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.address = f"127.0.0.1:{free_port()}"
        self.nodes = []
        # Unless its home folder has this file, the head asks each cloud's metadata service where it runs.
        (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")

    def add(self, *flags, **env):
        name = self.folder / f"node{len(self.nodes)}"
        command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--disable-usage-stats", *flags]
        command += ["--node-ip-address=127.0.0.1", "--num-cpus=1", "--object-store-memory=80000000"]
        clean = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
        own = {"HOME": str(self.folder), "ENGINEBUILD_CACHE_DIR": f"{name}-cache", "PYTHONUNBUFFERED": "1"}
        env = {**clean, **QUIET, **own, **env}
        with name.open("wb") as log:
            self.nodes.append(subprocess.Popen(command, env=env, stdout=log, stderr=log, start_new_session=True))
        wait_until(lambda: "Ray runtime started" in name.read_text() or self.nodes[-1].poll() is not None)
        assert self.nodes[-1].poll() is None, name.read_text()

    def kill(self, index):
        session = str(self.nodes[index].pid)
        for stat in Path("/proc").glob("[0-9]*/stat"):
            try:
                if stat.read_text().rpartition(")")[2].split()[3] == session:
                    os.kill(int(stat.parent.name), signal.SIGKILL)
            except OSError:
                continue
        self.nodes[index].wait()


@pytest.fixture(scope="module")
def cluster():
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # a socket's path must be short
        running = Cluster(Path(folder))
        try:
            port = running.address.partition(":")[2]
            running.add("--head", f"--port={port}", "--include-dashboard=false", f"--temp-dir={folder}/t")
            running.add(f"--address={running.address}", HOLD=f"{folder}/held")
            yield running
        finally:
            for index in range(len(running.nodes)):
                running.kill(index)


def test_ray_needs_a_remote_and_a_cluster(project):
    assert "needs a remote" in simple(project).run("make", "--ray", "127.0.0.1:1", code=2).err
    address = f"127.0.0.1:{free_port()}"
    assert "no Ray cluster answers" in project.run("make", "--ray", address, "--remote", "../remote", code=1).err


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_build_outlives_a_node_and_a_target_that_no_node_can_serve_fails(cluster, project):
    project.write("hold.c", HOLD)
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "hold.so", "hold.c"], cwd=project.root, check=True)
    project.write("m.onnx", linear())
    targets = {f"sm{sm}": {**ADA, "gpu": f"sm{sm}", "options": {"plugins": "hold.so"}} for sm in (80, 86, 89, 120)}
    project.spec({"m": onnx_model()}, targets={**targets, "b200": {"builder": "tensorrt", "gpu": "B200"}})
    process = project.start("make", "-k", "--no-check", "--ray", cluster.address, "--remote", "../remote", env=QUIET)
    wait_until(lambda: (cluster.folder / "held").exists() or process.poll() is not None)
    cluster.kill(1)
    printed = process.communicate()[1]
    assert (cluster.folder / "held").exists(), printed
    assert set(re.findall(r"built +engine:m:fp32:(\w+)", printed)) == set(targets), printed
    assert "no node of the cluster can build target b200" in printed
    project.assert_sound()
    assert list(cluster.folder.glob(f"node0-cache/blobs/*/{project.digest('build/m/m.fp32.sm89.engine')}"))
    assert "[TensorRT" in project.run("log", "engine:m:fp32:sm89").out
    assert not project.make("--no-check", "--skip-unavailable").built  # the same keys as here
