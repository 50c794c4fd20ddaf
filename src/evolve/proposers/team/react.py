"""Runs one turn of a role as a DSPy ReAct agent. Requests go through the caller's function, not a DSPy LM."""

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


def wrap_function(function: Callable[..., object]) -> Any:
    """Make a DSPy tool from a function. The model is shown the function's name, arguments and docstring."""
    return dspy.Tool(function)


def wrap_mcp_tool(client: Any, listed: Any, server: str) -> Any:
    """Make a DSPy tool from an MCP server's tool. Its name starts with the server's, so that it is unique."""
    return dspy.Tool.from_mcp_tool(client, listed).model_copy(update={"name": f"{server}.{listed.name}"})


async def run_agent(
    opening: Sequence[Message], tools: Sequence[Any], rounds: int, ask: Ask, filter_result: Callable[[str], str]
) -> Reply:
    """Run tools until a reply calls none, and return that reply. Each result passes through `filter_result`."""
    adapter = _TextToolAdapter(opening, tools, ask, filter_result)
    agent = dspy.ReAct("-> answer", tools=list(tools), max_iters=rounds if tools else 0)
    with dspy.context(adapter=adapter, lm=dspy.BaseLM("never-asked"), trace=None):
        await agent.acall()
    return adapter.last


class _TextToolAdapter(dspy.Adapter):  # type: ignore[misc]
    """Writes tool calls and answers as plain text.

    Any model can write that form, the log can hold it, and code needs no escaping in it.
    """

    last: Reply

    def __init__(
        self, opening: Sequence[Message], tools: Sequence[Any], ask: Ask, filter_result: Callable[[str], str]
    ) -> None:
        super().__init__()
        self._opening, self._ask, self._filter_result = opening, ask, filter_result
        self._tools = {tool.name: tool for tool in tools}

    async def acall(
        self, lm: Any, lm_kwargs: dict[str, Any], signature: Any, demos: Any, inputs: dict[str, Any]
    ) -> list[dict[str, Any]]:
        """Ask the model, and return its tool calls. A reply without a call is submitted as the answer."""
        must_answer = "tool_choice" in lm_kwargs
        self.last = await self._ask(
            self._build_messages(inputs["history"].messages, inputs["turn_budget"], must_answer)
        )
        found = [] if must_answer else _CALL.findall(self.last.text.rpartition("</think>")[2])[:_CALLS_IN_A_REPLY]
        calls = [{"name": name, "args": self._parse_arguments(name, body)} for name, body in found if name != "submit"]
        calls = calls or [{"name": "submit", "args": {"answer": self.last.text}}]
        return [{"next_thought": self.last.text, "tool_calls": dspy.ToolCalls.from_dict_list(calls)}]

    def _build_messages(self, history: Sequence[dict[str, Any]], turns_left: str, must_answer: bool) -> list[Message]:
        """Build the next prompt of the turn. It starts with the previous prompt, so that providers can cache it."""
        system, *messages = self._opening
        listed = [f"- {name}: {tool.desc} Arguments: {json.dumps(tool.args)}" for name, tool in self._tools.items()]
        offer = "\n".join(["\n", _HOW_TO_CALL, *listed]) if listed else ""
        last_closing = _NO_MORE_CALLS if must_answer else turns_left
        for event, after in zip(history, [*history[1:], None], strict=False):
            results = [self._format_result(each) for each in event["tool_calls"].tool_call_results.tool_call_results]
            closing = after["turn_budget"] if after else last_closing
            messages += [Message("assistant", event["next_thought"]), Message("user", "\n".join([*results, closing]))]
        return [Message("system", system.text + offer), *messages]

    def _format_result(self, result: Any) -> str:
        """Format a tool's result for the model, without the traceback of an error."""
        parts = result.value if isinstance(result.value, list) else [result.value]
        text = "\n".join(part if isinstance(part, str) else "(something that is not text)" for part in parts)
        text = _FRAMES.sub("", text) if result.is_error else text
        return f'<result name="{result.name}">\n{self._filter_result(text)}\n</result>'

    def _parse_arguments(self, name: str, body: str) -> dict[str, Any]:
        """Parse a call's body as a JSON object, or else use it as the tool's first argument."""
        try:
            arguments = json.loads(_FENCED_JSON.sub(r"\1", body.strip()) or "{}")
        except (ValueError, RecursionError):
            arguments = None
        if isinstance(arguments, dict):
            return arguments
        first = next(iter(self._tools[name].args), None) if name in self._tools else None
        return {first: body.strip("\n")} if first else {}
