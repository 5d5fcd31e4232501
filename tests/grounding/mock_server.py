"""An OpenAI-compatible server on loopback, for the failures that a real one will not give."""

import base64
import io
import json
import math
import threading
import time
from dataclasses import dataclass
from functools import cached_property
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from PIL import Image


@dataclass
class Asked:
    body: dict
    headers: dict

    @property
    def parts(self):
        return self.body["messages"][0]["content"]

    @property
    def text(self):
        return "".join(part.get("text", "") for part in self.parts)

    @property
    def urls(self):
        return tuple(part["image_url"]["url"] for part in self.parts if "image_url" in part)

    @cached_property
    def images(self):
        return [Image.open(io.BytesIO(base64.b64decode(u.split(",")[1]))) for u in self.urls]

    @property
    def is_red(self):
        return any((np.asarray(image) == (255, 0, 0)).all(axis=2).any() for image in self.images)


def completion(text, *positions, finish="stop", model="toy", **message):
    """Each position is its tokens' probabilities, with the written one first."""
    tops = [[{"token": t, "logprob": math.log(p)} for t, p in own.items()] for own in positions]
    logprobs = {"content": [top[0] | {"top_logprobs": top} for top in tops]} if tops else None
    choice = {"message": {"content": text, **message}, "finish_reason": finish}
    usage = {"prompt_tokens": 10, "completion_tokens": 2}
    return {"model": model, "choices": [choice | {"logprobs": logprobs}], "usage": usage}


def sees_red(asked, **options):
    said, other = ("Yes", "No") if asked.is_red else ("No", "Yes")
    listed = [{said: 0.8, other: 0.1, "The": 0.01}] if asked.body.get("logprobs") else []
    return completion(said, *listed, **options)


class MockServer(ThreadingHTTPServer):
    """`answers(asked)` gives a completion; or a status, a body and headers; or None to hang up."""

    request_queue_size, first_page = 128, None

    def __init__(self, answers=sees_red, *, keep=True):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answers, self.asked, self.keep = answers, [], keep
        self.pages = {"/v1/models": {"data": [{"id": "toy"}]}}
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.socket.close()

    def handle_error(self, request, client_address):
        """A client that has been stopped leaves broken pipes."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm, wbufsize = "HTTP/1.1", True, -1

    def do_GET(self):
        self.server.first_page = self.server.first_page or time.monotonic()
        page = self.server.pages.get(self.path.partition("?")[0])
        self._send(*((200, page) if page else (404, "Not found")))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        asked = Asked(body, dict(self.headers))
        if self.server.keep:
            self.server.asked.append(asked)
        known = self.path.startswith("/v1/chat/completions")
        answer = self.server.answers(asked) if known else (404, "Not found")
        if answer is None:
            self.close_connection = True
        else:
            self._send(*((200, answer) if isinstance(answer, dict) else answer))

    def _send(self, status, body, headers=()):
        content = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass
