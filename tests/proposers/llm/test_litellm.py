"""Bedrock's Converse API on loopback, through the real LiteLLM. It needs the `litellm` extra."""

import json
import struct
import zlib
from importlib.util import find_spec

import dspy
import pytest
import scripted
from scripted import HANG_UP, Refusal, Stream

from evolve.errors import DSPyError
from evolve.proposers.llm.endpoint import Endpoint
from evolve.proposers.llm.reply import Message

pytestmark = [
    pytest.mark.skipif(not find_spec("litellm"), reason="LiteLLM is not installed"),
    pytest.mark.usefixtures("no_waiting"),
]
NAME = "bedrock/us.anthropic.claude-opus-5"


def frame(name, kind="event", **payload):
    """One message of AWS's binary event stream."""
    fields = {f":{kind}-type": name, ":message-type": kind}
    headers = b"".join(
        bytes([len(key)]) + key.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
        for key, value in fields.items()
    )
    body = json.dumps(payload).encode()
    lengths = struct.pack(">II", 16 + len(headers) + len(body), len(headers))
    message = lengths + struct.pack(">I", zlib.crc32(lengths)) + headers + body
    return message + struct.pack(">I", zlib.crc32(message))


USAGE = {"inputTokens": 1000, "outputTokens": 100, "totalTokens": 1100}
BEGINNING = [
    frame("messageStart", role="assistant"),
    frame("contentBlockDelta", contentBlockIndex=0, delta={"reasoningContent": {"text": "Hmm."}}),
    frame("contentBlockDelta", contentBlockIndex=1, delta={"text": "Fine"}),
]
WHOLE = Stream(
    *BEGINNING,
    frame("contentBlockStop", contentBlockIndex=1),
    frame("messageStop", stopReason="end_turn"),
    frame("metadata", usage=USAGE, metrics={"latencyMs": 1}),
)


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    with scripted.serving() as made:
        made.root = made.url.removesuffix("/v1")
        yield made


def ask(server):
    keys = {"AWS_ACCESS_KEY_ID": "mine", "AWS_SECRET_ACCESS_KEY": "b", "AWS_REGION": "us-east-1"}
    endpoint = Endpoint(model=NAME, variables={**keys, "AWS_ENDPOINT_URL": server.root})
    return scripted.ask(endpoint, Message("user", "The goal. The code.", "The goal. "))


def test_a_reply_with_reasoning_is_read_and_the_stable_start_is_marked(server):
    server.script(WHOLE)
    reply = ask(server)
    assert (reply.text, reply.usage.output_tokens, reply.usage.estimated) == ("Fine", 100, 0)
    assert reply.usage.cost_usd > 0 and "cachePoint" in server.requests[0]["messages"][0]["content"][1]


@pytest.mark.parametrize("ending", [HANG_UP, frame("modelStreamErrorException", "exception", message="It broke")])
def test_a_reply_that_breaks_off_counts_as_a_billed_try(server, ending):
    server.script(Stream(*BEGINNING, ending))
    with pytest.raises(DSPyError, match="tried 3 times"):
        ask(server)


def test_a_dspy_lm_whose_stream_dspy_cannot_read_is_asked_for_whole_replies(server):
    message = {"role": "assistant", "content": [{"text": "Fine"}]}
    server.script(WHOLE, Refusal(200, body={"output": {"message": message}, "stopReason": "end_turn", "usage": USAGE}))
    lm = dspy.LM(NAME, api_base=server.root, api_key="token")
    assert scripted.ask(Endpoint(model=NAME, lm=lm)).text == "Fine"
