import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from pandas.testing import assert_frame_equal

from geomhooks import Results
from tests.experiment import launched
from tests.experiment.test_edits import create_planted_model
from tests.experiment.test_experiment import same

pytestmark = pytest.mark.package


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("launched")
    launch = "-m accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_port 0"
    subprocess.run(
        [sys.executable, *launch.split(), "-m", "tests.experiment.launched", directory],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"},
        check=True,
        timeout=300,
    )
    return directory


@pytest.mark.parametrize(("run", "resumed_count"), [("shared", 0), ("built-in", 16)])
def test_two_processes_resume_and_match_one(directory, run, resumed_count):
    model, has_user_code = create_planted_model(), run == "shared"
    alone = launched.create_experiment(model, has_user_code).run(model)
    assert set(alone.matched.method) == {"metric", "raw", "clamp", *["layer"] * has_user_code}
    for name in (run, f"{run}-0", f"{run}-1"):
        results = Results.load(directory / name)
        same(results, alone, rtol=1e-3)
        expected = alone.manifest["contexts"] | {"resumed": resumed_count}
        assert results.manifest["contexts"] == expected
    assert not (directory / run / ".chunks").exists()


def test_two_processes_generate_same_texts_as_one(directory):
    alone = launched.run_generation(create_planted_model())
    for name in ("generated", "generated-0", "generated-1"):
        results = Results.load(directory / name)
        for table in ("texts", "text_summary", "recommendations"):
            assert_frame_equal(getattr(results, table), getattr(alone, table), rtol=1e-3, atol=1e-5)
    assert not (directory / "generated/.chunks").exists()


@pytest.mark.parametrize(
    ("case", "what"),
    [
        ("order", "contexts"),
        ("length", "contexts"),
        ("seed", "settings"),
        ("pairs", "concepts"),
        ("vector", "edits"),
        ("hook", "edits"),
        ("layer", "edits"),
        ("weights", "model"),
    ],
)
def test_all_processes_reject_mismatched_inputs(directory, case, what):
    for rank in range(2):
        outcomes = json.loads((directory / f"outcomes-{rank}.json").read_text())
        assert f"don't have the same {what}" in outcomes[case]
