"""Saving, loading and resuming results."""

import csv
import json
import os
import resource
import subprocess
import sys

import pandas as pd
import pytest
import torch

from geomhooks import Experiment, GeometryError, Results
from tests import tiny

NAMES = ["=1+1", "NA", "007", 'a\nb,\r"c"', "<script>", "日本語", " @x"]
CONCEPTS = {"a": [(i, i + 1) for i in range(10, 22, 2)]}
CHUNK_SIZE = 256
CONTEXTS = [[4 + i % 100, 4 + i // 100] for i in range(2 * CHUNK_SIZE + 8)]


@pytest.fixture(scope="module")
def results():
    concepts = {
        name: [(10 * i + j, 80 + 10 * i + j) for j in range(4)] for i, name in enumerate(NAMES)
    }
    return Experiment(concepts, CONTEXTS[:20], shifts=[-1]).run(tiny.model("llama"))


def test_save_and_load_round_trip_exactly(results, tmp_path):
    results.save(tmp_path)
    loaded = Results.load(tmp_path)
    assert loaded.manifest == results.manifest
    for name, table in vars(results).items():
        if name != "manifest":
            pd.testing.assert_frame_equal(getattr(loaded, name), table, check_exact=True)
    with (tmp_path / "summary.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert list(dict.fromkeys(row["concept"] for row in rows)) == ["'=1+1", *NAMES[1:-1], "' @x"]
    assert [float(row["target"]) for row in rows] == results.summary.target.tolist()
    assert "<script>" not in results._repr_html_() and "7 concepts" in repr(results)


def test_full_disk_keeps_old_results_and_leaves_no_partial_ones(results, tmp_path):
    results.save(tmp_path / "old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        for name in ("old", "new"):
            with pytest.raises(OSError, match="too large"):
                results.save(tmp_path / name, overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert Results.load(tmp_path / "old").summary.equals(results.summary)
    assert [path.name for path in (tmp_path / "new").iterdir()] == [".geomhooks.lock"]


def test_load_refuses_unfinished_damaged_and_newer_results(results, tmp_path):
    with pytest.raises(GeometryError, match="not a finished"):
        Results.load(tmp_path)
    results.save(tmp_path)
    (tmp_path / "tables/matrix.parquet").write_bytes(b"")
    with pytest.raises(GeometryError, match="matrix.parquet.*damaged"):
        Results.load(tmp_path)
    (tmp_path / "manifest.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(GeometryError, match="version 99"):
        Results.load(tmp_path)


def interrupt_in_third_chunk():
    yield from CONTEXTS[: 2 * CHUNK_SIZE + 1]
    raise KeyboardInterrupt


def add_hook(model):
    model.model.norm.register_forward_hook(lambda _module, _args, h: h + 1)


def change_weights(model):
    with torch.no_grad():
        model.model.embed_tokens.weight[CONTEXTS[0][0]] += 1


@pytest.mark.parametrize(
    ("contexts", "options", "change_model", "resumed_chunks"),
    [
        (CONTEXTS, {}, id, 2),
        ([[5], *CONTEXTS[1:]], {}, id, 1),
        (CONTEXTS, {"shifts": [1, 2, 4, 9]}, id, 0),
        (CONTEXTS, {"seed": 1}, id, 0),
        (CONTEXTS, {}, change_weights, 0),
        (CONTEXTS, {}, add_hook, 0),
    ],
)
def test_resumed_run_reuses_only_unchanged_chunks(
    contexts, options, change_model, resumed_chunks, tmp_path
):
    model, methods = tiny.model("llama"), ["metric", "random"]
    with pytest.raises(KeyboardInterrupt):
        Experiment(CONCEPTS, interrupt_in_third_chunk(), methods=methods).run(model, out=tmp_path)
    change_model(model)
    experiment = Experiment(CONCEPTS, contexts, methods=methods, **options)
    resumed = experiment.run(model, out=tmp_path)
    assert resumed.manifest["contexts"]["resumed"] == resumed_chunks * CHUNK_SIZE
    assert Results.load(tmp_path).summary.equals(experiment.run(model).summary)
    # The interrupted run's checkpoints stay, unless this run completed it.
    assert (tmp_path / ".chunks").exists() == (resumed_chunks < 2)


@pytest.mark.package
def test_two_processes_match_one_process(tmp_path):
    """513 contexts: one process has none in the last chunk."""
    model, tokenizer = tiny.model("llama"), tiny.tokenizer()
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "model")
    words = ["the", "king", "saw", "a", "queen", "man", "he", "cat", "dogs"]
    texts = [f"{a} {b} {c}" for a in words for b in words for c in words][:513]
    (tmp_path / "contexts.txt").write_text("\n".join(texts))
    pairs = tiny.GENDER + tiny.PLURAL
    (tmp_path / "pairs.json").write_text(json.dumps(pairs))
    launch = "-m accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_port 0"
    command = "-m geomhooks run model --concepts pairs.json --contexts contexts.txt --device cpu"
    subprocess.run(
        [sys.executable, *launch.split(), *command.split()],
        cwd=tmp_path,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"},
        check=True,
        timeout=300,
    )
    actual = Results.load(tmp_path / "results")
    expected = Experiment({"pairs": pairs}, texts).run(model, tokenizer)
    for name in ("summary", "matched", "examples"):
        pd.testing.assert_frame_equal(
            getattr(actual, name), getattr(expected, name), rtol=1e-4, atol=1e-7
        )
    assert actual.manifest["contexts"] == expected.manifest["contexts"]
