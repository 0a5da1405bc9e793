"""A loopback proxy before the bucket's emulator, with the faults of a real link and a real service."""

import contextlib
import http.client
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PIECE = 1 << 18


class Link:
    """`refuse` sees every request. The rest touches only the bodies that carry an object's bytes."""

    def __init__(self):
        self.url = ""
        self.refuse = lambda method, path: None  # or an HTTP status
        self.bytes_a_second = float("inf")
        self.cuts = []  # after how many bytes each of the next bodies is cut off
        self.garbles = 0  # how many of the next whole bodies have their last byte changed
        self.carried = []  # the length of each body, as far as it went

    def carry(self, body):
        """What arrives of a body, a piece at a time."""
        if self.cuts:
            body = body[: self.cuts.pop(0)]
        elif self.garbles:
            self.garbles -= 1
            body = body[:-1] + bytes([body[-1] ^ 1])
        self.carried.append(len(body))
        for first in range(0, len(body), PIECE):
            time.sleep(PIECE / self.bytes_a_second)
            yield body[first : first + PIECE]


@contextlib.contextmanager
def serving(behind):
    link = Link()

    class Handler(BaseHTTPRequestHandler):
        def relay(self):
            length = int(self.headers.get("Content-Length", 0))
            sent = self.rfile.read(length)
            if status := link.refuse(self.command, self.path):
                return self.send_error(status)
            if self.command == "PUT" and sent and len(sent := b"".join(link.carry(sent))) < length:
                return None
            with contextlib.closing(http.client.HTTPConnection(behind.removeprefix("http://"))) as emulator:
                emulator.request(self.command, self.path, sent, dict(self.headers))
                answer = emulator.getresponse()
                body = answer.read()
            self.send_response_only(answer.status)
            for header in answer.getheaders():
                self.send_header(*header)
            self.end_headers()
            return self.wfile.writelines(link.carry(body) if "alt=media" in self.path and body else [body])

        do_GET = do_POST = do_PUT = do_DELETE = relay

        def log_message(self, *details):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        link.url = f"http://127.0.0.1:{server.server_port}"
        yield link
        server.shutdown()
