"""Every public call with the model on simulated devices, against the same call on the CPU."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import geomhooks
from tests import manual
from tests.devices.calls import CALLS, WITHOUT_TENSORS


def test_every_public_call_is_listed():
    public = set(geomhooks.__all__)
    for name in geomhooks.__all__:
        public |= {f"{name}.{member}" for member in manual.members(getattr(geomhooks, name))}
    assert public == CALLS.keys() | WITHOUT_TENSORS


@pytest.mark.package
def test_every_public_call_gives_the_cpus_results_on_each_layout(tmp_path):
    # The simulator changes torch for good, so it gets a process of its own.
    command = [sys.executable, "-m", "tests.devices.run", tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    faults = json.loads(done.stdout.splitlines()[-1])
    assert not faults, "\n".join(f"{call}:\n{trace}" for call, trace in faults.items())
