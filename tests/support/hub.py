"""As much of Hugging Face as a download needs, on loopback, with faults to order."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def _digest(data):
    return hashlib.sha256(data).hexdigest()


def _commit(files):
    return _digest(repr(files).encode())[:40]


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}
        self.next_repos = {}
        """What a repository's main branch becomes once a file has been downloaded."""
        self.token = None
        self.missing = set()
        self.refusal = None
        """A status and a reason, for every download."""
        self.listed_bytes = None
        self.open = threading.Event()
        self.open.set()
        self.requests = 0
        self.downloads = []
        threading.Thread(target=self.serve_forever, daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0].removeprefix("/api/models")
        hub.requests += 1
        hub.open.wait()
        _, owner, name, verb, revision, *rest = path.split("/") + [""] * (4 - path.count("/"))
        files, file = hub.repos.get(f"{owner}/{name}"), "/".join(rest)
        if hub.downloads and revision != _commit(files):
            files = hub.next_repos.get(f"{owner}/{name}", files)
        if files is None or (hub.token and self.headers["Authorization"] != f"Bearer {hub.token}"):
            self._send(401, b"{}", {"X-Error-Code": "RepoNotFound"})
        elif verb == "refs":
            branch = {"name": "main", "targetCommit": _commit(files)}
            self._send(200, json.dumps({"branches": [branch]}).encode(), {})
        elif not verb:
            siblings = [
                {"rfilename": name, "size": hub.listed_bytes or len(data)}
                for name, data in files.items()
            ]
            self._send(
                200, json.dumps({"id": f"{owner}/{name}", "siblings": siblings}).encode(), {}
            )
        elif verb == "tree":
            listing = [
                {"type": "file", "path": name, "size": len(data), "oid": _digest(data)}
                for name, data in files.items()
            ]
            self._send(200, json.dumps(listing).encode(), {})
        elif hub.refusal:
            status, reason = hub.refusal
            self._send(status, b"{}", {"X-Error-Message": reason})
        elif file in hub.missing or file not in files:
            self._send(404, b"{}", {"X-Error-Code": "EntryNotFound"})
        else:
            hub.downloads += [file] * (self.command == "GET")
            headers = {"ETag": _digest(files[file]), "X-Repo-Commit": _commit(files)}
            self._send(200, files[file], headers)

    do_HEAD = do_GET

    def _send(self, status, body, headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
