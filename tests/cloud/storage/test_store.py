"""Transfers over a slow, cut or lying link, and which failures count as bad input."""

import gzip
import random

import pytest
from google.auth import exceptions as auth
from google.auth.transport.requests import AuthorizedSession
from google.cloud import storage

from ferry_cloud.storage.store import Bucket
from ferry_core.errors import JobFailed
from support.bucket import NAME

pytestmark = pytest.mark.servers
MIB = 1 << 20


@pytest.fixture
def original(workdir):
    def write(mebibytes):
        (workdir / "original").write_bytes(random.Random(0).randbytes(mebibytes * MIB))
        return workdir / "original"

    return write


@pytest.mark.parametrize("mebibytes", [1, pytest.param(130, marks=pytest.mark.slow)])
def test_a_file_goes_up_and_comes_down_at_a_megabyte_a_second(link, original, workdir, mebibytes):
    link.bytes_a_second, path = 1e6, original(mebibytes)
    Bucket(NAME).upload("x", path)
    link.cuts = [path.stat().st_size - 1000]  # the longer one is then past two minutes
    Bucket(NAME).download("x", workdir / "copy")
    assert (workdir / "copy").read_bytes() == path.read_bytes() and link.carried[-1] == 1000


def test_a_download_goes_on_from_each_cut_for_as_long_as_it_gains(bucket, link, original, workdir, waits):
    bucket.put(path := original(1), "x")
    link.cuts = [MIB // 8, 0, 0, 0, 0, 0] * 7
    Bucket(NAME).download("x", workdir / "copy")
    assert (workdir / "copy").read_bytes() == path.read_bytes()
    assert sum(link.carried) == MIB and sum(waits) > 240


def test_a_download_that_gains_nothing_for_two_minutes_fails(bucket, link, original, workdir, waits):
    bucket.put(original(1), "x")
    link.cuts = [MIB // 2, *[0] * 100]
    with pytest.raises(JobFailed, match="gs://runs/x: the request failed"):
        Bucket(NAME).download("x", workdir / "copy")
    assert 110 < sum(waits) < 160


def test_wrong_bytes_after_a_cut_are_fetched_again_or_refused(bucket, link, original, workdir, waits):
    bucket.put(path := original(1), "x")
    link.cuts, link.garbles = [MIB // 2], 1
    Bucket(NAME).download("x", workdir / "copy")
    assert (workdir / "copy").read_bytes() == path.read_bytes()
    link.cuts, link.garbles = [MIB // 2], 100
    with pytest.raises(JobFailed, match="does not match its checksum"):
        Bucket(NAME).download("x", workdir / "copy")
    assert not (workdir / "copy").exists()


def test_a_cut_upload_repeats_one_small_chunk(bucket, link, original, workdir, waits):
    link.cuts = [8 * MIB, MIB // 2]
    Bucket(NAME).upload("x", path := original(9))
    assert link.carried == [8 * MIB, MIB // 2, MIB]
    bucket.client.download("x", workdir / "copy")
    assert (workdir / "copy").read_bytes() == path.read_bytes()


def test_an_upload_that_arrives_wrong_leaves_no_object(bucket, link, original):
    link.garbles = 1
    with pytest.raises(JobFailed):
        Bucket(NAME).upload("x", original(9))
    assert not bucket.client.entries("")


def test_an_object_that_is_stored_gzipped_arrives_plain(bucket, workdir):
    blob = bucket.client._bucket.blob("x")
    blob.content_encoding = "gzip"
    blob.upload_from_string(gzip.compress(b"text"))
    bucket.client.download("x", workdir / "copy")
    assert (workdir / "copy").read_bytes() == b"text"


def caused_by(cause):
    error = auth.RefreshError(cause)
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (caused_by(auth.TransportError("Compute Engine Metadata server unavailable")), 1),
        (auth.RefreshError("temporarily_unavailable", retryable=True), 1),
        (auth.RefreshError("invalid_grant: Token has been expired or revoked."), 2),
    ],
)
def test_only_credentials_that_are_refused_are_bad_input(cli, monkeypatch, waits, error, status):
    def request(*given, **named):
        raise error

    monkeypatch.setattr(AuthorizedSession, "request", request)
    said = cli("inspect", "gs://runs/a", status=status).stderr
    assert ("application-default login" in said) == (status == 2) == (not waits)


def test_a_public_bucket_needs_no_login(bucket, monkeypatch):
    bucket.client.write("public", b"text")
    construct = storage.Client.__init__

    def without_login(client, project, credentials=None):
        if credentials is None:
            raise auth.DefaultCredentialsError("none were found")
        construct(client, project, credentials)

    monkeypatch.setattr(storage.Client, "__init__", without_login)
    monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS", raising=False)
    assert [entry.size for entry in Bucket(NAME).entries("public")] == [4]
