"""Passwords, tokens, TLS and redirects, against the real registry."""

import functools
import http.server
import json
import os

import pytest

from enginebuild.commands.pull import pull
from enginebuild.commands.push import push
from enginebuild.errors import Error
from enginebuild.store.oci import credentials
from tests.registry import (
    AUTH,
    PASSWORD,
    REFRESH_TOKEN,
    USER,
    Registry,
    certificate,
    docker_config,
    password_auth,
    serving,
    token_auth,
)

ONE = {"goals": ["m:fp16:ampere"]}


def test_a_password(ci, host, call, tmp_path, docker_folder):
    with Registry(tmp_path / "registry", auth=password_auth(tmp_path)) as registry:
        with pytest.raises(Error, match=f"401 .* has no credentials for it: run `docker login {registry.host}`"):
            call(push, ci, registry.url(), None, **ONE)
        docker_config(docker_folder, auths={registry.host: {"username": USER, "password": "mistaken"}})
        with pytest.raises(Error, match="check the credentials") as failure:
            call(pull, host, False, remote=registry.url(), **ONE)
        assert "mistaken" not in str(failure.value)
        docker_config(docker_folder, auths={registry.host: {"auth": AUTH}})
        call(push, ci, registry.url(), None, **ONE)
        assert "models/m/m.fp16.ampere.engine" in registry.files("engines:v1")
        call(pull, host, False, remote=registry.url(), **ONE)
    host.assert_sound()


def test_tokens(ci, host, call, tmp_path, docker_folder):
    with token_auth(tmp_path) as auth, Registry(tmp_path / "registry", auth=auth) as registry:
        with pytest.raises(Error, match="run `docker login"):
            call(push, ci, registry.url(), None, **ONE)
        for tag, login in {"v1": {"auth": AUTH}, "v2": {"identitytoken": REFRESH_TOKEN}}.items():
            docker_config(docker_folder, auths={registry.host: login})
            call(push, ci, registry.url(f"engines:{tag}"), None, **ONE)
        docker_config(docker_folder)
        call(pull, host, False, remote=registry.url("engines:v2"), **ONE)
    host.assert_sound()


def test_tls_is_checked(ci, call, tmp_path, monkeypatch):
    tls = certificate(tmp_path)
    with Registry(tmp_path / "registry", tls=tls) as registry:
        with pytest.raises(Error, match=r"its certificate is not trusted .*SSL_CERT_FILE"):
            call(push, ci, registry.url(), None, **ONE)
        monkeypatch.setenv("SSL_CERT_FILE", tls["certificate"])
        assert registry.blob(call(push, ci, registry.url(), None, **ONE).image.digest).exists()


def test_the_password_does_not_follow_a_redirect_to_the_storage(ci, host, call, tmp_path, docker_folder):
    seen = set()

    class Bucket(http.server.SimpleHTTPRequestHandler):
        """Serves the registry's storage, and notes how it is asked."""

        def log_request(self, *_):
            seen.add((self.command, self.headers.get("Authorization")))

    with serving(functools.partial(Bucket, directory=tmp_path / "registry/storage")) as bucket:
        redirect = {"name": "redirect", "options": {"baseurl": f"http://127.0.0.1:{bucket.server_port}"}}
        settings = {"auth": password_auth(tmp_path), "middleware": {"storage": [redirect]}}
        with Registry(tmp_path / "registry", **settings) as registry:
            docker_config(docker_folder, auths={registry.host: {"auth": AUTH}})
            call(push, ci, registry.url(), None, **ONE)
            assert not any(layer.uploaded for layer in call(push, ci, registry.url(), None, **ONE).layers)
            call(pull, host, False, remote=registry.url(), **ONE)
    assert seen == {("HEAD", None), ("GET", None)}


@pytest.mark.parametrize(
    ("config", "host", "found"),
    [
        ({"auths": {"https://r.example/v2/": {"auth": AUTH}}}, "r.example", (USER, PASSWORD)),
        ({"auths": {"https://index.docker.io/v1/": {"auth": AUTH}}}, "docker.io", (USER, PASSWORD)),
        ({"auths": {"r.example:5000": {"auth": AUTH}}}, "r.example", None),
        ({"auths": {"r.example": {}}, "credsStore": "fake"}, "r.example", ("helped", "r.example")),
        ({"credHelpers": {"r.example": "fake"}, "credsStore": "absent"}, "r.example", ("helped", "r.example")),
        ({"credsStore": "fake"}, "other.example", None),
    ],
)
def test_where_credentials_are_found(docker_folder, monkeypatch, config, host, found):
    docker_folder.mkdir()
    (docker_folder / "config.json").write_text(json.dumps(config), "utf-8-sig")
    helper = docker_folder / "docker-credential-fake"
    helper.write_text("""#!/bin/sh
        host=$(cat)
        [ "$1 $host" = "get r.example" ] || { echo credentials not found in native keychain; exit 1; }
        echo '{"Username": "helped", "Secret": "'$host'"}'""")
    helper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{docker_folder}{os.pathsep}{os.environ['PATH']}")
    assert credentials.find(host) == found


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("{", "is damaged"),
        ("[]", "is damaged"),
        ('{"credsStore": "absent"}', "docker-credential-absent.* can't be run"),
    ],
)
def test_a_broken_config_is_named(docker_folder, text, words):
    docker_folder.mkdir()
    (docker_folder / "config.json").write_text(text)
    with pytest.raises(Error, match=words):
        credentials.find("r.example")
