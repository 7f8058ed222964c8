"""Servers on loopback: files over HTTP with faults on demand, and a stand-in for the Hugging Face Hub."""

import hashlib
import json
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
        if isinstance(fault, int):
            return self.reply(fault, Retry_After=0)
        content, status = path.read_bytes(), 200
        headers["ETag"] = f'"{hashlib.sha1(content).hexdigest()}"'
        if "Range" in self.headers and not server.ignores_ranges:
            first, _, last = self.headers["Range"].removeprefix("bytes=").partition("-")
            first, last = int(first), min(int(last or len(content)), len(content) - 1)
            headers["Content_Range"] = f"bytes {first}-{last}/{len(content)}"
            content, status = content[first : last + 1], 206
        body = content if fault is None else content[: len(content) // 3]
        if self.command == "GET" and path.suffix == ".tar":
            server.sent[name] += len(body)
            server.fetches[name] += 1
        self.reply(status, body, Content_Length=len(content), **headers)
        if fault == "stall":
            time.sleep(1)
        if fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()


class FileServer(ThreadingHTTPServer):
    """`faults[name]` lists what its next GETs meet: a status, "short", "reset" or "stall"."""

    request_queue_size = 128
    delay_s, lists, ignores_ranges, refuses_head = 0, True, False, False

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
    """One private data set, org/name, whose files are the server's root."""

    TOKEN, COMMIT = "hf_" + "t" * 34, "c" * 40

    def entry(self, path):
        name = str(path.relative_to(self.server.root))
        if path.is_dir():
            return {"type": "directory", "path": name, "oid": "0" * 40, "size": 0}
        return {
            "type": "file",
            "path": name,
            "oid": hashlib.sha1(path.read_bytes()).hexdigest(),
            "size": path.stat().st_size,
        }

    def send_json(self, value):
        self.reply(200, json.dumps(value).encode(), Content_Type="application/json")

    def do_GET(self):
        url, root = urlsplit(self.path), self.server.root
        parts = unquote(url.path).strip("/").split("/")
        if self.headers.get("Authorization") != f"Bearer {self.TOKEN}":
            return self.reply(401, X_Error_Code="RepoNotFound")
        if parts[:4] == ["datasets", "org", "name", "resolve"]:
            return self.send_file("/".join(parts[5:]), X_Repo_Commit=self.COMMIT)
        if parts[:4] != ["api", "datasets", "org", "name"]:
            return self.reply(404, X_Error_Code="RepoNotFound")
        if parts[4:5] == ["tree"]:
            if not (folder := root.joinpath(*parts[6:])).is_dir():
                return self.reply(404, X_Error_Code="EntryNotFound")
            recursive = parse_qs(url.query).get("recursive", [""])[0].lower() == "true"
            return self.send_json([self.entry(path) for path in sorted(folder.glob("**/*" if recursive else "*"))])
        if parts[4:5] == ["paths-info"]:
            names = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            return self.send_json([self.entry(root / name) for name in names if (root / name).exists()])
        return self.send_json({"id": "org/name", "sha": self.COMMIT, "private": True})

    do_POST = do_GET
