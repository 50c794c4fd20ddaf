"""An OpenAI-compatible chat server on loopback that says what it is told to. It proves plumbing, never search."""

import asyncio
import json
import textwrap
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HANG_UP = object()


@dataclass
class Refusal:
    status: int
    message: str = "refused"
    headers: dict = field(default_factory=dict)
    body: object = None


class Stream:
    """A 200 with these events. Bytes are sent as they are, and a function is called in its turn."""

    def __init__(self, *events):
        self.events = events


def chunk(finish_reason=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}


def event(data):
    return f"data: {data if isinstance(data, str) else json.dumps(data)}\n\n"


@dataclass
class CutOff:
    text: str


def fenced(code, language="python"):
    return f"Try this.\n\n```{language}\n{textwrap.dedent(code).strip(chr(10)).rstrip()}\n```\n"


def answer(value):
    return fenced(f"def answer():\n    return {value}")


def edit(search, replace, path="main.py"):
    return f"{path}\n<<<<<<< SEARCH\n{search}\n=======\n{replace}\n>>>>>>> REPLACE\n"


class ScriptedModel(ThreadingHTTPServer):
    daemon_threads = True
    request_queue_size = 512

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Chat)
        self.url = f"http://127.0.0.1:{self.server_address[1]}/v1"
        self.requests, self.authorizations, self.paths, self.headers = [], [], [], []
        self.usage = {"prompt_tokens": 20, "completion_tokens": 10, "cost": 0.002}
        self._turn = threading.Lock()
        self.script(answer(7))

    def script(self, *replies):
        """The last reply repeats. A function is called with the request's number and body."""
        self._replies, self._first = replies, len(self.requests)

    @property
    def prompts(self):
        return [prompt_of(request) for request in self.requests]

    def reply_to(self, request, path, headers):
        with self._turn:
            number = len(self.requests)
            self.requests.append(request)
            self.authorizations.append(headers["Authorization"])
            self.paths.append(path)
            self.headers.append(headers)
        reply = self._replies[min(number - self._first, len(self._replies) - 1)]
        return reply(number, request) if callable(reply) else reply


def prompt_of(request):
    contents = (message["content"] for message in request["messages"])
    return "\n".join(each if isinstance(each, str) else "".join(part["text"] for part in each) for each in contents)


class _Chat(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_POST(self):
        content = self.rfile.read(int(self.headers["Content-Length"]))
        request = json.loads(content) if content.startswith(b"{") else content  # A sign-in sends a form.
        reply = self.server.reply_to(request, self.path, self.headers)
        if reply is HANG_UP:
            self.close_connection = True
        elif isinstance(reply, Refusal):
            self._respond(reply.status, reply.body or {"error": {"message": reply.message}}, reply.headers)
        elif isinstance(reply, Stream):
            self._stream(reply)
        else:
            text, reason = (reply.text, "length") if isinstance(reply, CutOff) else (reply, "stop")
            head = {"id": "1", "model": request["model"]}
            if request.get("stream"):
                events = [chunk(content=text), chunk(reason), {**head, "choices": [], "usage": self.server.usage}]
                self._respond(200, "".join(map(event, [*events, "[DONE]"])), {"Content-Type": "text/event-stream"})
            else:
                choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": reason}
                self._respond(200, {**head, "choices": [choice], "usage": self.server.usage}, {})

    def _stream(self, stream):
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for each in stream.events:
            if each is HANG_UP:
                self.close_connection = True
                return
            if callable(each):
                each()
            else:
                content = each if isinstance(each, bytes) else event(each).encode()
                self.wfile.write(b"%x\r\n%s\r\n" % (len(content), content))
        self.wfile.write(b"0\r\n\r\n")

    def _respond(self, status, body, headers):
        content = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", **headers, "Content-Length": len(content)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass


def ask(endpoint, *messages, **keywords):
    """One request through Evolve's client."""
    from evolve.proposers.llm.client import ModelClient
    from evolve.proposers.llm.reply import Message

    async def asking():
        client = ModelClient(endpoint, **keywords)
        try:
            return await client.ask(messages or [Message("user", "Hello")])
        finally:
            await client.close()

    return asyncio.run(asking())


@contextmanager
def serving():
    with ScriptedModel() as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
