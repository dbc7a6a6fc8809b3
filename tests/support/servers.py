"""`vllm serve` on loopback."""

import http.client
import json
import os
import re
import signal
import socket
import time
from collections import Counter
from contextlib import closing, contextmanager, suppress

import psutil

from tests.support.engines import flags_for
from tests.support.processes import start_vllm

HOST = "127.0.0.1"


class Server:
    def __init__(self, model, port, process, log):
        self.model, self.port, self.process, self.log = str(model), port, process, log
        self.url = f"http://{HOST}:{port}"

    @contextmanager
    def open(self, path, body=None):
        with closing(http.client.HTTPConnection(HOST, self.port, timeout=120)) as connection:
            content = body and json.dumps({"model": self.model, "ignore_eos": True} | body)
            headers = {"Content-Type": "application/json"}
            connection.request("POST" if body else "GET", path, content, headers)
            with connection.getresponse() as response:
                yield response

    def complete(self, **body):
        with self.open("/v1/completions", body) as response:
            assert response.status == 200
            return json.load(response)

    def metrics(self):
        """Each series by its name and label, once the engine is idle."""
        for _ in range(100):
            time.sleep(0.3)
            with self.open("/metrics") as response:
                text = response.read().decode()
            values = Counter()
            for name, labels, value in re.findall(r"^vllm:(\w+)\{(.*)\} (\S+)$", text, re.M):
                label = re.search(r'(?:fidelity|reason)="(\w+)"', labels)
                if name.startswith("kvfill_") and label:
                    name += f":{label[1]}"
                values[name.removeprefix("kvfill_").replace("_total", "")] += float(value)
            if not values["num_requests_running"] + values["num_requests_waiting"]:
                return values
        raise AssertionError("the engine never became idle")

    def memory_mib(self):
        parent = psutil.Process(self.process.pid)
        return sum(each.memory_info().rss for each in [parent, *parent.children(True)]) / 2**20

    def bench(self, *flags):
        target = ["--host", HOST, "--port", self.port, "--model", self.model]
        log = self.log.with_name("bench.log")
        process = start_vllm(["bench", "serve", *target, *flags], log)
        process.join()
        assert process.exitcode == 0, log.read_text()[-2000:]
        return int(re.search(r"Successful requests: +(\d+)", log.read_text())[1])


@contextmanager
def serving(model, extra, folder, *flags, **environment):
    """With no `extra` config, it has no connector."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    transfer = {"kv_connector": "KVFillConnector", "kv_role": "kv_both"}
    transfer |= {"kv_connector_extra_config": extra} if extra else {}
    command = ["serve", model, "--host", HOST, "--port", port, *flags_for("llama", *flags)]
    command += ["--kv-transfer-config", json.dumps(transfer)] if extra is not None else []
    environment["VLLM_LOG_STATS_INTERVAL"] = "2"
    process = start_vllm(command, folder / "server.log", **environment)
    server = Server(model, port, process, folder / "server.log")
    try:
        for _ in range(600):
            assert process.is_alive(), server.log.read_text()[-3000:]
            with suppress(ConnectionError), server.open("/health"):
                break
            time.sleep(0.5)
        yield server
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join()
