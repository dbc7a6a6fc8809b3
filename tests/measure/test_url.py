"""`kvfill bench --url` against faults that vLLM does not commit on demand."""

import asyncio
import json
import signal
import socket
import subprocess
import sys
import time

import pytest
from aiohttp import web
from pydantic import ValidationError

from kvfill import measure
from kvfill.cli.main import main
from kvfill.measure.engines.http.client import base_url
from kvfill.measure.engines.process.signals import Terminated, raising_on_termination
from tests.support.processes import kvfill_without
from tests.support.scripted_server import ScriptedServer, in_a_thread
from tests.support.virtual_clock import on_a_virtual_clock

KEY = "sk-s3cret"


# For a test of what the client concludes from times, which must not be the machine's.
on_the_clock = pytest.mark.parametrize("server", ["virtual clock"], indirect=True)


@pytest.fixture
def server(request, monkeypatch):
    if hasattr(request, "param"):
        with on_a_virtual_clock(monkeypatch, server := ScriptedServer()):
            yield server
    else:
        with in_a_thread() as server:
            yield server


@pytest.fixture
def bench(server, tmp_path, capfd, monkeypatch, no_child):
    """Returns the exit code, all that was shown, and the result if there is one."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("VLLM_API_KEY", raising=False)

    def bench(*words):
        code = main(["bench", "--url", server.url, "--repeats", "1", "--json", "r.json", *words])
        result = measure.load("r.json") if (tmp_path / "r.json").exists() else None
        return code, "".join(capfd.readouterr()), result

    return bench


def test_it_sends_token_ids_and_needs_neither_vllm_nor_torch(server, tmp_path):
    words = ["--url", server.url, "--context", "100", "--batch", "3", "--json", tmp_path / "r.json"]
    assert kvfill_without(["vllm", "torch"], tmp_path, "bench", *words).returncode == 0
    result = measure.load(tmp_path / "r.json")
    assert [(p.batch, p.fidelity, p.prefilled_tokens) for p in result.points] == [
        (3, "synthetic", 0)
    ]
    prompts = [body["prompt"] for body in server.bodies[-3:]]
    assert [(len(prompt), {type(token) for token in prompt}) for prompt in prompts] == [
        (100, {int})
    ] * 3
    assert len({body["cache_salt"] for body in server.bodies}) == len(server.bodies)
    # As behind a router, there are no metrics.
    assert (result.provenance.devices, result.points[0].tokens_per_s_per_device) == (None, None)
    assert result.warnings[0].startswith("The server's /metrics is not vLLM's")


def test_the_python_api_takes_a_url_and_its_devices(server):
    server.api_key = KEY
    config = measure.BenchConfig(url=f"{server.url}/v1/", api_key=KEY, devices=4, repeats=1)
    result = measure.bench(config)
    assert result.points[0].tokens_per_s_per_device == result.points[0].tokens_per_s / 4
    assert (result.provenance.url, result.provenance.strategy) == (server.url, {"name": "random"})
    with pytest.raises(ValidationError) as refused:
        measure.BenchConfig(api_key=KEY)
    assert KEY not in f"{config!r} {refused.value}"


def test_explain_says_why_it_cannot_and_keeps_the_point(bench):
    code, shown, result = bench("--explain")
    assert (code, [point.explanation for point in result.points]) == (0, [None])
    assert "no_access_to_explain" in [caveat.kind for caveat in result.caveats]
    assert shown.count("--url reaches only a server's front end") == 1


def test_metrics_that_miss_some_requests_are_not_believed(server, bench):
    server.metrics = "".join(f'vllm:generation_tokens_total{{engine="{n}"}} 0\n' for n in (0, 1))
    _, _, result = bench()
    assert result.provenance.data_parallel_size is None
    assert "counts only some of its requests" in result.warnings[0]


@on_the_clock
def test_outputs_grow_until_a_slowly_admitted_batch_decodes_together(server, bench):
    server.admits_per_step = 1
    code, _, result = bench("--batch", "64", "--context", "16")
    assert (code, result.points[0].timed_steps >= 19) == (0, True)
    assert server.bodies[-1]["max_tokens"] >= 64 + 19
    assert any("contexts had grown" in warning for warning in result.warnings)


@on_the_clock
def test_a_slow_admission_with_no_room_to_wait_for_it_invents_no_limit(server, bench):
    server.admits_per_step = 1
    _, shown, result = bench("--batch", "80,2", "--context", "4050")
    assert "requests when the first ended, and there is no room for longer outputs" in shown
    assert ([p.batch for p in result.points], result.skipped[0].largest_batch > 80) == ([2], True)


@pytest.mark.parametrize(
    ("setting", "words"),
    [("tokens_per_chunk", "several steps' tokens"), ("chunks_per_write", "is a bottleneck")],
)
@on_the_clock
def test_tokens_that_arrive_together_are_counted_and_warned_of(setting, words, server, bench):
    setattr(server, setting, 20)
    _, shown, result = bench("--batch", "2")
    assert result.points[0].timed_steps >= 19
    assert result.points[0].tpot_ms == result.points[0].tpot_ms_mean
    assert words in shown


def test_a_client_that_is_always_busy_says_so(bench, monkeypatch):
    monkeypatch.setattr("kvfill.measure.engines.http.load.thread_time", time.perf_counter)
    assert "the client is a bottleneck (100% busy" in bench("--output-len", "200")[1]


def at_context_200(act):
    return lambda stream: len(stream.body["prompt"]) == 200 and stream.tokens == 9 and act(stream)


def keep_alive(stream):
    stream.transport.write(b"e\r\n: keep-alive\n\n\r\n")
    return True


def ending_with(*chunks):
    def end(stream):
        stream.write(chunks)
        stream.ended.set_result(None)
        return True

    return end


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (keep_alive, "has stalled: no token for 1 s"),
        (lambda stream: stream.transport.abort() or True, "the server may have died"),
        (ending_with(json.dumps({"error": {"message": f"bad {KEY}"}})), "a request: bad REDACTED"),
        (ending_with("[DONE]"), "gave a request 9 tokens, and 32 were asked for"),
        (ending_with("<html>"), "does not answer as vLLM does: <html>"),
        (ending_with("[]"), "does not answer as vLLM does"),
        (
            ending_with(json.dumps({"choices": [], "usage": {"completion_tokens": 32}})),
            "does not say how many",
        ),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_fault_is_named_and_the_finished_points_are_kept(fault, message, server, bench):
    server.on_token, server.api_key = at_context_200(fault), KEY
    code, shown, result = bench("--context", "100,200", "--stall-timeout", "1", "--api-key", KEY)
    assert (code, [point.context for point in result.points], result.complete) == (1, [100], False)
    assert message in shown.splitlines()[-1]
    assert KEY not in shown


def test_sigterm_among_the_streams_keeps_them_too(server, tmp_path):
    words = ["--url", server.url, "--context", "100,200", "--json", tmp_path / "r.json"]
    client = subprocess.Popen([sys.executable, "-m", "kvfill", "bench", *words])
    server.on_token = at_context_200(lambda stream: client.send_signal(signal.SIGTERM))
    assert client.wait() == 143
    assert [point.context for point in measure.load(tmp_path / "r.json").points] == [100]


def test_sigterm_is_not_lost_in_one_of_asyncios_callbacks():
    async def be_terminated():
        asyncio.get_running_loop().call_soon(signal.raise_signal, signal.SIGTERM)
        await asyncio.sleep(0.1)

    with pytest.raises(Terminated), raising_on_termination():
        asyncio.run(be_terminated())


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ({"status": 500, "text": json.dumps({"error": {"message": "dead"}})}, "answered 500: dead"),
        ({"status": 502, "text": "\x1b[2Jno upstream"}, r"answered 502: \x1b[2Jno upstream"),
        ({"status": 307, "headers": {"Location": "/v1/models"}}, "it points to /v1/models"),
        ({"text": "{}"}, "does not answer as vLLM does: {}"),
    ],
)
def test_a_refusal_is_quoted(answer, message, server, bench):
    server.on_request = lambda body: web.Response(**answer)
    code, shown, _ = bench()
    assert (code, message in shown) == (1, True)


@pytest.mark.parametrize("how", [["--api-key", KEY, "scripted"], [f"--api_key={KEY}"], []])
def test_the_key_is_sent_and_appears_in_no_output(how, server, bench, tmp_path, monkeypatch):
    server.api_key = KEY
    monkeypatch.setenv("VLLM_API_KEY", "another" if how else KEY)
    code, shown, _ = bench(*how, "--csv", "r.csv", "--html", "r.html")
    assert code == 0
    assert KEY not in shown + "".join(path.read_text() for path in tmp_path.iterdir())


@pytest.mark.parametrize(
    ("settings", "words", "message"),
    [
        ({"api_key": "other"}, f"--api-key {KEY}", "answered 401: it refuses the API key"),
        ({"api_key": "other"}, "", "it needs --api-key"),
        ({}, f"--api-key {KEY}é", "a character that a header cannot carry"),
        ({}, "other", "has no model 'other'; it serves scripted"),
        ({}, "--strategy prefill", "fills its prompts"),
        ({}, "--strategy real", "fills with random, not real"),
        ({}, '--strategy {"name":"random"}', "belong in the server's --kv-transfer-config"),
        ({}, f"m --hf-token {KEY} -tp 2", "leave out --hf-token, -tp"),
        ({}, "m --seed x", "--seed takes a whole number"),
        ({}, "--recording missing", "missing is not a recording"),
        ({}, f"--url http://me:{KEY}@127.0.0.1", "cannot hold a password"),
        ({}, "--url ftp://127.0.0.1", "must be an address"),
        ({}, "--count 3", "--count has a use only with --prompts"),
        ({}, "--prompts p --context 2k", "leave out --context"),
        ({"streams_receipts": False}, "", "neither its streams nor its /metrics show"),
        ({"receipt": None}, "", """add to `vllm serve`: --kv-transfer-config '{"kv_connector"""),
    ],
)
def test_a_mistake_is_named(settings, words, message, server, bench):
    vars(server).update(settings)
    code, shown, _ = bench(*words.split())
    assert (code, message in shown, KEY in shown) == (1, True, False)


def test_a_port_that_nothing_listens_on_is_named(bench):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"127.0.0.1:{unused.getsockname()[1]}"
        assert f"kvfill: cannot reach http://{url}" in bench("--url", url)[1]


@pytest.mark.parametrize("end", ["", "/", "/v1", "/v1/completions", "/v1/chat/completions/ "])
def test_an_address_may_name_the_api_or_the_endpoint(end):
    assert base_url(f"HTTPS://host:1/team{end}") == "https://host:1/team"
