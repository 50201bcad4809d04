"""A web server on loopback that can misbehave on request."""

import threading
from collections import defaultdict, deque
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        site, path = self.server, self.path.lstrip("/")
        site.requests.append((path, self.headers.get("Range")))
        fault = site.faults[path].popleft() if site.faults[path] else None
        site.logins.append(self.headers.get("Authorization"))
        if isinstance(fault, tuple):  # a status, and its headers
            self.send_response(fault[0])
            for name, value in (fault[1] | {"Content-Length": "0"}).items():
                self.send_header(name, value)
            return self.end_headers()
        if fault == "stall":
            return site.closing.wait()
        if any(name.startswith(f"{path}?key=") for name in site.files):  # it needs a key
            return self.send_error(403)
        if fault == "busy" or path not in site.files or "urllib" in self.headers["User-Agent"]:
            return self.send_error(503 if fault else 404)
        content, start = site.files[path], 0
        if self.headers.get("Range") and fault != "no ranges":
            start = int(self.headers["Range"].removeprefix("bytes=").rstrip("-"))
            if start >= len(content):
                self.send_response(416)
                self.send_header("Content-Range", f"bytes */{len(content)}")
                return self.end_headers()
        body = content[start : start + 2 if fault == "short range" else None]
        self.send_response(206 if start else 200)
        if start:
            self.send_header(
                "Content-Range", f"bytes {start}-{start + len(body) - 1}/{len(content)}"
            )
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        harmed = {"cut": body[: len(body) // 2], "corrupt": body[:-30] + b"?" + body[-29:]}
        return self.wfile.write(harmed.get(fault, body))

    def log_message(self, *arguments):
        pass


@contextmanager
def serving():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as site:
        site.files, site.faults, site.requests = {}, defaultdict(deque), []
        site.logins = []
        site.closing = threading.Event()
        site.url = f"http://127.0.0.1:{site.server_port}"
        threading.Thread(target=site.serve_forever, args=(0.01,), daemon=True).start()
        yield site
        site.closing.set()
        site.shutdown()
