"""`run`, `demo`, and the behaviour that all commands share."""

import json
import signal
import subprocess
import sys

import pytest
from transformers import AutoModelForSequenceClassification

from geomhooks import Results
from geomhooks.cli.run import PAIR_METHODS
from geomhooks.experiment.config import DEFAULT_METHOD_NAMES
from tests import tiny
from tests.data.folders import two_configurations

RUN = "run model --concepts pairs.csv --contexts contexts.txt --shifts 1,-2"
MINIMAL_FLAGS = "--shifts 1 --methods raw --json"


def test_report_reproduces_output_of_run(run_command, tmp_path):
    code, out, err = run_command(RUN)
    assert (code, err) == (0, "") and "[red]\\x1b=" in out and "\x1b" not in out
    page = (tmp_path / "results/report.html").read_text()
    (tmp_path / "results/report.html").unlink()
    assert run_command("report results")[1] == out
    assert (tmp_path / "results/report.html").read_text() == page

    printed = json.loads(
        run_command(f"{RUN} --json --ridge 0.5 --seed 3 --dtype bfloat16 --bos --limit 2")[1]
    )
    manifest = Results.load("results-2").manifest
    assert printed["manifest"] == manifest and len(printed["summary"]) == 12
    assert (manifest["geometry"]["ridge"], manifest["settings"]["seed"]) == (0.5, 3)
    assert (manifest["model"]["dtype"], manifest["contexts"]["used"]) == ("bfloat16", 2)
    assert manifest["contexts"]["prepended_ids"] == [1]


def test_edited_report_and_inputs_are_not_replaced(run_command, tmp_path):
    run_command(RUN)
    arguments = "run absent --contexts results/tables/pairs.csv --column lo --overwrite"
    assert "replace this run's input" in run_command(arguments)[2]
    page = tmp_path / "results/report.html"
    page.write_text(edited := page.read_text().replace("<body>", "<body>My notes"))
    for arguments in ("report results", "run absent --overwrite", "demo --out results --overwrite"):
        code, _, err = run_command(arguments)
        assert code == 1 and "results/report.html" in err
    assert page.read_text() == edited


def test_only_identical_command_resumes_stopped_run(run_command, monkeypatch, tmp_path):
    def interrupt_after_checkpoint(*_, **__):
        if any(tmp_path.glob("results/.chunks/**/*.safetensors")):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("rich.progress.Progress.update", interrupt_after_checkpoint)
        assert run_command(RUN)[0] == 130
    assert (
        json.loads(run_command(f"{RUN} --limit 2 --overwrite --json")[1])["folder"] == "results-2"
    )
    assert json.loads(run_command(f"{RUN} --methods raw --json")[1])["folder"] == "results-3"
    resumed = json.loads(run_command(f"{RUN} --batch-size 2 --json")[1])
    assert resumed["folder"] == "results"
    assert resumed["manifest"]["contexts"]["resumed"] == len(tiny.TEXTS)


def test_help_lists_built_in_methods(run_command):
    out = run_command("run --help")[1]
    assert all(name in out for name in PAIR_METHODS)


def test_methods_adds_controls_only_to_candidates(run_command):
    printed = json.loads(run_command(f"{RUN} --methods clamp --json")[1])
    expected = [name.replace("metric", "clamp") for name in DEFAULT_METHOD_NAMES]
    assert printed["manifest"]["settings"]["methods"] == expected
    assert [verdict["method"] for verdict in printed["verdicts"]] == ["clamp"]
    default = json.loads(run_command(f"{RUN} --methods metric --out default --json")[1])
    assert tuple(default["manifest"]["settings"]["methods"]) == DEFAULT_METHOD_NAMES
    out = run_command(RUN, "--methods", "metric, raw,metric")[1]
    assert Results.load("results-2").manifest["settings"]["methods"] == ["metric", "raw"]
    assert "No controls were run" in out and "No reference" not in out


def test_run_reads_dataset_and_screens_pairs(run_command, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/test.jsonl").write_text(
        '{"body": "a cat", "n": 1}\n{"body": "the king", "n": 2}'
    )
    arguments = "run model --concepts bad.csv --dataset data --split test --column body"
    code, _, err = run_command(arguments)
    assert code == 1 and "bad.csv, line 2" in err and "--screen" in err
    manifest = json.loads(run_command(f"{arguments} --screen --json")[1])["manifest"]
    assert manifest["contexts"]["used"] == 2 and len(manifest["dropped_pairs"]) == 1


def test_device_map_requires_single_process(run_command, monkeypatch):
    arguments = "steer model --concept pairs.csv --prompt the --new-tokens 2 --json"
    code, out, _ = run_command(f"{arguments} --device-map auto")
    assert code == 0 and out == run_command(arguments)[1]
    monkeypatch.setenv("WORLD_SIZE", "2")
    code, _, err = run_command(f"{arguments} --device-map auto")
    assert code == 1 and "--device-map" in err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("run absent --concepts missing.csv", "missing.csv"),
        ("run absent --contexts missing.txt", "missing.txt"),
        ("run absent --shifts 1,x", "--shifts"),
        ("run absent --methods metric,clmap", "no method 'clmap'"),
        ("run absent --methods ,", "no method ''"),
        ("run absent --ridge -1", "ridge"),
        ("run absent --device tpu", "device 'tpu'"),
        ("run absent --device cpu --device-map auto", "not both"),
        ("run absent --out pairs.csv", "not a writable"),
        ("run absent --contexts contexts.txt --dataset x", "not both"),
        ("run ./no/such/model", "'./no/such/model'"),
        ("run .", "no config.json"),
        ("steer absent --concept genre --prompt a", "neither a file nor"),
        ("steer model --concept bad.csv --prompt a", "--screen"),
        ("steer model --concept bad.csv --prompt a", "--lo and --hi"),
        ("steer absent --prompt a", "either --concept, --words"),
        ("steer absent --lo contexts.txt --prompt a", "either --concept, --words"),
        ("steer absent --concept past --hi contexts.txt --prompt a", "either --concept, --words"),
        ("steer absent --lo contexts.txt --hi no.txt --prompt a", "no.txt"),
        ("steer model --lo contexts.txt --hi contexts.txt --prompt a", "both lo and hi"),
        ("steer model --concept pairs.csv --prompt a --new-tokens 99", "window"),
        ("objectives model", "ambiguous or absent"),
        ("objectives model --hold a", "Add --texts"),
        ("objectives .", "no config.json"),
        ("report model", "no manifest.json"),
    ],
)
def test_invalid_input_prints_short_error(run_command, arguments, cause):
    code, out, err = run_command(arguments)
    assert (code, out) == (1, "") and cause in err and len(err) < 500


def test_unsupported_model_error_names_cause(run_command):
    tiny.model("gemma2").save_pretrained("model")
    assert "soft cap" in run_command(RUN)[2]
    tiny.model("llama").model.save_pretrained("model")
    assert "no weights for lm_head" in run_command(RUN)[2]


def test_demo_recovers_planted_concepts_offline(run_command, monkeypatch, tmp_path):
    attempts = []
    monkeypatch.setattr("socket.socket.connect", lambda *a: attempts.append(a))
    monkeypatch.setattr("socket.getaddrinfo", lambda *a, **_: attempts.append(a))
    verdicts = json.loads(run_command("demo --json")[1])["verdicts"]
    assert [v["moved"] for v in verdicts] == ["yes", "yes", "yes", "no"]
    assert [v["versus_raw"] for v in verdicts[:3]] == ["better"] * 3
    assert "no evidence about pretrained" in (tmp_path / "geomhooks-demo/report.html").read_text()
    assert not attempts


def list_imports(arguments):
    argv = [sys.executable, "-X", "importtime", "-m", "geomhooks", *arguments.split()]
    process = subprocess.run(argv, capture_output=True, text=True)
    return {row.split("|")[-1].strip() for row in process.stderr.splitlines()}


@pytest.mark.parametrize(
    "option", ["--help", "--version", "run --help", "run --methods x", "run --concepts missing.csv"]
)
def test_startup_imports_no_heavy_library(option):
    imported = list_imports(option)
    assert "typer" in imported and not imported & {"torch", "pandas", "transformers"}


@pytest.mark.package
def test_objectives_without_texts_does_not_import_dynamo(run_command, tmp_path):
    tiny.model("llama", loader=AutoModelForSequenceClassification).save_pretrained("model")
    assert "torch._dynamo" not in list_imports("objectives model")
    assert (tmp_path / "objectives.png").exists()


def test_sigint_exits_without_traceback(run_command, monkeypatch):
    monkeypatch.setattr(
        "transformers.AutoModelForCausalLM.from_pretrained",
        lambda *_, **__: signal.raise_signal(signal.SIGINT),
    )
    # Under nohup or in a background job, Python starts with SIGINT ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert run_command(RUN) == (130, "", "Interrupted.\n")
    finally:
        signal.signal(signal.SIGINT, inherited)


def test_generate_prints_same_verdicts_as_page(run_command, tmp_path):
    classifier = tiny.model("llama", loader=AutoModelForSequenceClassification)
    for part in (classifier, tiny.tokenizer()):
        part.save_pretrained("classifier")
    options = "--new-tokens 3 --temperature 0 --prompts 2 --judge model --scorer classifier --chat"
    code, out, err = run_command(f"{RUN} --generate --methods guide {options}")
    assert (code, err) == (0, "") and "\x1b" not in out
    results = Results.load("results")
    run = results.manifest["generation"]
    assert results.manifest["settings"]["chat"]
    assert (run["methods"], run["shifts"]) == (["unedited", "guide", "random"], [1, -2])
    assert (run["new_tokens"], run["temperature"], run["prompts"]) == (3, 0, 2)
    assert (run["judge"]["name"], run["effect"]) == ("model", "score")
    page = (tmp_path / "results/report.html").read_text()
    for output in (out, page[page.index('id="concepts"') :]):
        assert "guide (towards lo)" in output and output.count("too little evidence") == 4
        assert "22 distinct prompts, and there are 2" in output
    assert run_command("report results")[1] == out
    rows = json.loads(run_command("report results --json")[1])["recommendations"]
    assert len(rows) == 4 and "22 distinct prompts" in rows[0]["message"]
    assert rows[0]["message"] in out


def test_generation_option_requires_generate(run_command):
    code, _, err = run_command(f"{RUN} --temperature 0")
    assert code != 0 and "--temperature" in err and "--generate" in err


def test_file_format_flags_are_applied(run_command, tmp_path):
    (tmp_path / "odd.csv").write_bytes("à,de\nqueen,king\nwoman,man\n".encode("cp1252"))
    (tmp_path / "odd.txt").write_bytes("1\n2\n".encode("utf-16-le"))
    pairs = "odd.csv --columns 2,1 --header --encoding cp1252"
    texts = "odd.txt --no-text-header --text-encoding utf-16-le"
    printed = json.loads(
        run_command(f"run model --concepts {pairs} --contexts {texts} {MINIMAL_FLAGS}")[1]
    )
    assert printed["manifest"]["contexts"]["used"] == 2
    assert Results.load("results").concepts.pairs.tolist() == [2]
    steered = run_command(f"steer model --concept {pairs} --prompt a --new-tokens 1 --json")
    assert json.loads(steered[1])["pairs"] == 2
    assert "--text-encoding" in run_command("run model --contexts odd.txt --encoding cp1252")[2]


def test_dataset_config_is_applied(run_command, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    two_configurations(tmp_path / "data", small=tiny.TEXTS[:1], large=tiny.TEXTS)
    arguments = f"run model --concepts pairs.csv --dataset data --column body {MINIMAL_FLAGS}"
    assert (
        json.loads(run_command(f"{arguments} --config large")[1])["manifest"]["contexts"]["used"]
        == 3
    )
    assert "--config" in run_command(arguments)[2]


def test_commands_accept_conversations(run_command, tmp_path):
    turns = [[{"from": "human", "value": t}, {"from": "gpt", "value": "so"}] for t in tiny.TEXTS]
    (tmp_path / "lo.json").write_text(json.dumps([{"conversations": t} for t in turns]))
    (tmp_path / "hi.jsonl").write_text(json.dumps([{"role": "user", "content": "a queen"}]))
    arguments = f"run model --concepts pairs.csv {MINIMAL_FLAGS} --contexts"
    as_texts = json.loads(run_command(f"{arguments} contexts.txt --chat")[1])
    as_conversations = json.loads(run_command(f"{arguments} lo.json --drop-replies")[1])
    assert as_conversations["summary"] == as_texts["summary"]
    assert (
        run_command(f"{arguments} lo.json --drop-replies --generate --new-tokens 2 --out text")[0]
        == 0
    )
    assert set(Results.load("text").texts.prompt) == {f"{text} so" for text in tiny.TEXTS}
    steered = run_command("steer model --lo contexts.txt --hi hi.jsonl --prompt a --json")
    assert json.loads(steered[1])["estimated_from_contexts"] == {"lo": 3, "hi": 1}
