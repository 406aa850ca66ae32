import json

from geomhooks import Results
from tests import tiny
from tests.cli.test_commands import RUN


def test_commands_apply_chat_options(run_command):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "{{ start }}{% for m in messages %} {{ m.content }}{% endfor %} so"
    tokenizer.save_pretrained("model")
    flags = ("--chat", "--system-prompt", "king", "--template-args", '{"start": "the"}')
    steer = "steer model --concept pairs.csv --json --new-tokens 2 --prompt"
    actual, expected = run_command(steer, "saw", *flags), run_command(steer, "the king saw so")
    assert json.loads(actual[1])["shifts"] == json.loads(expected[1])["shifts"]
    assert run_command(RUN, *flags)[0] == 0
    recorded = Results.load("results").manifest["contexts"]["chat_template"]
    assert (recorded["system_prompt"], recorded["template_args"]) == ("king", {"start": "the"})
    assert "--chat" in run_command(steer, "saw", "--system-prompt", "king")[2]
    assert "JSON object" in run_command(RUN, "--template-args", "start=the")[2]


def test_resume_key_includes_chat_options(run_command, tmp_path):
    keys = set()
    for flags in ((), ("--system-prompt", "a"), ("--template-args", '{"a": 1}')):
        assert run_command("run model --chat --out stopped --max-tokens 2", *flags)[0] == 1
        keys.add((tmp_path / "stopped/.geomhooks.command").read_text())
    assert len(keys) == 3
