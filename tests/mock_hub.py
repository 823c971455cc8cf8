"""As much of the Hugging Face hub as its client needs, on loopback, with a record of the requests."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

NAME = "org/tiny"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions = {}  # a branch or a commit -> the commit and its files
        self.requests = []  # method, path, bytes of the file that were sent
        self.gated = False
        self.drops = {}  # a file -> how many of its downloads break off halfway
        self.status = None  # answer everything with this
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, folder, branch="main"):
        files = {path.name: path.read_bytes() for path in folder.iterdir()}
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        self.revisions[branch] = self.revisions[commit] = commit, files
        return commit

    def sent(self):
        """How many bytes of each file went out."""
        totals = {}
        for method, path, size in self.requests:
            if method == "GET" and "/resolve/" in path:
                name = path.rpartition("/")[2]
                totals[name] = totals.get(name, 0) + size
        return totals

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        found = re.fullmatch(rf"(?:/api/models)?/{NAME}(?:/(revision|tree|resolve)/([^/]+)/?(.*))?", path)
        if hub.status or not found:
            return self._reply(hub.status or 401)
        kind, revision, name = found.groups()
        if (revision or "main") not in hub.revisions:
            return self._reply(404, {"X-Error-Code": "RevisionNotFound"})
        commit, files = hub.revisions[revision or "main"]
        if kind == "tree":
            listing = [{"type": "file", "path": x, "size": len(files[x]), "oid": _digest(files[x])} for x in files]
            return self._reply(200, {}, json.dumps(listing).encode())
        if kind != "resolve":
            siblings = [{"rfilename": x} for x in files]
            return self._reply(200, {}, json.dumps({"id": NAME, "sha": commit, "siblings": siblings}).encode())
        if hub.gated:
            return self._reply(401, {"X-Error-Code": "GatedRepo"})
        if name not in files:
            return self._reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        data, headers = files[name], {"X-Repo-Commit": commit, "ETag": f'"{_digest(files[name])}"'}
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        start, stop = (int(span[1]), min(int(span[2] or len(data)) + 1, len(data))) if span else (0, len(data))
        if span:
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
        drop = self.command == "GET" and stop == len(data) and hub.drops.get(name, 0) > 0
        if drop:
            hub.drops[name] -= 1
        return self._reply(206 if span else 200, headers, data[start:stop], drop)

    do_HEAD = do_GET

    def _reply(self, status, headers=None, body=b"", drop=False):
        sent = b"" if self.command == "HEAD" else body[: len(body) // 2] if drop else body
        self.server.requests.append((self.command, unquote(urlsplit(self.path).path), len(sent)))
        self.send_response(status)
        for key, value in {**(headers or {}), "Content-Length": len(body)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(sent)

    def log_message(self, *_):
        pass


def _digest(data):
    return hashlib.sha1(data).hexdigest()
