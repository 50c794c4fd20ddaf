"""Runs the stages as a LangGraph graph. Its state holds only run ids."""

import operator
import re
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Annotated, Any, TypedDict

from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import START, StateGraph
from langgraph.types import RetryPolicy

from evolve.errors import EvolveError
from evolve.runner.plans.stages import Stage


class _State(TypedDict):
    stage_runs: Annotated[dict[str, list[str]], operator.or_]


async def run_graph(
    stages: Sequence[Stage],
    run_stage: Callable[[Stage, list[str]], Awaitable[list[str]]],
    run: str,
    checkpoints: Path | None,
) -> None:
    """Run each stage after those that it follows, and continue from the checkpoints if there are any.

    `run_stage` is given the runs of the stages that a stage follows, and returns that stage's own.
    """
    graph = StateGraph(_State)
    names = {stage.name: _node_name(stage.name, number) for number, stage in enumerate(stages)}

    def node(stage: Stage) -> Any:
        async def work(state: _State) -> _State:
            before = dict.fromkeys(id for name in stage.after for id in state["stage_runs"][name])
            return {"stage_runs": {stage.name: await run_stage(stage, list(before))}}

        return work

    for stage in stages:
        retries = RetryPolicy(max_attempts=stage.retries + 1, retry_on=EvolveError, max_interval=30)
        graph.add_node(names[stage.name], node(stage), retry_policy=retries)
    for stage in stages:
        graph.add_edge([names[name] for name in dict.fromkeys(stage.after)] or START, names[stage.name])
    async with AsyncExitStack() as parts:
        saver = None
        if checkpoints:
            checkpoints.parent.mkdir(parents=True, exist_ok=True)
            saver = await parts.enter_async_context(AsyncSqliteSaver.from_conn_string(str(checkpoints)))
        compiled = graph.compile(checkpointer=saver, name="evolve plan")
        config: Any = {"configurable": {"thread_id": run}, "recursion_limit": len(stages) + 2, "metadata": {"run": run}}
        is_under_way = saver and (await compiled.aget_state(config)).next
        await compiled.ainvoke(None if is_under_way else _State(stage_runs={}), config)


def _node_name(name: str, number: int) -> str:
    """Return a stage's name in the graph, without the characters and names that LangGraph reserves."""
    is_free = not re.search(r"[:|#]|^__|^stage_runs$", name)
    return name if is_free else f"#{number} {re.sub('[:|]', ' ', name)}"
