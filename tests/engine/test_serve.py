"""`vllm serve` with the connector, on loopback."""

import json
import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.engines import flags_for
from tests.support.processes import kvfill
from tests.support.servers import serving

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    small = ["--num-gpu-blocks-override", "48", "--max-model-len", "1024", "--max-num-seqs", "64"]
    folder = tmp_path_factory.mktemp("server")
    extra = {"strategy": "random", "on_preempt": "refill"}
    with serving(tiny("llama"), extra, folder, *small) as server:
        yield server


@pytest.mark.both_engines
def test_it_answers_vllm_bench_serve(server):
    before = server.metrics()
    lengths = ["--random-input-len", "900", "--random-output-len", "4"]
    assert server.bench("--dataset-name", "random", "--num-prompts", "6", *lengths) == 6
    counted = server.metrics() - before
    assert counted["tokens_filled"] == counted["prompt_tokens"] - counted["request_success"] > 5000
    log = server.log.read_text()
    assert log.count("OUTPUTS ARE NOT MEANINGFUL") == log.count("kvfill: KV groups") == 1


@pytest.mark.both_engines
def test_a_request_that_cannot_be_filled_says_so(server):
    answer = server.complete(prompt=[5] * 50, max_tokens=1, prompt_logprobs=1)
    assert answer["kv_transfer_params"]["kvfill"]["not_filled"] == "prompt_logprobs"
    assert server.metrics()["requests_not_filled:prompt_logprobs"] == 1


def soak(server, count, seed, hang_up_share):
    """Returns the receipts, and the prompt lengths of the clients that hung up."""

    def client(number):
        draw = random.Random(f"{seed}/{number}")
        prompt = [draw.randrange(5, 512) for _ in range(draw.randint(2, 120))]
        if draw.random() >= hang_up_share:
            answer = server.complete(prompt=prompt, max_tokens=draw.randint(1, 32))
            return answer["kv_transfer_params"]["kvfill"]
        body = {"prompt": prompt, "max_tokens": 500, "stream": True}
        with server.open("/v1/completions", body) as response:
            assert response.readline().startswith(b"data:")
        return len(prompt)

    with ThreadPoolExecutor(64) as pool:
        answers = list(pool.map(client, range(count)))
    hung_up = [each for each in answers if isinstance(each, int)]
    return [each for each in answers if isinstance(each, dict)], hung_up


@pytest.mark.both_engines
def test_the_metrics_add_up_the_receipts(server):
    before = server.metrics()
    receipts, _ = soak(server, 6, 2, hang_up_share=0)
    counted = server.metrics() - before
    assert {each["fidelity"] for each in receipts} == {"synthetic"}
    assert counted["requests_filled:synthetic"] == counted["request_success"] == 6
    assert counted["tokens_filled"] == sum(each["tokens_filled"] for each in receipts)
    assert counted["tokens_filled"] == counted["prompt_tokens"] - 6
    assert counted["bytes_written"] >= counted["tokens_filled"] * 4 * 2 * 64 * 4
    assert counted["fill_seconds"] > 0


def test_a_soak_ends_with_no_error_flat_memory_and_metrics_that_match_the_receipts(server):
    start = server.metrics()
    receipts, _ = soak(server, 600, 0, hang_up_share=0)
    middle, memory = server.metrics(), server.memory_mib()
    counted = middle - start
    assert counted["requests_filled:synthetic"] == 600
    assert counted["tokens_filled"] == sum(each["tokens_filled"] for each in receipts)
    assert counted["refills"] == sum(each["refills"] for each in receipts) > 0
    assert counted["refills"] == counted["num_preemptions"]

    receipts, hung_up = soak(server, 1400, 1, hang_up_share=0.1)
    counted = server.metrics() - middle
    assert len(hung_up) > 100
    assert counted["requests_filled:synthetic"] == 1400
    # Those who hung up have no receipt. Each was filled once, and perhaps refilled.
    refills = counted["refills"] - sum(each["refills"] for each in receipts)
    tokens = counted["tokens_filled"] - sum(each["tokens_filled"] for each in receipts)
    assert refills <= tokens - sum(length - 1 for length in hung_up) <= refills * 620
    assert counted["tokens_computed"] == 0
    assert counted["bytes_written"] >= counted["tokens_filled"] * 4 * 2 * 64 * 4
    assert server.memory_mib() - memory < 32
    log = server.log.read_text()
    assert " ERROR " not in log
    assert re.search(r"KV Transfer metrics: bytes_written=\d+, fill_seconds=", log)


@pytest.mark.both_engines
@pytest.mark.slow
def test_one_prompt_file_serves_both_record_and_vllm_bench_serve(tiny, tmp_path):
    file = tmp_path / "prompts.jsonl"
    texts = [" ".join(f"w{word}" for word in range(first, first + 70)) for first in (10, 100, 200)]
    file.write_text("".join(json.dumps({"prompt": text}) + "\n" for text in texts))
    done = kvfill(
        "record", tiny("llama"), "--prompts", file, "--out", tmp_path, *flags_for("llama")
    )
    assert done.code == 0, done.err
    extra = {"strategy": {"name": "replay", "path": str(tmp_path)}}
    with serving(tiny("llama"), extra, tmp_path) as server:
        dataset = ["--dataset-name", "custom", "--dataset-path", str(file), "--skip-chat-template"]
        assert server.bench(*dataset, "--num-prompts", "3", "--custom-output-len", "4") == 3
        counted = server.metrics()
    assert counted["requests_filled:exact"] == counted["request_success"] >= 3
