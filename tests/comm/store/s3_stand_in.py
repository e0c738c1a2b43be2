"""As much of S3 as a site uses, on loopback, with a link and refusals that a test sets."""

import contextlib
import math
import os
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

SECRET, SILENT = "stand-in-secret", "silent"
_STEP = 2**16


class StandIn(ThreadingHTTPServer):
    """``answer(request)`` may return ``SILENT``, or a status and a code to reply with."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Request)
        self.objects, self.parts, self.lock, self.ended = (
            {},
            {},
            threading.Lock(),
            threading.Event(),
        )
        self.answer = lambda request: None
        #: Bytes a second, shared by all bodies of over 64 KiB.
        self.rate, self.link = None, threading.Lock()
        self.in_flight = self.most_in_flight = 0
        #: The connection is closed after so many bytes of a reply.
        self.cuts_off_after = math.inf
        self.signed_by = []
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.place = {"endpoint": self.endpoint, "allow_http": True}
        self.options = self.place | {"access_key_id": "test", "secret_access_key": SECRET}

    def handle_error(self, *_):
        """Clients hang up on purpose."""


@contextlib.contextmanager
def serving(monkeypatch, home):
    """Also hides this machine's credentials, and gives clients no other place to ask for any."""
    for name in list(os.environ):
        if re.match("(?i)(AWS|GOOGLE|AZURE|HSGD)_|.*_proxy", name):
            monkeypatch.delenv(name)
    with StandIn() as server:
        monkeypatch.setenv("HOME", str(home))
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        monkeypatch.setenv("AWS_METADATA_ENDPOINT", server.endpoint)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.ended.set()
            server.shutdown()


class _Request(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def serve(self):
        url, server = urlsplit(self.path), self.server
        self.key = unquote(url.path)[1:].partition("/")[2]
        self.query = {k: v[0] for k, v in parse_qs(url.query, keep_blank_values=True).items()}
        self.kind = "LIST" if "list-type" in self.query else self.command
        self.kind = "DELETE" if "delete" in self.query else self.kind
        length = int(self.headers.get("Content-Length", 0))
        self.body = b"".join(self.rfile.read(stop - at) for at, stop in self.paced(length))
        server.signed_by.append(self.headers.get("Authorization", ""))
        if (answer := server.answer(self)) == SILENT:
            server.ended.wait(200)
            return
        with server.lock:
            status, body, headers = error(*answer) if answer else getattr(self, self.kind.lower())()
        self.send_response(status)
        usual = {"ETag": f'"{id(server.objects.get(self.key))}"'}
        usual |= {"Last-Modified": "Wed, 21 Oct 2015 07:28:00 GMT"}
        for name, value in (usual | {"Content-Length": len(body)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        for at, stop in self.paced(len(body) * (self.command != "HEAD")):
            if stop <= server.cuts_off_after:
                self.wfile.write(body[at:stop])
        self.close_connection |= len(body) > server.cuts_off_after

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def paced(self, size):
        server = self.server
        with server.lock:
            server.in_flight += size
            server.most_in_flight = max(server.most_in_flight, server.in_flight)
        for at in range(0, size, _STEP):
            if server.rate and size > _STEP:
                with server.link:
                    time.sleep(_STEP / server.rate)
            if at + _STEP >= size:
                with server.lock:
                    server.in_flight -= size
            yield at, min(at + _STEP, size)

    def get(self):
        if (data := self.server.objects.get(self.key)) is None:
            return error(404, "NoSuchKey")
        if "Range" not in self.headers:
            return 200, data, {}
        start, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        if start >= len(data):
            return error(416, "InvalidRange")
        last = min(last, len(data) - 1)
        return 206, data[start : last + 1], {"Content-Range": f"bytes {start}-{last}/{len(data)}"}

    head = get

    def put(self):
        if "partNumber" in self.query:
            self.server.parts.setdefault(self.key, {})[int(self.query["partNumber"])] = self.body
        elif "If-None-Match" in self.headers and self.key in self.server.objects:
            return error(412, "PreconditionFailed")
        else:
            self.server.objects[self.key] = self.body
        return 200, b"", {}

    def post(self):
        if "uploadId" in self.query:
            parts = self.server.parts.pop(self.key)
            self.server.objects[self.key] = b"".join(parts[at] for at in sorted(parts))
        return 200, b"<Result><UploadId>1</UploadId><ETag>0</ETag></Result>", {}

    def delete(self):
        keys = re.findall("<Key>(.*?)</Key>", self.body.decode())
        for key in keys or [self.key] * ("uploadId" not in self.query):
            self.server.objects.pop(key, None)
        gone = "".join(f"<Deleted><Key>{key}</Key></Deleted>" for key in keys)
        return 200, f"<DeleteResult>{gone}</DeleteResult>".encode(), {}

    def list(self):
        found = "".join(
            f"<Contents><Key>{key}</Key><Size>{len(data)}</Size><ETag>{hash(data)}</ETag>"
            "<LastModified>2015-10-21T07:28:00Z</LastModified></Contents>"
            for key, data in sorted(self.server.objects.items())
            if key.startswith(self.query.get("prefix", ""))
        )
        return 200, f"<ListBucketResult>{found}</ListBucketResult>".encode(), {}


def error(status, code):
    """As Amazon's, it has its code on the second line, and repeats what it was sent."""
    text = f'<?xml version="1.0"?>\n<Error><Code>{code}</Code><Message>{SECRET}</Message></Error>'
    return status, text.encode(), {}
