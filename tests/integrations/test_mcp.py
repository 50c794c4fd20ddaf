import asyncio
import json

import pytest
import tomlkit
from mcp import Client, StdioServerParameters
from people import SCRIPT
from scripted import answer

from evolve.integrations.agent_setup import AGENTS


def test_an_agent_starts_guides_watches_and_stops_a_run_through_the_entry_that_init_wrote(user, model):
    model.script(lambda number, request: answer(7 if "Try seven" in str(request) else 100 + number))
    user.write(json.dumps({"api_base": model.url, "model": "scripted", "executor": "local"}), "evolve.json")
    user.types("evolve", "init", "--agent", "claude")
    entry = json.loads(user.read(".mcp.json"))["mcpServers"]["evolve"]

    async def main():
        async with Client(StdioServerParameters(command=entry["command"], args=entry["args"], cwd="/")) as client:

            async def call(tool, **arguments):
                result = await client.call_tool(tool, arguments)
                assert not result.is_error, result.content
                return result.structured_content

            refused = await client.call_tool("start_run", {"code": SCRIPT, "settings": {"network": True}})
            assert refused.is_error and "`network`" in refused.content[0].text
            run = (await call("start_run", script="main.py", settings={"iterations": 100, "concurrency": 1}))["run"]
            assert "There is no run" not in (await client.call_tool("get_patch", {"run": run})).content[0].text
            await call("steer_run", run=run, action="pause")
            await call("guide_run", run=run, guidance="Try seven")
            await call("steer_run", run=run, action="continue")
            while not any("Try seven" in prompt for prompt in model.prompts):
                await asyncio.sleep(0.02)
            await call("stop_run", run=run)
            while (state := await call("watch_run", run=run))["progress"] < 100:
                pass
            assert (state["stage"], state["improved"], state["best"]) == ("completed", True, {"fitness": 0})
            patch = (await call("get_patch", run=run))["result"]
            assert "+    return 7" in patch
            assert (await client.read_resource(f"evolve://runs/{run}/patch")).contents[0].text == patch
            assert json.loads((await client.read_resource("evolve://runs")).contents[0].text)[0]["run"] == run
            assert [(row["run"], row["state"]) for row in (await call("list_runs"))["result"]] == [(run, "completed")]
            assert "@main_entrypoint" in (await client.get_prompt("guide")).messages[0].content.text
            return run

    user.types("evolve", "apply", asyncio.run(asyncio.wait_for(main(), 300)))
    assert "return 7" in user.read()


@pytest.mark.parametrize("name", AGENTS)
def test_init_keeps_what_an_agent_has_already(user, name):
    agent, is_toml = AGENTS[name], name == "codex"
    theirs = (
        '# Mine\r\nmodel = "x"\r\n[mcp_servers.other]\r\ncommand = "é"\r\n'
        if is_toml
        else '\ufeff{"model": "x", "mcpServers": {"other": {"command": "é"}}}'
    )
    user.write(theirs, agent.servers)
    user.types("evolve", "init", "--agent", name)
    settings = (tomlkit.parse if is_toml else json.loads)(written := user.read(agent.servers))
    servers = settings["mcp_servers" if is_toml else "mcpServers"]
    assert (settings["model"], servers["other"]["command"], "mcp" in servers["evolve"]["args"]) == ("x", "é", True)
    assert user.read(agent.guide).startswith("---\n") and ("# Mine" in written) == is_toml
    user.write("Edited", agent.guide)
    user.types("evolve", "init", "--agent", name)
    assert (user.read(agent.servers), user.read(agent.guide)) == (written, "Edited")


def test_init_leaves_a_file_that_it_would_damage(user):
    user.write('{"mcpServers": {} // mine\n}', ".mcp.json")
    assert '"command"' in user.types("evolve", "init", "--agent", "claude", exits=2).stderr
    assert "// mine" in user.read(".mcp.json")
