"""Real S3 clients, against a server that answers some requests with 503."""

import contextlib
import http.client
import re
import threading
import uuid
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pyarrow.parquet as pq
import pytest
import s3fs

from keystitch import KeystitchError, storage
from keystitch.storage import files
from keystitch.storage import s3 as patient
from support.corpora import write_lines

pytestmark = pytest.mark.engines


class Gateway(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = f"{self.command} {unquote(self.path)}"
        self.server.seen[request] += 1
        if self.command == "DELETE" or request.endswith("?delete"):
            self.server.deleted += re.findall("<Key>(.*?)</Key>", body.decode()) or [request]
        if self.server.fails(request):
            content = b"<Error><Code>ServiceUnavailable</Code><Message>Service Unavailable</Message></Error>"
            status, headers = 503, [("Content-Length", len(content))]
        else:
            with contextlib.closing(http.client.HTTPConnection(self.server.store)) as store:
                store.request(self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"})
                reply = store.getresponse()
                status, headers, content = reply.status, reply.getheaders(), reply.read()
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay


def forget_clients():
    for kind in (s3fs.S3FileSystem, patient.PatientFileSystem):
        kind.clear_instance_cache()


@pytest.fixture
def gateway(s3, monkeypatch):
    """`gateway.fails` chooses the requests that get a 503. botocore's own few tries are off, for their pauses."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Gateway) as server:
        server.store, server.seen = s3["AWS_ENDPOINT_URL"].removeprefix("http://"), Counter()
        server.deleted = []
        server.fails, server.folder = lambda request: False, f"s3://bucket/{uuid.uuid4().hex}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
        monkeypatch.setattr(patient, "_PAUSE_SECONDS", 0.001)
        monkeypatch.setattr(files, "_reached", set())
        forget_clients()
        yield server
        server.shutdown()
        forget_clients()


@pytest.fixture
def command(gateway, tmp_path, random_model):
    requests = write_lines(tmp_path / "in.txt", [f"word{number}" for number in range(4)])
    return ["generate", requests, "--model", random_model(), "--shard-rows", 2, "--out", gateway.folder]


def positions(folder):
    return [row for path in storage.expand([folder]) for row in pq.read_table(storage.reading(path))["row"].to_pylist()]


def test_a_job_outlasts_errors_on_every_kind_of_request(cli, gateway, command):
    gateway.fails = lambda request: gateway.seen[request] % 3 > 0
    status, _, err = cli(*command)
    assert status == 0, err
    assert positions(gateway.folder) == [0, 1, 2, 3]
    assert {request.split()[0] for request in gateway.seen} >= {"HEAD", "GET", "PUT", "POST"}


@pytest.mark.parametrize("failing", ["requests-000001", "receipts/000001", "part-000001", "_summary"])
def test_an_outage_that_lasts_deletes_nothing(cli, gateway, command, monkeypatch, failing):
    monkeypatch.setattr(patient, "PATIENCE_SECONDS", 0.05)
    first = f"PUT /{gateway.folder.removeprefix('s3://')}/_work/receipts/000000.json"
    gateway.fails = lambda request: gateway.seen[first] and failing in request
    status, _, err = cli(*command)
    assert status == 1 and failing in err and "The same command resumes" in err
    assert not [key for key in gateway.deleted if "/_lease/" not in key and not key.endswith("/_progress.json")]
    gateway.fails = lambda request: False
    assert cli(*command).status == 0 and positions(gateway.folder) == [0, 1, 2, 3] and gateway.seen[first] == 1


def test_a_glob_never_leaves_out_a_folder_that_could_not_be_listed(gateway, monkeypatch):
    monkeypatch.setattr(patient, "PATIENCE_SECONDS", 0.05)
    for name in ("monday/a.txt", "tuesday/a.txt"):
        storage.write_bytes(f"{gateway.folder}/{name}", b"text")
    gateway.fails = lambda request: "tuesday" in request
    with pytest.raises(KeystitchError, match="tuesday"):
        storage.expand([f"{gateway.folder}/*/*.txt"])


def test_a_refusal_is_not_tried_again(gateway):
    with pytest.raises(FileNotFoundError):
        storage.write_bytes("s3://absent/a", b"text")
    assert gateway.seen["PUT /absent/a"] == 1
