"""Real jobs of several processes, all on the loopback interface."""

import os
import re
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(script, *arguments):
    where = ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "--local-addr=127.0.0.1"]
    return [["-m", "torch.distributed.run", "--nproc-per-node=2", *where, script, *arguments]]


@contextmanager
def job(commands, folder, **environment):
    """Start Python for each command. Leaving kills whatever of them and their children is left."""
    environment = {**os.environ, **LOOPBACK, **environment}
    with open(folder / "errors.txt", "w") as errors:
        options = {"stdout": subprocess.PIPE, "stderr": errors, "text": True, "env": environment}
        started = [
            psutil.Popen([sys.executable, *map(str, command)], cwd=folder, **options)
            for command in commands
        ]
    try:
        yield started
    finally:
        running = [process for process in started if process.poll() is None]
        for process in [*(c for p in running for c in p.children(recursive=True)), *running]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        for process in started:
            process.communicate()


def finished(commands, folder, **environment):
    """Run a job to its end, and return the lines that its first process printed."""
    with job(commands, folder, **environment) as started:
        outputs = [process.communicate(timeout=200)[0] for process in started]
    assert not any(p.returncode for p in started), (folder / "errors.txt").read_text()
    # Gloo greets from several threads at once, so its words can break across lines.
    return [line for line in outputs[0].splitlines() if not re.search(r"Gloo|peer|^\d*$", line)]
