"""A lean chat server in a process of its own. Each reply makes `answer()` return a number that it never has before.

It finds the parent's code under the heading that the tool puts above it, and answers in the form that the tool asks
for. A prompt without that heading, such as a request for lessons, gets one bullet line.
"""

import asyncio
import json
import multiprocessing
import re
import socket
import time
from contextlib import contextmanager, suppress
from ctypes import Structure, c_double, c_int

HEADINGS = {
    "evolve": "# The code to improve\n",
    "openevolve": "# Current Program\n",
    "shinka": "# Current program\n",
    "gepa": "## Current Component\n",
}
IDEA = "Return another number."


class Tally(Structure):
    _fields_ = [("first_reply", c_double), *((name, c_int) for name in ("edits", "others", "now", "most_at_once"))]


def reply_to(tool, prompt, tally):
    code = re.search(r"```\w*\n(.*?)```", prompt.partition(HEADINGS[tool])[2], re.DOTALL)
    if not code:
        tally.others += 1
        return "- Some numbers score better than others."
    tally.edits += 1
    old, new = re.search(r"    return \d+", code[1])[0], f"    return {tally.edits}"
    block = f"<<<<<<< SEARCH\n{old}\n=======\n{new}\n>>>>>>> REPLACE"
    whole = f"```python\n{code[1].replace(old, new).rstrip()}\n```"
    if tool == "shinka":
        edit = f"<DIFF>\n{block}\n</DIFF>" if "<DIFF>" in prompt else f"<CODE>\n{whole}\n</CODE>"
        return f"<NAME>\nnumber\n</NAME>\n<DESCRIPTION>\n{IDEA}\n</DESCRIPTION>\n{edit}"
    return f"{IDEA}\n\n" + {"evolve": f"main.py\n{block}\n", "openevolve": block, "gepa": whole}[tool]


def serve(listener, tool, latency, tally):
    async def converse(reader, writer):
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                length = re.search(rb"(?i)content-length: *(\d+)", await reader.readuntil(b"\r\n\r\n"))[1]
                request = json.loads(await reader.readexactly(int(length)))
                prompt = "\n".join(message["content"] for message in request["messages"])
                text = reply_to(tool, prompt, tally)
                tally.now += 1
                tally.most_at_once = max(tally.most_at_once, tally.now)
                await asyncio.sleep(latency)
                tally.now -= 1
                tally.first_reply = tally.first_reply or time.monotonic()
                writer.write(response(request["model"], text, request.get("stream")))
        writer.close()

    async def forever():
        await (await asyncio.start_server(converse, sock=listener, backlog=512)).serve_forever()

    asyncio.run(forever())


def response(model, text, streams):
    message = {"role": "assistant", "content": text}
    choice = {"index": 0, "delta" if streams else "message": message, "finish_reason": "stop"}
    usage = {"prompt_tokens": 20, "completion_tokens": 10, "total_tokens": 30}
    reply = {"id": "1", "object": "chat.completion", "created": 1, "model": model, "choices": [choice], "usage": usage}
    body, kind = json.dumps(reply).encode(), b"application/json"
    if streams:
        body, kind = b"data: %s\n\ndata: [DONE]\n\n" % body, b"text/event-stream"
    return b"HTTP/1.1 200 OK\r\nContent-Type: %s\r\nContent-Length: %d\r\n\r\n%s" % (kind, len(body), body)


@contextmanager
def serving(tool, latency):
    """The server's address, and its tally in shared memory."""
    forking = multiprocessing.get_context("fork")
    tally = forking.RawValue(Tally)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server = forking.Process(target=serve, args=(listener, tool, latency, tally), daemon=True)
        server.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/v1", tally
        finally:
            server.kill()
            server.join()
