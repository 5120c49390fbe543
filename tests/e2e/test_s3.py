"""The remote on a real S3 server: SeaweedFS on loopback, with dummy keys."""

import contextlib
import importlib.util
import json
import os
import shutil
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from enginebuild.errors import Unavailable
from enginebuild.store import pruning, sharing
from enginebuild.store.local import Store
from enginebuild.store.remotes import schemes, transport
from enginebuild.store.remotes.backend import no_progress
from enginebuild.store.remotes.remote import Remote
from tests.models import ADA, linear, onnx_model, simple
from tests.project import REPO, Project, wait_until
from tests.servers import free_port
from tests.store.backend_suite import BackendSuite, Place
from tests.store.helpers import add_blob

WEED = shutil.which("weed", path=os.pathsep.join([str(REPO / ".tools/conda/bin"), os.environ["PATH"]]))
SECRET = "dummy-secret-key"

pytestmark = [
    pytest.mark.plain,
    pytest.mark.skipif(not WEED, reason="needs SeaweedFS's `weed`, which .ci/run installs"),
    pytest.mark.skipif(not importlib.util.find_spec("s3fs"), reason="needs the s3 extra"),
]


class Server:
    """SeaweedFS in a folder, with one bucket named `bucket`. It can be killed and started again."""

    def __init__(self, folder):
        self.folder = folder
        self.port = free_port()
        self.ports = [
            f"-{part}.port{grpc}={free_port()}" for part in ("master", "volume", "filer") for grpc in ("", ".grpc")
        ]
        identity = {"name": "test", "credentials": [{"accessKey": "dummy", "secretKey": SECRET}], "actions": ["Admin"]}
        reader = {"name": "reader", "credentials": [{"accessKey": "reader", "secretKey": SECRET}], "actions": ["Read"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity, reader]}))
        self.env = {
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
        }

    def start(self):
        command = [WEED, "server", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-dir={self.folder}", *self.ports]
        command += [
            "-master.telemetry=false",
            "-master.raftHashicorp",
            "-master.volumeSizeLimitMB=64",
            "-volume.max=50",
        ]
        command += [
            "-s3",
            f"-s3.port={self.port}",
            f"-s3.port.grpc={free_port()}",
            "-s3.port.iceberg=0",
            "-s3.config=s3.json",
        ]
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log)
        wait_until(self._is_ready)

    def kill(self):
        self.process.kill()
        self.process.wait()

    @property
    def files(self):
        """A client of the tests' own, which does not go through our backend."""
        import s3fs

        return s3fs.S3FileSystem(
            key="dummy", secret=SECRET, endpoint_url=self.env["AWS_ENDPOINT_URL"], use_listings_cache=False
        )

    def _is_ready(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()[-2000:]
        try:
            socket.create_connection(("127.0.0.1", self.port)).close()
            self.files.makedirs("bucket", exist_ok=True)
            self.files.pipe("bucket/ready", b"yes")
        except OSError:
            return False
        return True


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        running = Server(tmp_path_factory.mktemp("s3"))
        for name, value in running.env.items():
            patch.setenv(name, value)
        try:
            running.start()
            yield running
        finally:
            running.kill()


def machine(folder, server, seed=0):
    """A project with a cache of its own, and the server's endpoint and keys."""
    project = simple(Project(folder / "project", folder / "cache"), seed)
    project.env |= server.env
    return project


class TestS3(BackendSuite):
    @pytest.fixture
    def place(self, server):
        url = f"s3://bucket/{os.urandom(6).hex()}"
        return Place(url, url)


def test_two_writers_at_once_lose_nothing(server, tmp_path):
    """Their keys are the same and what they discover differs, so each adds to the same records."""

    def checkout(name, scale):
        project = machine(tmp_path / name, server)
        project.write(
            "hook.py", "def edit(g):\n  w = g.tensors()['w']; w.values = w.values * int(open('scale').read())"
        )
        project.write("scale", scale)
        project.spec(
            {"m": onnx_model(graph={"surgery": "hook.py:edit"})}, targets={"ada": ADA}, remote="s3://bucket/two"
        )
        return project

    writers = [checkout(f"writer{scale}", scale) for scale in "23"]
    with ThreadPoolExecutor() as threads:
        assert all("warning" not in run.err for run in threads.map(lambda each: each.make("--no-check"), writers))
    for writer, scale in zip(writers, "23", strict=True):
        reader = checkout(f"reader{scale}", scale)
        assert not reader.make("--no-check").built
        assert reader.manifest == writer.manifest
    assert not any(SECRET.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_a_source_on_s3_and_a_flipped_byte(server, tmp_path):
    server.files.pipe("bucket/m.onnx", linear().SerializeToString())
    first, second = (machine(tmp_path / name, server) for name in "ab")
    for project in (first, second):
        project.spec({"m": onnx_model("s3://bucket/m.onnx")}, targets={"ada": ADA}, remote="s3://bucket/flip")
    assert "fetch:m" in first.make("--no-check").built
    digest = first.digest("build/m/m.fp32.ada.engine")
    name = f"bucket/flip/v1/blobs/{digest[:2]}/{digest}"
    server.files.pipe(name, b"x" + server.files.cat(name)[1:])
    assert second.make("--no-check").built == {"engine:m:fp32:ada"}
    second.assert_sound()


def test_wrong_keys_are_one_warning(server, tmp_path):
    project = machine(tmp_path, server)
    run = project.make(
        "--remote", "s3://bucket/x", "--until", "onnx", "--no-check", env={"AWS_SECRET_ACCESS_KEY": "wrong"}
    )
    assert run.err.count("warning") == 1


def test_an_upload_that_stalls_is_given_up_on(server, tmp_path, monkeypatch):
    monkeypatch.setattr(transport, "STALL_SECONDS", 1)
    (tmp_path / "file").write_bytes(bytes(9 << 20))
    server.process.send_signal(signal.SIGSTOP)
    try:
        with pytest.raises(Unavailable, match="nothing has moved"):
            schemes.connect("s3://bucket").upload(tmp_path / "file", "stalled", no_progress)
    finally:
        server.process.send_signal(signal.SIGCONT)


def test_a_large_file_goes_up_in_parts(server, tmp_path):
    data = os.urandom(12 << 20)
    (tmp_path / "file").write_bytes(data)
    mebibytes = []
    schemes.connect("s3://bucket").upload(tmp_path / "file", "large", lambda done, total: mebibytes.append(done >> 20))
    assert server.files.cat("bucket/large") == data
    assert mebibytes[-3:] == [5, 10, 12]


def test_pruning_goes_by_the_time_of_upload(server, tmp_path):
    remote = Remote("s3://bucket/prune", False, pytest.fail)
    with contextlib.closing(Store(tmp_path, pytest.fail)) as store:
        kept = add_blob(store, b"kept")
        assert not sharing.secure(store, remote, [kept, add_blob(store, b"unwanted")])
    assert pruning.prune(remote, {kept}, 3600, dry=False).files == 0
    assert pruning.prune(remote, {kept}, 0, dry=False).files == 1
    assert [file.name for file in remote.files_under("blobs")] == [f"{kept[:2]}/{kept}"]


def test_the_right_to_read_objects_is_enough(server, tmp_path):
    flags = ("--remote", "s3://bucket/unlisted", "--until", "onnx", "--no-check")
    machine(tmp_path / "writer", server).make(*flags)
    client = type(server.files)(key="reader", secret=SECRET, endpoint_url=server.env["AWS_ENDPOINT_URL"])
    with pytest.raises(PermissionError):
        client.ls("bucket/unlisted")
    reader = machine(tmp_path / "reader", server)
    reader.env["AWS_ACCESS_KEY_ID"] = "reader"
    reader.write("other.onnx", linear(1))
    reader.spec({"a": onnx_model("other.onnx"), "m": onnx_model()}, targets={"ada": ADA})
    run = reader.make(*flags, "--remote-read-only", "-j1")
    assert {step.split(":")[1] for step in run.built} == {"a"}
    assert "warning" not in run.err


def test_a_server_killed_in_mid_upload(server, tmp_path):
    """A relay passes traffic on, and kills the server once a megabyte of the engine has gone up."""
    relay = socket.create_server(("127.0.0.1", 0))
    killed = threading.Event()

    def pump(source, sink, is_upload):
        passed = 0
        with source, sink:
            with contextlib.suppress(OSError):
                while data := source.recv(65536):
                    sink.sendall(data)
                    passed += len(data)
                    if is_upload and passed > 1 << 20 and not killed.is_set():
                        killed.set()
                        server.kill()
            with contextlib.suppress(OSError):
                sink.shutdown(socket.SHUT_RDWR)

    def accept():
        with relay:
            while not killed.is_set():
                client, _ = relay.accept()
                upstream = socket.socket()
                upstream.connect_ex(("127.0.0.1", server.port))
                for ends in [(client, upstream, True), (upstream.dup(), client.dup(), False)]:
                    threading.Thread(target=pump, args=ends, daemon=True).start()

    endpoint = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{relay.getsockname()[1]}"}
    threading.Thread(target=accept, daemon=True).start()
    writer, reader = (machine(tmp_path / name, server) for name in "ab")
    for project in (writer, reader):
        project.write("m.onnx", linear(width=1024))
    flags = ("--no-check", "--remote", "s3://bucket/killed")
    assert writer.make(*flags, env=endpoint).err.count("warning") == 1
    assert killed.is_set()
    writer.assert_sound()
    server.start()
    assert not server.files.find("bucket/killed/v1/records")
    assert not writer.make(*flags).built
    assert not reader.make(*flags).built
    assert reader.manifest == writer.manifest
