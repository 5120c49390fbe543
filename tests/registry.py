"""Debian's docker-registry on loopback, and crane to read from it. `.ci/registry` installs both."""

import base64
import contextlib
import http.server
import io
import json
import os
import shutil
import socket
import ssl
import subprocess
import tarfile
import threading
import time
from urllib.parse import parse_qs, urlsplit

import pytest

from tests.project import REPO, wait_until
from tests.servers import free_port

_PATH = os.pathsep.join([f"{REPO}/.tools/oci/debian/usr/bin", f"{REPO}/.tools/oci/conda/bin", os.environ["PATH"]])
SERVER = shutil.which("docker-registry", path=_PATH)
CRANE = shutil.which("crane", path=_PATH)

USER = "ci"
PASSWORD = "dummy:pass"
_BCRYPT_OF_PASSWORD = "$2b$04$xWmrpbar1F0CkMc5yQs3.ORUbx0w/Ii2/as5ryUgVZBXHlpr0GDje"
AUTH = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
REFRESH_TOKEN = "dummy-refresh-token"


class Registry:
    """A registry with its storage in `folder`. `settings` are more sections of its configuration."""

    def __init__(self, folder, tls=None, **settings):
        if not SERVER:
            pytest.skip("needs docker-registry, which .ci/run installs")
        self.folder = folder
        self.port = free_port()
        self.host = f"127.0.0.1:{self.port}"
        self.storage = folder / "storage"
        self.storage.mkdir(parents=True)
        listening = {"addr": self.host, **({"tls": tls} if tls else {})}
        storage = {"filesystem": {"rootdirectory": str(self.storage)}}
        config = {"version": "0.1", "log": {"level": "error"}, "storage": storage, "http": listening, **settings}
        (folder / "config.yml").write_text(json.dumps(config))

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        with (self.folder / "log").open("ab") as log:
            command = [SERVER, "serve", self.folder / "config.yml"]
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env={})
        wait_until(self._is_listening)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def url(self, name="engines:v1"):
        return f"oci://{self.host}/{name}"

    def blob(self, digest):
        """The file in which it keeps a blob."""
        sha256 = digest.removeprefix("sha256:")
        return self.storage / f"docker/registry/v2/blobs/sha256/{sha256[:2]}/{sha256}/data"

    def uploads(self):
        """The digest of each blob that it has been sent, from its own access log."""
        paths = (line.split('"PUT ')[1].split()[0] for line in self._log().splitlines() if '"PUT ' in line)
        return [parse_qs(urlsplit(path).query)["digest"][0] for path in paths if "/blobs/uploads/" in path]

    def crane(self, *args):
        """What crane prints. `@/NAME` stands for an image of this registry."""
        if not CRANE:
            pytest.skip("needs crane, which .ci/run installs")
        words = [str(word).replace("@/", f"{self.host}/") for word in args]
        docker_config(self.folder / "crane", auths={self.host: {"auth": AUTH}})
        env = {"DOCKER_CONFIG": str(self.folder / "crane"), "HOME": str(self.folder)}
        done = subprocess.run([CRANE, *words], capture_output=True, env=env)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout

    def files(self, name, *flags):
        """The content of each file of an image, as crane unpacks it."""
        with tarfile.open(fileobj=io.BytesIO(self.crane("export", *flags, f"@/{name}", "-"))) as archive:
            assert all(member.mode & 0o444 == 0o444 for member in archive)
            return {member.name: archive.extractfile(member).read() for member in archive if member.isfile()}

    def _log(self):
        return (self.folder / "log").read_text()

    def _is_listening(self):
        assert self.process.poll() is None, self._log()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


def docker_config(folder, **content):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(content))


def password_auth(folder):
    """The `auth` section for a registry that wants USER and PASSWORD."""
    (folder / "htpasswd").write_text(f"{USER}:{_BCRYPT_OF_PASSWORD}\n")
    return {"htpasswd": {"realm": "tests", "path": str(folder / "htpasswd")}}


def certificate(folder):
    """A registry's `tls` section, with a new self-signed certificate for 127.0.0.1."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    paths = {"certificate": str(folder / "cert.pem"), "key": str(folder / "key.pem")}
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=tests"]
    command += ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", paths["key"], "-out", paths["certificate"]]
    subprocess.run(command, check=True, capture_output=True)
    return paths


class TokenService(http.server.BaseHTTPRequestHandler):
    """Signs the tokens that the real registry checks. Anyone may pull; only USER may push."""

    def do_GET(self):
        given = self.headers.get("Authorization")
        if given not in (None, f"Basic {AUTH}"):
            return self.send_error(401)
        return self._grant(parse_qs(urlsplit(self.path).query)["scope"], may_push=bool(given), field="token")

    def do_POST(self):
        form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        if form["refresh_token"] != [REFRESH_TOKEN]:
            return self.send_error(401)
        return self._grant(form["scope"][0].split(), may_push=True, field="access_token")

    def _grant(self, scopes, may_push, field):
        access = []
        for kind, name, actions in (scope.split(":") for scope in scopes):
            access.append({"type": kind, "name": name, "actions": actions.split(",") if may_push else ["pull"]})
        signer = self.server.signer
        with open(signer["certificate"]) as pem:
            chain = [base64.b64encode(ssl.PEM_cert_to_DER_cert(pem.read())).decode()]
        claims = {"iss": "tests", "aud": "registry", "exp": int(time.time()) + 600, "access": access}
        parts = [{"typ": "JWT", "alg": "RS256", "x5c": chain}, claims]
        signed = b".".join(_base64url(json.dumps(part).encode()) for part in parts)
        signature = subprocess.check_output(["openssl", "dgst", "-sha256", "-sign", signer["key"]], input=signed)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({field: (signed + b"." + _base64url(signature)).decode()}).encode())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(handler):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


@contextlib.contextmanager
def token_auth(folder):
    """The `auth` section for a registry that wants tokens, as Docker Hub, GitHub's and NVIDIA's do."""
    signer = certificate(folder)
    with serving(TokenService) as server:
        server.signer = signer
        realm = f"http://127.0.0.1:{server.server_port}/token"
        trusted = signer["certificate"]
        yield {"token": {"realm": realm, "service": "registry", "issuer": "tests", "rootcertbundle": trusted}}


def _base64url(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=")
