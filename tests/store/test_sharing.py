"""What Remote adds to a backend: records, checksums, retries and giving up. Also uploading to it."""

import errno
import shutil
import time

import pytest

from enginebuild.errors import Error, Unavailable
from enginebuild.store import digests, pruning, sharing, timing, timing_sharing
from enginebuild.store.remotes import transport
from enginebuild.store.remotes.folder import FolderBackend
from enginebuild.store.remotes.remote import Remote
from enginebuild.store.result import Result
from tests.store.helpers import KEY, OTHER_KEY, add_blob, add_result, digest_of, flip_a_bit


@pytest.fixture
def remote_blob(tmp_path):
    return lambda digest: tmp_path / "remote/v1/blobs" / digest[:2] / digest


def test_upload_all_sends_each_blob_once_and_names_those_that_nobody_has(store, connect):
    digest = add_blob(store, b"engine")
    unknown = digest_of(b"unknown")
    first = connect()
    assert sharing.upload_all(store, first, [digest, unknown, digest]) == {unknown}
    assert first.sent == {digest}
    second = connect()
    assert sharing.upload_all(store, second, [digest]) == set()
    assert second.sent == set()


def test_a_blob_of_the_wrong_size_is_uploaded_again(store, connect, remote_blob):
    digest = add_blob(store, b"engine")
    sharing.upload(store, connect(), digest)
    remote_blob(digest).write_bytes(b"eng")
    assert sharing.upload(store, connect(), digest)
    assert remote_blob(digest).read_bytes() == b"engine"


def test_a_result_whose_blob_cannot_be_uploaded_is_not_recorded(store, connect):
    sharing.push_results(store, connect(), [(KEY, Result({"model.engine": digest_of(b"lost")}, {}))])
    assert connect().results(KEY) == []


def test_a_read_only_remote_is_not_written_to(store, connect, tmp_path):
    remote = connect(read_only=True)
    result = add_result(store, b"engine")
    sharing.push_results(store, remote, [(KEY, result)])
    remote.write("document.json", 1)
    assert sharing.upload_all(store, remote, result.files.values()) == set(result.files.values())
    with pytest.raises(Error, match="read-only"):
        pruning.prune(remote, set(), 0, dry=False)
    assert not (tmp_path / "remote").exists()


def test_the_first_result_stays_until_its_blob_goes_bad(store, connect, remote_blob, tmp_path):
    first = add_result(store, b"first")
    second = add_result(store, b"second")
    remote = connect()
    sharing.push_results(store, remote, [(KEY, first)])
    sharing.push_results(store, remote, [(KEY, second)])
    assert remote.results(KEY) == [first]

    flip_a_bit(remote_blob(digest_of(b"first")))
    assert not remote.download(digest_of(b"first"), tmp_path / "download")
    sharing.push_results(store, remote, [(KEY, second)])
    assert remote.results(KEY) == [second]


def test_the_requests_for_a_key_do_not_grow_with_its_traces(connect, monkeypatch):
    results = [Result({}, {}, {"env:SCALE": str(scale)}) for scale in range(200)]
    remote = connect()
    for result in results[:-2]:  # the layout of every release
        remote.write(f"records/{KEY}/{digests.of_json(result.trace)[:32]}.json", result.to_json())
    remote.add_result(KEY, results[-2])
    requests = []
    for method in ("read", "list_folder"):
        honest = getattr(FolderBackend, method)
        monkeypatch.setattr(FolderBackend, method, lambda *args, honest=honest: requests.append(args) or honest(*args))

    def requests_of(action, *args):
        requests.clear()
        action(KEY, *args)
        return len(requests)

    assert requests_of(remote.add_result, results[7]) == 1  # as a build with nothing to do
    assert requests_of(remote.results, results[7].trace.__eq__) == 3
    assert requests_of(remote.add_result, results[-1]) == 4
    assert sorted(remote.read(f"records/{KEY}.json"), key=str) == sorted((each.to_json() for each in results), key=str)


def test_a_list_of_results_that_has_fallen_behind_hides_none(connect):
    results = [Result({}, {}, {"env:SCALE": str(scale)}) for scale in range(4)]
    remote = connect()
    for result in results:
        remote.add_result(KEY, result)
    replaced = Result({}, {"older": True}, results[0].trace)
    remote.write(f"records/{KEY}.json", [replaced.to_json(), results[1].to_json()])
    assert sorted(remote.results(KEY, replaced.trace.__eq__), key=str) == results


def test_a_record_that_was_copied_under_another_key_is_a_miss(store, connect, tmp_path):
    sharing.push_results(store, connect(), [(KEY, add_result(store, b"engine"))])
    shutil.copytree(tmp_path / "remote/v1/records" / KEY, tmp_path / "remote/v1/records" / OTHER_KEY)
    assert connect().results(OTHER_KEY) == []


@pytest.mark.parametrize(
    "spoil",
    [
        lambda text: text.replace("12345", "12346"),
        lambda text: text.replace('"version": 1', '"version": 2'),
        lambda text: text[:-1],
        lambda text: "[]",
    ],
    ids=["edited", "newer", "cut short", "not a document"],
)
def test_a_spoilt_document_is_a_miss_and_no_trouble(connect, tmp_path, warnings, spoil):
    remote = connect()
    remote.write("document.json", [12345])
    assert remote.read("document.json") == [12345]
    path = tmp_path / "remote/v1/document.json"
    path.write_text(spoil(path.read_text()))
    assert remote.read("document.json") is None
    assert not warnings


def test_a_failure_that_passes_is_retried(connect, failing, warnings):
    remote = connect()
    remote.write("document.json", 1)
    failing("read", ConnectionResetError(), ConnectionResetError())
    assert remote.read("document.json") == 1
    assert not warnings


@pytest.mark.parametrize(
    "errors", [[ConnectionResetError("reset")] * 3, [PermissionError("denied")], [TimeoutError("silent")]], ids=str
)
def test_a_remote_is_given_up_on_with_one_warning(store, connect, failing, warnings, errors):
    remote = connect()
    remote.write("document.json", 1)
    failing("read", *errors)
    assert remote.read("document.json") is None
    assert remote.read("document.json") is None  # although the backend works again
    assert not sharing.upload(store, remote, add_blob(store, b"engine"))
    assert warnings == [f"can't use the remote {remote.url}: {errors[0]}; going on without it"]


def test_a_full_disk_is_an_error_here_and_a_warning_there(store, connect, failing, warnings, tmp_path):
    remote = connect()
    digest = add_blob(store, b"engine")
    failing("download", OSError(errno.ENOSPC, "full"))
    with pytest.raises(OSError, match="full"):
        remote.download(digest, tmp_path / "download")
    assert not remote.trouble
    failing("upload", OSError(errno.ENOSPC, "full"))
    assert not sharing.upload(store, remote, digest)
    assert remote.trouble.startswith("can't upload to the remote")


def test_a_remote_with_no_backend_finds_nothing(warnings):
    remote = Remote("nonsense://127.0.0.1/cache", False, warnings.append)
    assert remote.results(KEY) == []
    assert not remote.has(KEY)
    with pytest.raises(Error, match="can't use the remote"):
        pruning.prune(remote, set(), 0, dry=False)
    assert len(warnings) == 1


def test_a_transfer_that_stalls_is_abandoned(monkeypatch):
    monkeypatch.setattr(transport, "STALL_SECONDS", 0.1)
    with pytest.raises(Unavailable, match="nothing has moved"):
        transport.watched(lambda moved: time.sleep(5), print)


def test_two_machines_merge_their_timing_tables(open_store, connect):
    stores = {name: open_store(name) for name in ("first", "second")}
    for name, store in stores.items():
        timing.record_durations(store.folder, None, {name: 1.0})
        store.remote = connect()
        timing_sharing.pull_timing(store, store.remote, [])
        timing_sharing.push_timing(store, store.remote)
    timing_sharing.pull_timing(stores["first"], stores["first"].remote, [])
    for store in stores.values():
        assert timing.durations(store.folder, None) == {"first": 1.0, "second": 1.0}


def test_a_name_in_the_timing_index_cannot_lead_out_of_the_folder(connect):
    remote = connect()
    remote.write("timing.json", {"../escaped": KEY, "/escaped": KEY, "gpu/bad.json": "../x", "gpu/good.json": KEY})
    assert timing_sharing.read_index(remote) == {"gpu/good.json": KEY}


def test_secure_replaces_a_corrupt_blob_and_names_those_that_nobody_has(store, connect, remote_blob):
    sound = add_blob(store, b"sound")
    corrupt = add_blob(store, b"corrupt")
    lost = add_blob(store, b"lost")
    sharing.upload_all(store, connect(), [sound, corrupt, lost])
    for path in (remote_blob(corrupt), remote_blob(lost), store.blob(lost)):
        flip_a_bit(path)
    missing = add_blob(store, b"missing")
    every = [sound, corrupt, lost, missing]

    assert sharing.secure(store, connect(read_only=True), every) == {corrupt, lost, missing}
    remote = connect()
    assert sharing.secure(store, remote, every) == {lost}
    assert remote.sent == {corrupt, missing}
    assert remote_blob(corrupt).read_bytes() == b"corrupt"


def test_secure_does_not_read_back_what_it_has_just_uploaded(store, connect, failing):
    remote = connect()
    digest = add_blob(store, b"engine")
    sharing.upload(store, remote, digest)
    failing("download", PermissionError("not to be called"))
    assert sharing.secure(store, remote, [digest]) == set()
