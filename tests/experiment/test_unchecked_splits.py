from contextlib import nullcontext

from geomhooks import Experiment, Intervention, Results, Steer, activations
from geomhooks.cli.report import present_results
from geomhooks.report import verdicts
from tests import tiny


def test_lost_provenance_is_stored_and_reported(tmp_path, capsys):
    rig = tiny.Rig("llama", "hf")
    untracked = rig.geometry.intervention(rig.vector.raw * 2)
    (rig.plural.intervention() + untracked).save(tmp_path / "sum.safetensors")
    h = activations(rig.model, rig.geometry, ["so a dog", "so the queen"], rig.tokenizer)
    estimated = rig.geometry.contrast(h[:1], h[1:]).intervention(shift=1.0)
    results = Experiment(
        {"gender": tiny.GENDER},
        tiny.TEXTS,
        methods=["metric"],
        shifts=[1],
        interventions={
            "tracked": lambda concept: concept.intervention() * 2,
            "declared": lambda concept: rig.geometry.intervention(
                concept.dual.raw * 2, tokens=concept.dual.tokens
            ),
            "estimated": {"gender": estimated},
            "untracked": {"gender": untracked},
            "sum": {"gender": Intervention.load(tmp_path / "sum.safetensors")},
        },
        edits={
            "tracked hook": lambda concept, shift: Steer(concept.intervention(shift)),
            "estimated hook": lambda concept, shift: Steer(estimated, shift),
            "untracked hook": lambda concept, shift: Steer(untracked, shift),
            "sum hook": lambda concept, shift: Steer(concept.intervention() + untracked, shift),
            "two hooks": lambda concept, shift: [Steer(untracked, shift), Steer(estimated, shift)],
            "manager": lambda concept, shift: nullcontext(),
        },
    ).run(rig.model, rig.tokenizer, out=tmp_path / "results")
    expected = ["untracked", "sum", "untracked hook", "sum hook", "two hooks", "manager"]
    assert results.manifest["unchecked_splits"] == [
        {"concept": "gender", "method": method} for method in expected
    ]
    loaded = Results.load(tmp_path / "results")
    table = verdicts(loaded)
    assert table.method[table.text.str.contains("split is unchecked")].tolist() == expected
    present_results(loaded, tmp_path / "results", as_json=False)
    output = capsys.readouterr().out
    assert "split is unchecked" in output
    assert sum(line.rstrip().endswith(" unchecked") for line in output.splitlines()) == len(
        expected
    )
    assert "split is unchecked" in (tmp_path / "results/report.html").read_text()
