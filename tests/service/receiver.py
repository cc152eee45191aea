"""A server that records what it is sent."""

import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Receiver(ThreadingHTTPServer):
    """Answers each path with its `statuses` in turn, and then with 200."""

    def __init__(self, secret=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.secret = f"http://127.0.0.1:{self.server_port}", secret
        self.statuses, self.requests = defaultdict(list), defaultdict(list)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        path = self.path.partition("?")[0]
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests[path].append((dict(self.headers), body))
        statuses = self.server.statuses[path]
        self.send_response(statuses.pop(0) if statuses else 200)
        self.send_header("Location", "/redirected")
        self.end_headers()

    do_GET = do_POST

    def log_message(self, *_):
        pass
