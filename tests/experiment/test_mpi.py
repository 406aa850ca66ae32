"""Processes with the environment variables of Open MPI, on the loopback interface."""

import os
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from geomhooks import GeometryError
from geomhooks.models.loading import load_model
from tests import tiny
from tests.generation.common import experiment


def build_mpi_environment(rank):
    values = {"SIZE": 2, "LOCAL_SIZE": 2, "RANK": rank, "LOCAL_RANK": rank}
    return {f"OMPI_COMM_WORLD_{name}": str(value) for name, value in values.items()}


@pytest.mark.package
def test_only_rank_zero_is_the_main_process():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    environment = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "GLOO_SOCKET_IFNAME": "lo",
        "CUDA_VISIBLE_DEVICES": "",
    }
    code = (
        "from geomhooks.experiment import distributed as d; "
        "print(d.get_process_count(), d.is_main_process(), d.all_gather(d.get_rank()))"
    )
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", code],
            cwd=Path(__file__).parents[2],
            env=environment | build_mpi_environment(rank),
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        outputs = [process.communicate(timeout=120)[0].splitlines()[-1] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert outputs == ["2 True [0, 1]", "2 False [0, 1]"]


def test_ranks_that_accelerate_does_not_connect_are_refused(monkeypatch):
    """On GPUs, accelerate sees a single process unless LOCAL_RANK is set."""
    state = SimpleNamespace(num_processes=1)
    monkeypatch.setattr("geomhooks.experiment.distributed.PartialState", lambda cpu: state)
    for name, value in build_mpi_environment(1).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(GeometryError, match="connect the 2 launched processes.*LOCAL_RANK"):
        experiment().run(tiny.model("llama"))
    with pytest.raises(GeometryError, match="several processes"):
        load_model("model", None, "auto", "float32", device_map="auto")
