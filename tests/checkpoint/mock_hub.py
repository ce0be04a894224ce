"""A hub on loopback that answers as huggingface.co does: large files redirect to a store on another port."""

import hashlib
import json
import re
import ssl
import threading
from collections import defaultdict, namedtuple
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

REPOSITORY = "owner/model"
LARGE = (".safetensors", ".gguf")
Request = namedtuple("Request", "server method name range token")


def etag(name, data):
    if name.endswith(LARGE):
        return hashlib.sha256(data).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def reply(self, status, headers=(), body=b"", limit=None):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:limit])
            self.close_connection |= limit is not None

    def send_file(self, name, data, headers):
        hub = self.server.hub
        fault = hub.faults[name].pop(0) if self.command == "GET" and hub.faults[name] else None
        if isinstance(fault, int):
            return self.reply(fault, body=b"an error page")
        data = {"corrupt": data[:-1] + b"?", "long": data + b"?"}.get(fault, data)
        status = 200
        if hub.has_ranges and "Range" in self.headers:
            first = int(self.headers["Range"].removeprefix("bytes=").rstrip("-"))
            headers["Content-Range"] = f"bytes {first}-{len(data) - 1}/{len(data)}"
            status, data = 206, data[first:]
        self.reply(status, headers, data, limit=1000 if fault == "cut" else None)

    def do_GET(self):
        hub = self.server.hub
        route, revision, name = re.fullmatch(
            r"(/bytes|.*?/resolve|.*?/revision)/([^/]+)/?(.*)", self.path
        ).groups()
        assert "%2F" not in name
        revision, name = unquote(revision), unquote(name)
        server = "store" if self.server is hub.store else "hub"
        token = self.headers["Authorization"]
        hub.requests.append(Request(server, self.command, name, self.headers["Range"], token))
        commit = hub.refs.get(revision, revision)
        if hub.status or (server == "hub" and hub.token and token != f"Bearer {hub.token}"):
            return self.reply(hub.status or 401)
        if route == f"/api/models/{REPOSITORY}/revision" and commit in hub.commits:
            files = [{"rfilename": name} for name, data in hub.commits[commit].items() if data is not None]
            return self.reply(
                200, body=hub.listing or json.dumps({"sha": commit, "siblings": files}).encode()
            )
        if route not in (f"/{REPOSITORY}/resolve", "/bytes") or commit not in hub.commits:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        data = hub.commits[commit].get(name)
        if data is None:
            return self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        tag = f'"{etag(name, data)}"'
        if server == "store":
            return self.send_file(name, data, {"ETag": '"the-store-has-its-own"'})
        headers = {"X-Repo-Commit": commit, **hub.headers.get(name, {})}
        if route == "/bytes" or not hub.redirects:
            return self.send_file(name, data, {"ETag": f"W/{tag}", **headers})
        location = f"/bytes/{commit}/{quote(name)}"
        if not name.endswith(LARGE):
            return self.reply(307, {"Location": location, "X-Linked-Etag": tag, **headers}, b"Moved")
        linked = {"Location": hub.url(hub.store) + location, "X-Linked-Etag": tag, "X-Linked-Size": len(data)}
        self.reply(302, linked | headers, b"Found")

    do_HEAD = do_GET


class Server(ThreadingHTTPServer):
    def handle_error(self, *_):
        """A client may hang up at any time."""


class MockHub:
    def __init__(self, certificate=None, store_host="127.0.0.1"):
        self.commits, self.refs, self.requests = {}, {}, []
        self.faults = defaultdict(list)  # for each file, what befalls its next downloads
        self.headers = {}  # for each file, those to replace
        self.status = self.token = self.listing = None
        self.redirects = self.has_ranges = True
        self.scheme = "https" if certificate else "http"
        self.main, self.store = self.start(certificate, "127.0.0.1"), self.start(certificate, store_host)

    def start(self, certificate, host):
        server = Server((host, 0), Handler)
        server.hub = self
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        return server

    def stop(self):
        for server in (self.main, self.store):
            server.shutdown()
            server.server_close()

    def url(self, server=None):
        return "{}://{}:{}".format(self.scheme, *(server or self.main).server_address)

    def publish(self, files, revision="main"):
        commit = hashlib.sha1(b"%d" % len(self.commits)).hexdigest()
        self.commits[commit], self.refs[revision] = dict(files), commit
        return commit

    def downloads(self):
        return {request.name for request in self.requests if request.method == "GET"}
