"""A server that kvfill starts leaves no process behind, however either of them ends."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from kvfill.measure.engines.process import keeper

# As vLLM's processes: a worker that is deaf to SIGTERM, under one that does not stop it.
SERVER = "(trap '' TERM; exec sleep 600) & echo $$ $!; wait"
OWNER = """
import subprocess, sys
keeper = subprocess.Popen(sys.argv[1:], stdin=subprocess.PIPE, start_new_session=True)
sys.exit(keeper.wait())
"""


@pytest.mark.parametrize("victim", ["owner", "keeper", "server"])
def test_no_process_is_left(victim, tmp_path):
    (folder := tmp_path / "notes").mkdir()
    command = [sys.executable, "-I", keeper.__file__, folder, "sh", "-c", SERVER]
    with subprocess.Popen([sys.executable, "-c", OWNER, *command], stdout=subprocess.PIPE) as owner:
        server, worker = (psutil.Process(int(pid)) for pid in owner.stdout.readline().split())
        pids = {"owner": owner.pid, "keeper": server.ppid(), "server": server.pid}
        os.kill(pids[victim], signal.SIGTERM if victim == "keeper" else signal.SIGKILL)
        try:
            assert psutil.wait_procs([server, worker], timeout=60)[1] == []
        finally:
            if worker.is_running():
                worker.kill()
        owner.stdout.read()  # until the keeper has gone too
    assert owner.returncode == {"owner": -9, "keeper": 143, "server": 137}[victim]
    assert folder.exists() == (victim != "owner")
