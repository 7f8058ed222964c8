"""Servers on loopback: files over HTTP with faults on demand, and a stand-in for the Hugging Face Hub."""

import gzip
import hashlib
import json
import math
import shutil
import socket
import struct
import threading
import time
from collections import Counter, defaultdict
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit


class FileHandler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            with suppress(ConnectionError):
                self.wfile.write(body)

    def do_GET(self):
        self.send_file(unquote(urlsplit(self.path).path).strip("/"))

    def do_HEAD(self):
        self.reply(403) if self.server.refuses_head else self.do_GET()

    def send_file(self, name, **headers):
        server, path = self.server, self.server.root / name
        server.requests.append((self.command, self.path, dict(self.headers)))
        time.sleep(server.delay_s)
        if path.is_dir() and server.lists:
            links = "".join(f'<a href="{quote(entry.name)}">x</a>' for entry in sorted(path.iterdir()))
            return self.reply(200, links.encode(), Content_Type="text/html")
        if not path.is_file():
            return self.reply(404)
        faults = server.faults[path.name]
        fault = faults.pop(0) if faults and self.command == "GET" else None
        if isinstance(fault, dict):
            return self.reply(429, **fault)
        if isinstance(fault, int):
            return self.reply(fault, Retry_After=0)
        content, status = path.read_bytes(), 200
        headers["ETag"] = server.etag(hashlib.sha1(content).hexdigest())
        if server.gzips_json and path.suffix == ".json":
            content, headers["Content_Encoding"] = gzip.compress(content), "gzip"
        if fault == "trickle":
            self.reply(200, Content_Length=len(content), **headers)
            for byte in content:
                self.wfile.write(bytes([byte]))
                time.sleep(0.05)
            return None
        if "Range" in self.headers and not server.ignores_ranges:
            first, _, last = self.headers["Range"].removeprefix("bytes=").partition("-")
            first, last = int(first), min(int(last or len(content)), len(content) - 1)
            headers["Content_Range"] = f"bytes {first}-{last}/{len(content)}"
            content, status = content[first : last + 1], 206
        body = content if fault is None else content[: len(content) // 3]
        if self.command == "GET" and path.suffix in (".tar", ".parquet", ".arrow"):
            server.sent[name] += len(body)
            server.fetches[name] += "Range" not in self.headers or path.suffix == ".tar"
        self.reply(status, body, Content_Length=len(content), **headers)
        if fault == "stall":
            time.sleep(1)
        if fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()


class FileServer(ThreadingHTTPServer):
    """`faults[name]` has what its next GETs meet: a status, a 429's headers, "short", "reset", "stall", "trickle"."""

    request_queue_size = 128
    delay_s, lists, ignores_ranges, refuses_head = 0, True, False, False

    gzips_json = False
    etag = staticmethod('"{}"'.format)

    def __init__(self, root, handler=FileHandler):
        super().__init__(("127.0.0.1", 0), handler)
        self.root, self.url = root, f"http://127.0.0.1:{self.server_port}"
        self.faults, self.sent, self.fetches, self.requests = defaultdict(list), Counter(), Counter(), []

    def handle_error(self, *_):
        pass

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class HubHandler(FileHandler):
    """One private data set, org/name. Listings come in pages, and API calls count against a quota."""

    def entry(self, path, root):
        name = str(path.relative_to(root))
        if path.is_dir():
            return {"type": "directory", "path": name, "oid": "0" * 40, "size": 0}
        oid = hashlib.sha1(path.read_bytes()).hexdigest()
        return {"type": "file", "path": name, "oid": oid, "size": path.stat().st_size}

    def send_json(self, value, **headers):
        self.reply(200, json.dumps(value).encode(), Content_Type="application/json", **headers)

    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        parts = [unquote(part) for part in url.path.strip("/").split("/")]
        if self.headers.get("Authorization") != f"Bearer {hub.TOKEN}":
            return self.reply(401, X_Error_Code="RepoNotFound")
        if parts[:4] == ["datasets", "org", "name", "resolve"]:
            commit = hub.commit_of(parts[4])
            return self.send_file("/".join([commit, *parts[5:]]), X_Repo_Commit=commit)
        if parts[:4] != ["api", "datasets", "org", "name"]:
            return self.reply(404, X_Error_Code="RepoNotFound")
        if (wait_s := hub.spend_api_call(self.path)) is not None:
            return self.reply(429, RateLimit=f'"api";r=0;t={wait_s}')
        if not (root := hub.root / hub.commit_of(parts[5])).is_dir():
            return self.reply(404, X_Error_Code="RevisionNotFound")
        if parts[4] == "revision":
            return self.send_json({"id": "org/name", "sha": root.name})
        if not (folder := root.joinpath(*parts[6:])).is_dir():
            return self.reply(404, X_Error_Code="EntryNotFound")
        query = parse_qs(url.query)
        paths = sorted(folder.glob("**/*" if query["recursive"][0].lower() == "true" else "*"))
        start = int(query.get("cursor", [0])[0])
        end = start + hub.page_size
        following = f'<{hub.url}{url.path}?recursive={query["recursive"][0]}&cursor={end}>; rel="next"'
        links = {"Link": following} if end < len(paths) else {}
        return self.send_json([self.entry(path, root) for path in paths[start:end]], **links)


class Hub(FileServer):
    """Each commit is a folder under `root`."""

    TOKEN = "hf_" + "t" * 34
    page_size, quota, window_s = 1000, 500, 300

    def __init__(self, root):
        super().__init__(root, HubHandler)
        self.commits, self.api_calls, self.refusals = [], [], 0

    def push(self, folder):
        self.commits.append(f"{len(self.commits):040x}")
        shutil.copytree(folder, self.root / self.commits[-1])

    def commit_of(self, revision):
        return self.commits[-1] if revision == "main" else revision

    def spend_api_call(self, path):
        """Return the seconds until the quota is renewed, if it is used up."""
        recent = [at for at, _ in self.api_calls if at > time.monotonic() - self.window_s]
        if len(recent) >= self.quota:
            self.refusals += 1
            return math.ceil(recent[0] + self.window_s - time.monotonic())
        self.api_calls.append((time.monotonic(), path))
        return None
