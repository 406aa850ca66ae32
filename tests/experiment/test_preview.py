import json

import peft
import pytest

from geomhooks import RepresentationGeometry, Steer, attach
from geomhooks.cli import main
from tests import tiny
from tests.generation.oracle import decode_without_cache


@pytest.mark.parametrize("adapter", [None, "prompt tuning"])
def test_steer_ignores_generation_config(tmp_path, monkeypatch, capsys, adapter):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("warnings.showwarning", None)
    model, tokenizer = tiny.model("llama"), tiny.tokenizer()
    prompt = tokenizer("a cat").input_ids
    first_token = decode_without_cache(model, prompt, 1)
    model.generation_config.update(suppress_tokens=first_token, forced_eos_token_id=2)
    for part in (model, tokenizer):
        part.save_pretrained("model")
    if adapter:
        config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
        model.name_or_path = str(tmp_path / "model")
        model = peft.get_peft_model(model, config).eval()
        model.save_pretrained("adapter")
    rows = "".join(f"{lo.strip()},{hi.strip()}\n" for lo, hi in tiny.GENDER)
    (tmp_path / "pairs.csv").write_text(f"lo,hi\n{rows}")

    capsys.readouterr()
    source = "adapter" if adapter else "model"
    command = f"geomhooks steer {source} --concept pairs.csv --shifts 5 --new-tokens 6 --unguarded"
    monkeypatch.setattr("sys.argv", [*command.split(), "--json", "--prompt", "a cat"])
    with pytest.raises(SystemExit):
        main()
    geometry = RepresentationGeometry.from_hf(model, tokenizer)
    for row in json.loads(capsys.readouterr().out)["shifts"]:
        with attach(model, Steer(geometry.concept(tiny.GENDER).intervention(shift=row["shift"]))):
            expected = decode_without_cache(model, prompt, 6, eos_ids={2})
        assert row["text"] == geometry.spell(*(token for token in expected if token > 3))
