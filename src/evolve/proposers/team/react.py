"""One role's turn, as DSPy's ReAct agent. Its requests leave through a function, never through an LM of its own."""

import json
import re
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import dspy

from evolve.proposers.llm.reply import Message, Reply

Ask = Callable[[Sequence[Message]], Awaitable[Reply]]

_CALL = re.compile(r"""<tool name=["']?([^\s"'<>]{1,200})["']?\s*(?:/>|>(.*?)(?:</tool>|(?=<tool name=)|\Z))""", re.S)
_FENCED_JSON = re.compile(r"\A```(?:json)?\s*(\{.*})\s*```\Z", re.S)
_FRAMES = re.compile(r"\n?Traceback \(most recent call last\):\n(?: .*\n)*")
_CALLS_IN_A_REPLY = 8
_HOW_TO_CALL = """Before you answer you may call tools. Write each call like this, then stop and wait for the results:
<tool name="NAME">{"argument": "value"}</tool>
A tool's first argument may stand there alone, as plain text. A reply without a call is your answer. The tools:"""
_NO_MORE_CALLS = "You may call no more tools. Give your answer now."


def tool_of(function: Callable[..., object]) -> Any:
    return dspy.Tool(function)


def tool_from(client: Any, listed: Any, server: str) -> Any:
    """One of an MCP server's tools, under a name that no other server's has."""
    return dspy.Tool.from_mcp_tool(client, listed).model_copy(update={"name": f"{server}.{listed.name}"})


async def answer(
    opening: Sequence[Message], tools: Sequence[Any], rounds: int, ask: Ask, shown: Callable[[str], str]
) -> Reply:
    """The first reply that calls no tool. Each tool's result passes through `shown` on its way to the model."""
    adapter = _Adapter(opening, tools, ask, shown)
    agent = dspy.ReAct("-> answer", tools=list(tools), max_iters=rounds if tools else 0)
    with dspy.context(adapter=adapter, lm=dspy.BaseLM("never-asked"), trace=None):
        await agent.acall()
    return adapter.last


class _Adapter(dspy.Adapter):  # type: ignore[misc]
    """Calls and answers are plain text, which any model can write, the log can hold, and code needs no escaping in."""

    last: Reply

    def __init__(self, opening: Sequence[Message], tools: Sequence[Any], ask: Ask, shown: Callable[[str], str]) -> None:
        super().__init__()
        self._opening, self._ask, self._shown = opening, ask, shown
        self._tools = {tool.name: tool for tool in tools}

    async def acall(
        self, lm: Any, lm_kwargs: dict[str, Any], signature: Any, demos: Any, inputs: dict[str, Any]
    ) -> list[dict[str, Any]]:
        must_answer = "tool_choice" in lm_kwargs
        self.last = await self._ask(self._messages(inputs["history"].messages, inputs["turn_budget"], must_answer))
        found = [] if must_answer else _CALL.findall(self.last.text.rpartition("</think>")[2])[:_CALLS_IN_A_REPLY]
        calls = [{"name": name, "args": self._arguments(name, body)} for name, body in found if name != "submit"]
        calls = calls or [{"name": "submit", "args": {"answer": self.last.text}}]
        return [{"next_thought": self.last.text, "tool_calls": dspy.ToolCalls.from_dict_list(calls)}]

    def _messages(self, history: Sequence[dict[str, Any]], turns_left: str, must_answer: bool) -> list[Message]:
        """Each prompt of a turn starts with the one before it, so providers can cache them."""
        system, *messages = self._opening
        listed = [f"- {name}: {tool.desc} Arguments: {json.dumps(tool.args)}" for name, tool in self._tools.items()]
        offer = "\n".join(["\n", _HOW_TO_CALL, *listed]) if listed else ""
        for event, after in zip(history, [*history[1:], None], strict=False):
            results = [self._result(each) for each in event["tool_calls"].tool_call_results.tool_call_results]
            closing = after["turn_budget"] if after else _NO_MORE_CALLS if must_answer else turns_left
            messages += [Message("assistant", event["next_thought"]), Message("user", "\n".join([*results, closing]))]
        return [Message("system", system.text + offer), *messages]

    def _result(self, result: Any) -> str:
        parts = result.value if isinstance(result.value, list) else [result.value]
        text = "\n".join(part if isinstance(part, str) else "(something that is not text)" for part in parts)
        text = _FRAMES.sub("", text) if result.is_error else text
        return f'<result name="{result.name}">\n{self._shown(text)}\n</result>'

    def _arguments(self, name: str, body: str) -> dict[str, Any]:
        try:
            arguments = json.loads(_FENCED_JSON.sub(r"\1", body.strip()) or "{}")
        except (ValueError, RecursionError):
            arguments = None
        if isinstance(arguments, dict):
            return arguments
        first = next(iter(self._tools[name].args), None) if name in self._tools else None
        return {first: body.strip("\n")} if first else {}
