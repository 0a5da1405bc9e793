"""A loopback proxy before the bucket's emulator, with the faults of a real link and a real service."""

import contextlib
import http.client
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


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
        """What arrives of a body."""
        if self.cuts:
            body = body[: self.cuts.pop(0)]
        elif self.garbles:
            self.garbles -= 1
            body = body[:-1] + bytes([body[-1] ^ 1])
        self.carried.append(len(body))
        time.sleep(len(body) / self.bytes_a_second)
        return body


@contextlib.contextmanager
def serving(behind):
    link = Link()

    class Handler(BaseHTTPRequestHandler):
        def relay(self):
            length = int(self.headers.get("Content-Length", 0))
            sent = self.rfile.read(length)
            if status := link.refuse(self.command, self.path):
                return self.send_error(status)
            if self.command == "PUT" and sent and len(sent := link.carry(sent)) < length:
                return None
            with contextlib.closing(http.client.HTTPConnection(behind.removeprefix("http://"))) as emulator:
                emulator.request(self.command, self.path, sent, dict(self.headers))
                answer = emulator.getresponse()
                body = answer.read()
            self.send_response_only(answer.status)
            for header in answer.getheaders():
                self.send_header(*header)
            self.end_headers()
            return self.wfile.write(link.carry(body) if "alt=media" in self.path and body else body)

        do_GET = do_POST = do_PUT = do_DELETE = relay

        def log_message(self, *details):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        link.url = f"http://127.0.0.1:{server.server_port}"
        yield link
        server.shutdown()
