"""Base images, several architectures, names, and the bytes of a layer."""

import gzip
import hashlib
import io
import json
import tarfile

import pytest

from enginebuild.commands.pull import pull
from enginebuild.commands.push import push
from enginebuild.errors import Error, UsageError
from enginebuild.store.oci import reference
from enginebuild.store.oci.layers import File, Layer
from tests.registry import Registry

DIGEST = "sha256:" + "12" * 32


def make_base(registry, tmp_path, architecture="amd64"):
    """An image in Docker's own format, as Triton's is, that crane makes."""
    with tarfile.open(tmp_path / "base.tar", "w") as archive:
        member = tarfile.TarInfo("opt/server")
        member.size = len(architecture)
        archive.addfile(member, io.BytesIO(architecture.encode()))
    name = f"@/server:{architecture}"
    registry.crane("append", "-f", tmp_path / "base.tar", "-t", name)
    settings = ["--entrypoint", "/opt/server", "--label", "vendor=them", "--set-platform", f"linux/{architecture}"]
    registry.crane("mutate", name, *settings)
    return f"{registry.host}/server:{architecture}"


@pytest.mark.parametrize("where", ["the same registry", "another registry"])
def test_on_a_base_image(ci, host, registry, call, tmp_path, where):
    with Registry(tmp_path / "other") as other:
        base = make_base(other if where == "another registry" else registry, tmp_path)
        pushed = call(push, ci, registry.url(), base, goals=["m"])
        assert call(push, ci, registry.url(), f"oci://{base}", goals=["m"]).image == pushed.image
    assert (pushed.layers[0].path, pushed.layers[0].uploaded) == (None, where == "another registry")
    assert b"PASS" in registry.crane("validate", "--remote", "@/engines:v1")
    assert {"opt/server", "models/triton/ada/m/1/model.plan"} <= registry.files("engines:v1").keys()
    config = json.loads(registry.crane("config", "@/engines:v1"))["config"]
    assert (config["Entrypoint"], config["Labels"]["vendor"]) == (["/opt/server"], "them")
    assert b"vnd.docker" not in registry.crane("manifest", "@/engines:v1")
    call(pull, host, False, remote=registry.url(), goals=["m"])
    host.assert_sound()


def test_bases_that_will_not_do(ci, registry, call, tmp_path):
    call(push, ci, registry.url(), None, goals=["m"])
    for base, words in {
        f"{registry.host}/engines:v1": "it has engines from an earlier push",
        f"{registry.host}/absent": "can't use the base image .*absent:latest: the registry has no such image",
        make_base(registry, tmp_path, "s390x"): "and the base image .* is for s390x",
    }.items():
        with pytest.raises(Error, match=words):
            call(push, ci, registry.url("engines:v2"), base, goals=["m"])
    assert registry.crane("ls", "@/engines").split() == [b"v1"]


def test_engines_of_two_architectures_give_an_index(ci, host, registry, call, tmp_path):
    lock = json.loads((ci / "engines.lock").read_text())
    for path, record in lock["artifacts"].items():
        if record["manifest"]["target"]:
            record["manifest"]["platform"] = "linux-aarch64" if "ampere" in path else "linux-x86_64"
    for project in (ci, host):
        project.write("engines.lock", json.dumps(lock))
    bases = [make_base(registry, tmp_path, architecture) for architecture in ("amd64", "arm64")]
    registry.crane("index", "append", "-m", bases[0], "-m", bases[1], "-t", "@/server:both")
    call(push, ci, registry.url(), f"{registry.host}/server:both", goals=["m"])
    assert b"PASS" in registry.crane("validate", "--remote", "@/engines:v1")
    on_arm = registry.files("engines:v1", "--platform", "linux/arm64")
    assert set(on_arm) == {"opt/server", "models/manifest.json", "models/m/m.fp16.ampere.engine"}
    assert on_arm["opt/server"] == b"arm64"
    call(pull, host, False, remote=registry.url(), goals=["m"])
    assert len(host.manifest) == 4


def test_an_image_that_another_tool_has_built_on_is_still_pulled(ci, host, registry, call, tmp_path):
    call(push, ci, registry.url(), None, goals=["m"])
    make_base(registry, tmp_path)
    registry.crane("append", "-b", "@/engines:v1", "-f", tmp_path / "base.tar", "-t", "@/service:v1")
    call(pull, host, False, remote=registry.url("service:v1"), goals=["m"])
    host.assert_sound()


def test_a_layer_has_the_same_bytes_under_every_python(tmp_path):
    content = bytes(range(256)) * 1000
    (tmp_path / "file").write_bytes(content)
    name = f"models/{'long' * 40}/é.engine"
    layer = Layer([File(name, tmp_path / "file", hashlib.sha256(content).hexdigest())], {})
    with tarfile.open(fileobj=io.BytesIO(gzip.decompress(b"".join(layer.chunks())))) as archive:
        assert archive.extractfile(name).read() == content
    assert layer.digest == "sha256:c46c36f5e3e8f8c70fe7ed5907dcd9bd74b74360b7eb82f4a972731e4803bb7c"
    (tmp_path / "file").write_bytes(content[::-1])
    with pytest.raises(Error, match="has changed since it was checked"):
        list(layer.chunks())


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("ubuntu:24.04", "docker.io/library/ubuntu:24.04"),
        ("team/server", "docker.io/team/server:latest"),
        ("nvcr.io/nvidia/tritonserver:25.01-py3", "nvcr.io/nvidia/tritonserver:25.01-py3"),
        (f"oci://[::1]:5000/a/b:v1@{DIGEST}", f"[::1]:5000/a/b:v1@{DIGEST}"),
        ("localhost/a", "localhost/a:latest"),
    ],
)
def test_names(typed, name):
    assert reference.parse_as_docker(typed).name == name


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("127.0.0.1:9/engines:v1", "an image is named oci://HOST"),
        ("oci://127.0.0.1:9", "an image is named oci://HOST"),
        ("oci://127.0.0.1:99999/engines", "a port is at most"),
        ("oci://127.0.0.1:9/Team/engines:v1", "only lower-case"),
        ("oci://127.0.0.1:9/engines:feature/x", "a tag has"),
        ("oci://127.0.0.1:9/engines:", "a tag has"),
        (f"oci://127.0.0.1:9/engines@{DIGEST}", "name a tag"),
        ("oci://me:hunter2@127.0.0.1:9/engines:v1", "run `docker login`"),
    ],
)
def test_bad_names(host, call, typed, words):
    with pytest.raises(UsageError, match=words) as failure:
        call(push, host, typed, None)
    assert "hunter2" not in str(failure.value)
