"""An HTTP proxy on 127.0.0.1 that records requests, adds latency and injects faults."""

import http.client
import re
import socket
import struct
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

FOREVER = 1 << 60
_NOT_FORWARDED = {"connection", "expect", "transfer-encoding", "keep-alive"}


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    headers: dict
    """With names in lower case."""
    size: int

    def matches(self, pattern):
        return re.search(pattern, f"{self.method} {self.path}") is not None


@dataclass
class Fault:
    kind: int | str
    pattern: str
    times: int
    after: int
    body: bytes
    headers: dict
    when: Callable
    hits: int = 0


class Proxy(ThreadingHTTPServer):
    """Forwards to `upstream` while used as a context manager."""

    request_queue_size = 128

    def __init__(self, upstream, latency=0.0):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = urlsplit(upstream).netloc
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.latency = latency
        self.requests = []
        self.faults = []
        self.active = self.most_active = 0
        self.lock = threading.Lock()
        self.closing = threading.Event()

    def inject(
        self, kind, pattern="", *, times=1, after=0, body=b"", headers=None, when=lambda request: True
    ):
        """Spoil `times` requests whose "METHOD /path?query" matches, once `after` of them have passed.

        kind: a status to answer with `body` and `headers`; "reset" or "stall" instead of forwarding;
        "lose" to forward and drop the reply; "cut" or "freeze" to reset or stall halfway through the
        reply's body; "drip" to send the reply slowly. `when` is a further test of the request.
        """
        fault = Fault(kind, pattern, times, after, body, headers or {}, when)
        self.faults.append(fault)
        return fault

    def seen(self, pattern=""):
        return [request for request in self.requests if request.matches(pattern)]

    def fault_for(self, request):
        with self.lock:
            self.requests.append(request)
            for fault in self.faults:
                if fault.hits < fault.times and request.matches(fault.pattern) and fault.when(request):
                    fault.after -= 1
                    if fault.after < 0:
                        fault.hits += 1
                        return fault
        return None

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.link = http.client.HTTPConnection(self.server.upstream)
        with suppress(OSError, http.client.HTTPException):
            super().handle()
        self.link.close()

    def serve(self):
        proxy = self.server
        size = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(size)
        if len(body) < size or proxy.closing.is_set():
            return self.reset()
        headers = {name.lower(): value for name, value in self.headers.items()}
        fault = proxy.fault_for(Request(self.command, self.path, headers, size))
        with proxy.lock:
            proxy.active += 1
            proxy.most_active = max(proxy.most_active, proxy.active)
        time.sleep(proxy.latency)
        with proxy.lock:
            proxy.active -= 1
        kind = fault.kind if fault else None
        if isinstance(kind, int):
            self.start_reply(kind, [("Content-Length", len(fault.body)), *fault.headers.items()])
            return self.wfile.write(b"" if self.command == "HEAD" else fault.body)
        if kind in ("reset", "stall"):
            return self.reset(stall=kind == "stall")
        headers = {name: value for name, value in headers.items() if name not in _NOT_FORWARDED}
        self.link.request(self.command, self.path, body or None, headers)
        return self.relay(self.link.getresponse(), kind)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def relay(self, reply, kind):
        if kind is None and reply.length:
            self.start_reply(reply.status, reply.getheaders())
            buffer = memoryview(bytearray(min(reply.length, 1 << 20)))
            while count := reply.readinto(buffer):
                self.wfile.write(buffer[:count])
            return
        body = reply.read()
        if kind == "lose":
            self.reset()
            return
        length = [] if reply.getheader("Content-Length") else [("Content-Length", len(body))]
        self.start_reply(reply.status, [*reply.getheaders(), *length])
        if kind in ("cut", "freeze"):
            self.wfile.write(body[: len(body) // 2])
            # A reset makes the client's system drop what it has not yet read.
            time.sleep(0.05)
            self.reset(stall=kind == "freeze")
        elif kind == "drip":
            for tenth in range(10):
                time.sleep(0.15)
                self.wfile.write(body[len(body) * tenth // 10 : len(body) * (tenth + 1) // 10])
        else:
            self.wfile.write(body)

    def start_reply(self, status, headers):
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in _NOT_FORWARDED:
                self.send_header(name, str(value))
        self.end_headers()

    def reset(self, stall=False):
        if stall:
            self.server.closing.wait()
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close_connection = True
        self.rfile.close()
        self.connection.close()

    def log_message(self, *_):
        pass
