"""Locking an output directory, and the guards against replacing a user's files."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from geomhooks import Experiment, GeometryError, Results
from geomhooks.cli.output_directory import claim_command_directory
from geomhooks.core.files import append_checksum, compute_checksum
from geomhooks.experiment.distributed import claim_directory
from geomhooks.results.schema import TABLES
from tests import tiny

ROOT = Path(__file__).parents[2]
FORMAT_1_RESULTS = ROOT / "tests/stored/results-v1"
EXPERIMENT = Experiment({"a": [(i, 40 + i) for i in range(4, 8)]}, [[5, 6], [7]], shifts=[1])
ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT)}


@pytest.fixture(scope="module")
def results():
    return EXPERIMENT.run(tiny.model("llama"))


def read_files(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in files if path.name != ".geomhooks.lock"}


@contextmanager
def start_commands(count, out):
    """Starts commands that claim a directory at the same time, and hold it until killed."""
    script = f"""
from pathlib import Path
from {claim_command_directory.__module__} import {claim_command_directory.__name__} as claim
print(flush=True), input()
with claim({out}, False, "results", "same") as directory:
    print(directory, flush=True), input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with ExitStack() as stack:
        processes = []
        for _ in range(count):
            process = subprocess.Popen([sys.executable, "-c", script], env=ENVIRONMENT, **pipes)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        for process in processes:
            process.stdout.readline()
        for process in processes:
            process.stdin.write("\n")
        yield [process.stdout.readline().strip() for process in processes]


def test_locked_directory_is_refused_until_its_process_is_killed(results, tmp_path):
    with start_commands(1, f"Path({str(tmp_path)!r})"):
        with pytest.raises(GeometryError, match="another run"):
            results.save(tmp_path, overwrite=True)
        with pytest.raises(GeometryError, match="another run"):
            EXPERIMENT.run(None, out=tmp_path)
    results.save(tmp_path)


def test_concurrent_commands_get_different_directories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with start_commands(3, None) as directories:
        assert sorted(directories) == ["results", "results-2", "results-3"]


def test_running_experiment_excludes_other_threads_and_runs(results, tmp_path):
    (tmp_path / "alias").symlink_to(out := tmp_path / "out")
    checks = []

    def check_lock(_done_count):
        if checks:
            return
        with ThreadPoolExecutor(1) as pool:
            with pytest.raises(GeometryError, match="another run"):
                pool.submit(results.save, tmp_path / "alias").result()
            with pytest.raises(GeometryError, match="another run"):
                EXPERIMENT.run(None, out=out)
            results.save(out)  # The lock is reentrant, and is still held afterwards.
            with pytest.raises(GeometryError, match="another run"):
                pool.submit(results.save, out, overwrite=True).result()
        checks.append(True)

    EXPERIMENT.run(tiny.model("llama"), out=out, overwrite=True, progress=check_lock)
    assert checks


def test_overwrite_skips_finished_numbered_directory(results, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results.save("results-2")
    with start_commands(1, None), claim_command_directory(None, True, "results", "x") as directory:
        assert directory == Path("results-3")


def test_interrupted_directory_is_preferred_to_a_free_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with (
        start_commands(1, None),
        pytest.raises(KeyboardInterrupt),
        claim_command_directory(None, False, "results", "long") as directory,
    ):
        (directory / ".chunks").mkdir()
        (directory / ".chunks/one").touch()
        raise KeyboardInterrupt
    with claim_command_directory(None, False, "results", "long") as directory:
        assert directory == Path("results-2")


def test_schema_lists_every_saved_table(results, tmp_path):
    results.save(tmp_path)
    assert {path.stem for path in tmp_path.glob("tables/*.parquet")} == set(TABLES)
    assert vars(results).keys() == {*TABLES, "manifest"}


def test_overwrite_replaces_only_generated_files(results, tmp_path):
    (tmp_path / "tables").mkdir()
    for name in ("concepts.csv", "tables/mine.csv"):
        (tmp_path / name).write_text("mine")
    results.save(tmp_path)
    expected = read_files(tmp_path)
    (tmp_path / "report.html").write_text("a page of the earlier results")
    append_checksum(tmp_path / "report.html")
    # As a later release would have left it, with one more table.
    stored = json.loads((tmp_path / "manifest.json").read_text())
    stored["tables"]["later"] = stored["csv_tables"]["later"] = compute_checksum(b"later")
    del stored["checksum"]
    stored["checksum"] = compute_checksum(json.dumps(stored).encode())
    (tmp_path / "manifest.json").write_text(json.dumps(stored, indent=1))
    for name in ("later.csv", "later.parquet"):
        (tmp_path / "tables" / name).write_text("later")
    for write in (results.save, lambda out: EXPERIMENT.run(None, out=out)):
        with pytest.raises(GeometryError, match="overwrite=True"):
            write(tmp_path)
    results.save(tmp_path, overwrite=True)
    assert read_files(tmp_path) == expected and expected[tmp_path / "tables/mine.csv"] == b"mine"


@pytest.mark.parametrize("initial_state", ["nothing", "results", "old results"])
@pytest.mark.parametrize(
    "name",
    ["manifest.json", "summary.csv", "report.html", "tables/pairs.csv", "tables/pairs.parquet"],
)
def test_foreign_or_modified_file_is_refused_before_the_run(results, tmp_path, initial_state, name):
    if initial_state == "results":
        results.save(tmp_path)
    elif initial_state == "old results":
        shutil.copytree(FORMAT_1_RESULTS, tmp_path, dirs_exist_ok=True)
    (tmp_path / "tables").mkdir(exist_ok=True)
    with (tmp_path / name).open("a") as file:
        file.write("\n")
    expected = read_files(tmp_path)
    with pytest.raises(GeometryError, match=f"Can't replace .*{name}"):
        EXPERIMENT.run(None, out=tmp_path, overwrite=True)
    with pytest.raises(GeometryError, match=f"Can't replace .*{name}"):
        results.save(tmp_path, overwrite=True)
    assert read_files(tmp_path) == expected


@pytest.mark.parametrize("name", ["tables", "summary.csv"])
def test_symlink_in_place_of_a_result_is_refused(results, tmp_path, name):
    (tmp_path / name).symlink_to("missing")
    with pytest.raises(GeometryError, match=f"Can't replace .*{name}"):
        results.save(tmp_path, overwrite=True)


def test_file_named_tables_is_refused(results, tmp_path):
    (tmp_path / "tables").write_text("mine")
    with pytest.raises(GeometryError, match="Can't replace .*tables"):
        results.save(tmp_path, overwrite=True)


def test_modified_manifest_value_is_refused(results, tmp_path):
    results.save(tmp_path)
    path = tmp_path / "manifest.json"
    path.write_text(path.read_text().replace('"seed": 0', '"seed": 1'))
    with pytest.raises(GeometryError, match="Can't replace .*manifest.json"):
        results.save(tmp_path, overwrite=True)


def test_overwriting_format_1_keeps_its_report(results, tmp_path):
    shutil.copytree(FORMAT_1_RESULTS, tmp_path, dirs_exist_ok=True)
    run_hash = Results.load(FORMAT_1_RESULTS).manifest["contexts"]["hash"]
    page = f"<html>{run_hash}, perhaps edited</html>"
    (tmp_path / "report.html").write_text(page)
    results.save(tmp_path, overwrite=True)
    assert Results.load(tmp_path).manifest == results.manifest
    assert [path.read_text() for path in tmp_path.glob("*.html")] == [page]
    assert not (tmp_path / "report.html").exists()


@pytest.mark.package
def test_launched_processes_share_directory_and_errors(tmp_path):
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken/summary.csv").write_text("mine")
    (tmp_path / "script.py").write_text(f"""
import os, pathlib
from geomhooks import GeometryError
from {claim_directory.__module__} import {claim_directory.__name__} as claim
rank = os.environ["RANK"]
with claim("out " + rank, False) as directory:
    try:
        with claim("taken", True):
            pass
    except GeometryError as error:
        pathlib.Path(rank + ".txt").write_text(f"{{directory}}: {{error}}")
""")
    launch = "-m accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_port 0"
    subprocess.run(
        [sys.executable, *launch.split(), "script.py"],
        cwd=tmp_path,
        env=ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"},
        check=True,
        timeout=300,
    )
    for rank in "01":
        assert (tmp_path / f"{rank}.txt").read_text().startswith("out 0: Can't replace taken/summ")
