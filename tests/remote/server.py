"""An HTTP server for a folder, on 127.0.0.1, that can be slow and can fail."""

import html
import os
import re
import socket
import threading
import time
from contextlib import suppress
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit


class Request(NamedTuple):
    """A path under the folder, and the bytes of it that were asked for and are there."""

    path: str
    start: int
    size: int


class Server(ThreadingHTTPServer):
    """`fault(request)` may give an HTTP status, "cut", "stall", "drop", "whole" or "shifted"."""

    request_queue_size = 256

    def __init__(self, folder, delay=0.0, rate=float("inf")):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.delay, self.rate = Path(folder), delay, rate
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.log, self.fault = [], lambda request: None
        #: Whether it lists folders, and how it says which version of a file it sends.
        self.lists, self.tags = True, ["ETag", "Last-Modified"]
        #: Text that a request's query or headers must have.
        self.password = ""
        self.ended, self.connections = threading.Event(), set()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.ended.set()
        self.shutdown()
        self.server_close()
        for connection in list(self.connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def handle_error(self, request, client_address):
        """A client may hang up at any moment."""

    def url_of(self, path):
        return f"{self.url}/{quote(Path(path).relative_to(self.folder).as_posix(), '/*')}"

    def sent(self):
        """Return the bytes that have been asked for since the last call."""
        log, self.log = self.log, []
        return sum(request.size for request in log)


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def handle(self):
        self.server.connections.add(self.connection)
        try:
            super().handle()
        finally:
            self.server.connections.discard(self.connection)

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        server, name = self.server, unquote(urlsplit(self.path).path).lstrip("/")
        time.sleep(server.delay)
        if server.password not in f"{self.path} {self.headers}":
            return self._text(403)
        if (path := server.folder / name).is_file():
            with open(path, "rb") as file:
                return self._file(name, file)
        server.log.append(request := Request(name, 0, 0))
        if isinstance(fault := server.fault(request), int):
            return self._text(fault)
        if not (path.is_dir() and server.lists):
            return self._text(404)
        names = (each.name + "/" * each.is_dir() for each in path.iterdir())
        links = (f'<a href="{quote(each)}">{html.escape(each)}</a>' for each in names)
        return self._text(200, f"<html>{''.join(links)}</html>")

    do_HEAD = do_GET

    def _file(self, name, file):
        server, stat = self.server, os.fstat(file.fileno())
        start, stop = 0, stat.st_size
        if asked := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", "")):
            start = int(asked[1]) if asked[1] else max(0, stop - int(asked[2]))
            stop = min(stop, int(asked[2]) + 1) if asked[1] and asked[2] else stop
        server.log.append(Request(name, start, max(0, stop - start) * (self.command == "GET")))
        if (fault := server.fault(Request(name, start, stop - start))) == "drop":
            self.close_connection = True
            return
        if isinstance(fault, int) or (asked and start >= stop):
            self._text(fault or 416)
            return
        if fault == "whole":
            asked, start, stop = None, 0, stat.st_size
        start += fault == "shifted" and bool(asked)
        headers = {"Content-Length": stop - start, "Accept-Ranges": "bytes"}
        if asked:
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{stat.st_size}"
        tags = {"ETag": f'"{stat.st_ino}-{stat.st_mtime_ns}"'}
        tags["Last-Modified"] = formatdate(stat.st_mtime, usegmt=True)
        headers |= {name: tags[name] for name in server.tags}
        self._head(206 if asked else 200, headers)
        if fault in ("cut", "stall"):
            stop, self.close_connection = (start + stop) // 2, True
        if self.command == "GET" and stop > start:
            time.sleep((stop - start) / server.rate)
            self.connection.sendfile(file, start, stop - start)
        if fault == "stall":
            server.ended.wait()

    def _text(self, status, text=""):
        self._head(status, {"Content-Length": len(text.encode()), "Content-Type": "text/html"})
        if self.command == "GET":
            self.wfile.write(text.encode())

    def _head(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
