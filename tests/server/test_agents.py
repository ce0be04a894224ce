"""Real agents, pointed at the tiny model."""

import asyncio
import os
import re
import socket
import subprocess

import pytest
from codex_cli_bin import bundled_codex_path
from support.pictures import draw, save
from support.server import TIMEOUT, Server

# What docs/agents.md gives, with all that would go to another host turned off.
CODEX_CONFIG = """
model = "qwick"
model_provider = "qwick"
model_context_window = 32768
web_search = "disabled"
check_for_update_on_startup = false

[model_providers.qwick]
name = "qwick"
base_url = "{url}/v1"
wire_api = "responses"

[analytics]
enabled = false

[feedback]
enabled = false

[otel]
exporter = "none"
metrics_exporter = "none"

[features]
apps = false
plugins = false
remote_plugin = false
daemon_auto_start = false
daemon_updates = false
"""


@pytest.mark.parametrize("api_name", ["responses", "chat"])
@pytest.mark.parametrize("streams", [False, True])
def test_the_agents_library_finishes_a_loop(server, api_name, streams):
    import agents
    import openai

    agents.set_tracing_disabled(True)
    cities = []

    @agents.function_tool
    def get_weather(city: str) -> str:
        cities.append(city)
        return "light rain"

    async def run():
        http_client = openai.DefaultAsyncHttpxClient(trust_env=False)
        async with openai.AsyncOpenAI(
            base_url=f"{server.url}/v1", api_key="unused", http_client=http_client
        ) as client:
            kind = (
                agents.OpenAIResponsesModel if api_name == "responses" else agents.OpenAIChatCompletionsModel
            )
            settings = agents.ModelSettings(temperature=0)
            agent = agents.Agent(
                "weather", tools=[get_weather], model=kind("tiny", client), model_settings=settings
            )
            if not streams:
                return await agents.Runner.run(agent, "What is the weather in Oslo?")
            outcome = agents.Runner.run_streamed(agent, "What is the weather in Oslo?")
            assert [event async for event in outcome.stream_events()]
            return outcome

    assert (asyncio.run(run()).final_output, cities) == ("The result is: light rain", ["Oslo"])


@pytest.fixture
def greedy_server():
    """Codex sets no temperature, and when it samples, the tiny model often miscopies the command."""
    with Server(
        "tiny", "--kv-cache-memory-bytes", "256M", "--override-generation-config", '{"temperature": 0}'
    ) as server:
        yield server


def run_codex(server, work, *arguments):
    home = work / "home"
    home.mkdir()
    (home / "config.toml").write_text(CODEX_CONFIG.format(url=server.url))
    # Anything for another host would come to this port, which refuses it.
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{closed.getsockname()[1]}"
        variables = dict.fromkeys(["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"], proxy)
        variables |= {"NO_PROXY": "127.0.0.1", "PATH": os.environ["PATH"], "HOME": home, "CODEX_HOME": home}
        done = subprocess.run(
            [
                bundled_codex_path(),
                "exec",
                "--skip-git-repo-check",
                "--sandbox",
                "workspace-write",
                *arguments,
            ],
            cwd=work,
            env=variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=TIMEOUT,
        )
    assert done.returncode == 0, done.stderr


def test_codex_runs_a_command_and_its_second_request_is_cached(greedy_server, tmp_path):
    server, start = greedy_server, len(greedy_server.log)
    run_codex(server, tmp_path, "Call exec_command with cmd=`echo hello > out.txt`.")
    assert (tmp_path / "out.txt").read_text() == "hello\n"
    first = server.wait_for_log(r"/v1/responses done: prompt (\d+).*\n", start)
    second = server.wait_for_log(r"/v1/responses done: prompt .*\n", start + first.end())
    assert int(re.search(r"(\d+) cached", second[0])[1]) >= int(first[1])


def test_codex_shows_the_model_a_picture(greedy_server, tmp_path):
    (tmp_path / "a.png").write_bytes(save(draw()))
    start = len(greedy_server.log)
    run_codex(greedy_server, tmp_path, "Call view_image with path=`a.png`.")
    greedy_server.wait_for_log("1 of 1 pictures encoded", start)
