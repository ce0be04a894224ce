"""References and their guards. Every URL here names a mock on loopback that the test has started."""

import base64
import gzip
import os
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

import numpy as np
import pytest
from media_probe import Probe, Refused, data_url, saved, scene

PICTURE = saved(scene(160, 120), "PNG")
MAX_PICTURE_BYTES = 64_000_000
NAMED = {"domains": ["127.0.0.1"]}


@pytest.fixture(scope="module")
def probe():
    with Probe(memory_bytes=300_000_000) as opened:
        yield opened


@pytest.fixture(scope="module")
def digest(probe):
    return probe.picture(PICTURE).digest


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        name, _, argument = self.path[1:].partition("?")
        if name in ("to", "loop"):
            self.start(302, Location=unquote(argument) or "/loop")
            self.wfile.write(b"moved")
        elif name == "missing":
            self.start(404)
        elif name == "silent":
            self.server.is_done.wait()
        elif name == "vast":
            self.start(200, Content_Length=10**10)
            self.wfile.write(PICTURE)
        elif name == "short":
            self.start(200, Content_Length=len(PICTURE) + 1)
            self.wfile.write(PICTURE)
        elif name in ("endless", "drip"):
            self.start(200)
            while not self.server.is_done.wait(0.02 if name == "drip" else 0):
                self.wfile.write(bytes(1 if name == "drip" else 1 << 20))
        elif name in ("packed", "bomb"):
            self.start(200, Content_Encoding="gzip")
            self.wfile.write(gzip.compress(PICTURE if name == "packed" else bytes(MAX_PICTURE_BYTES + 1), 1))
        else:
            self.start(200, Content_Type="text/plain")
            self.wfile.write(PICTURE)

    def start(self, status, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()

    def log_message(self, *_):
        pass


class Mock(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.paths, self.num_connections, self.is_done = [], 0, threading.Event()

    def verify_request(self, *_):
        self.num_connections += 1
        return True

    def handle_error(self, *_):
        """The client hangs up on purpose."""


@pytest.fixture
def mock():
    with Mock() as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.is_done.set()
        server.shutdown()


def test_data_urls_as_clients_write_them(probe, digest):
    plain = base64.b64encode(PICTURE).decode()
    for url in [
        f" DATA:image/jpeg;charset=utf-8;BASE64,{plain}\n",
        f"data:;base64,{base64.urlsafe_b64encode(PICTURE).decode().rstrip('=')}",
        f"data:image/png;base64,{base64.encodebytes(PICTURE).decode()}",
        f"data:image/png;base64,{quote(plain, safe='')}",
        f"data:image/png,{quote(PICTURE)}",
    ]:
        assert probe.picture(url).digest == digest


def test_base64_of_any_length_with_breaks_anywhere(probe, tmp_path):
    random = np.random.default_rng(0)
    for extra in range(12):
        data = PICTURE + random.bytes(extra)
        (tmp_path / "a").write_bytes(data)
        letters = list(base64.b64encode(data).decode())
        for at in [*random.integers(len(letters), size=50), -1, -3]:
            letters.insert(at, "\r\n"[at % 2])
        assert (
            probe.picture("data:;base64," + "".join(letters)).digest == probe.picture(tmp_path / "a").digest
        )


@pytest.mark.parametrize(
    "reference, cause",
    [
        ("", "is empty"),
        ("data:image/png;base64", "no comma"),
        ("data:image/png;base64,", "the picture is empty"),
        ("data:image/png;base64,iVBO*w==", "not valid base64, at character 5"),
        ("data:image/png;base64,iVBOR", "cut short"),
        ("data:image/png;base64,b'iVBO'", "not valid base64"),
        (base64.b64encode(PICTURE).decode(), "Base64 goes in a data URL"),
        ("picture.png", "--allowed-local-media-path"),
        ("http://", "not a valid http"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_reference_is_refused(probe, reference, cause):
    with pytest.raises(Refused, match=cause):
        probe.picture(reference)


def test_a_requests_pictures_are_limited_together(probe):
    probe.picture(data_url(PICTURE), earlier_bytes=512_000_000 - len(PICTURE))
    with pytest.raises(Refused, match="together larger than the limit of 512"):
        probe.picture(data_url(PICTURE), earlier_bytes=512_000_001 - len(PICTURE))


def test_a_named_host_is_fetched_through_redirects(probe, mock, digest):
    for path in ("/a.png", "/my caté.png", "/a%20b.png?x=1&y=%2B+", "/packed", "/to?/to?/a.png"):
        assert probe.picture(mock.url + path, **NAMED).digest == digest
    assert [path.upper() for path in mock.paths[1:3]] == ["/MY%20CAT%C3%A9.PNG", "/A%20B.PNG?X=1&Y=%2B+"]


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "2130706433", "0x7f.1", "[::ffff:127.0.0.1]"])
def test_loopback_sees_no_connection_unless_it_is_named(probe, mock, host):
    for scheme in ("http", "https"):
        with pytest.raises(Refused, match="not public.*--allowed-media-domains"):
            probe.picture(f"{scheme}://{host}:{mock.server_port}/a.png")
    assert mock.num_connections == 0


def test_the_list_holds_for_the_host_that_would_be_reached(probe, mock):
    for user in ("", "localhost@", f"localhost:{mock.server_port}@"):
        with pytest.raises(Refused, match="from 127.0.0.1: --allowed-media-domains does not name it"):
            probe.picture(f"http://{user}127.0.0.1:{mock.server_port}/", domains=["LocalHost."])
    assert mock.num_connections == 0


def test_each_redirect_is_checked(probe, mock, tmp_path):
    (tmp_path / "a.png").write_bytes(PICTURE)
    for place, cause in {
        f"http://localhost:{mock.server_port}/a.png": "from localhost: --allowed-media-domains",
        f"ftp://127.0.0.1:{mock.server_port}/a.png": "redirects to what is not",
        (tmp_path / "a.png").as_uri(): "redirects to what is not",
    }.items():
        with pytest.raises(Refused, match=cause):
            probe.picture(f"{mock.url}/to?{quote(place)}", folder=tmp_path, **NAMED)
    with pytest.raises(Refused, match="must start with data:"):
        probe.picture(f"ftp://127.0.0.1:{mock.server_port}/a.png", **NAMED)
    assert mock.num_connections == 3


def test_no_proxy_is_used(mock):
    with Probe(http_proxy=mock.url, no_proxy="", NO_PROXY="") as proxied:
        proxied.picture(f"{mock.url}/a.png", **NAMED)
    assert mock.paths == ["/a.png"]  # a proxy is sent the whole URL


@pytest.mark.parametrize(
    "path, fields, cause",
    [
        ("missing", {}, "from 127.0.0.1: it answered HTTP 404"),
        ("loop", {}, "more than 10 times"),
        ("short", {}, "partial file"),
        ("vast", {}, "larger than the limit of 64"),
        ("endless", {}, "larger than the limit of 64"),
        ("bomb", {}, "larger than the limit of 64"),
        ("silent", {"silence_ms": 100}, "silent for 0.1 s"),
        ("drip", {"download_ms": 300}, "more than 0.3 s"),
        ("silent", {"stop_after_ms": 50}, "cancelled"),
    ],
)
def test_a_bad_host_is_given_up(probe, mock, path, fields, cause):
    start = time.monotonic()
    with pytest.raises(Refused, match=cause) as refusal:
        probe.picture(f"http://me:secret@127.0.0.1:{mock.server_port}/{path}", **NAMED, **fields)
    assert "secret" not in str(refusal.value)
    assert time.monotonic() - start < 9  # no default limit of time was reached


def test_bad_settings_are_errors(probe, tmp_path):
    for domain in ("", "http://localhost", "localhost:80", "*.localhost", "localhost,127.0.0.1"):
        with pytest.raises(ValueError, match="must be one host's name"):
            probe.picture(PICTURE, domains=[domain])
    with pytest.raises(ValueError, match="is not a folder"):
        probe.picture(PICTURE, folder=tmp_path / "absent")
    probe.picture(PICTURE, domains=["::1", "[::1]"])


@pytest.fixture
def home(tmp_path):
    for name in ("allowed/inner/my 100%.png", "allowed-not/a.png", "private/a.png"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_bytes(PICTURE)
    for name, target in {
        "allowed/near": "inner/my 100%.png",
        "allowed/far": "../private/a.png",
        "allowed/door": "../private",
        "alias": "allowed",
    }.items():
        (tmp_path / name).symlink_to(target)
    os.mkfifo(tmp_path / "allowed/pipe")
    return tmp_path


def test_files_under_the_folder_are_read(probe, home, digest):
    path = home / "allowed/inner/my 100%.png"
    references = [
        path,
        path.as_uri(),
        f"file://localhost{path}",
        os.path.relpath(path),
        home / "allowed/near",
    ]
    for folder in (home / "allowed", f"{home}/allowed/", home / "alias"):
        for reference in references:
            assert probe.picture(reference, folder=folder).digest == digest
    assert probe.picture(home / "alias/near", folder=home / "alias").digest == digest


def test_nothing_leaves_the_folder_or_tells_what_exists(probe, home):
    refusals = set()
    for name in [
        *("private/a.png", "private/absent.png", "allowed-not/a.png", "allowed/../private/a.png"),
        *("allowed/%2e%2e/private/a.png", "allowed/far", "allowed/door/a.png", "allowed/door/absent.png"),
        *("allowed/absent.png", "allowed/inner", "allowed/pipe", "allowed/near%00.png", "alias/near"),
    ]:
        with pytest.raises(Refused) as refusal:
            probe.picture(f"file://{home}/{name}", folder=home / "allowed")
        refusals.add(str(refusal.value))
    assert refusals == {"the picture is not a readable file under the allowed folder"}
    for detour in ("private", "absent"):
        probe.picture(f"{home}/{detour}/../allowed/near", folder=home / "allowed")


def test_a_file_over_the_limit_is_refused(probe, tmp_path):
    with (tmp_path / "large").open("wb") as file:
        file.truncate(3_000_000_000)
    for opener, limit in ((probe.picture, "64.0 MB"), (probe.video, "2.00 GB")):
        with pytest.raises(Refused, match=f"larger than the limit of {limit}"):
            opener(tmp_path / "large")
