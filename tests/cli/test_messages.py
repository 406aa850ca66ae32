"""Error messages name the flags of the running run_command, not Python parameters."""

import pytest

from geomhooks.cli.output import translate_message
from tests.cli.test_commands import RUN


@pytest.mark.parametrize(
    ("arguments", "expected", "unexpected"),
    [
        (f"{RUN} --generate --new-tokens 99", "--new-tokens 99", "new_tokens"),
        (f"{RUN} --chat --max-tokens 2", "--max-tokens 2", "max_tokens"),
        (f"{RUN} --chat --bos", "--bos or --no-bos", "prepend_bos"),
        (f"{RUN} --generate --top-p 0", "--top-p", "top_p"),
        (f"{RUN} --ridge 0", "ridge must be positive", "None"),
        ("run model --concepts bad.csv", " --screen", "screen="),
        ("expand model --concept gender --header", "none is given", "--column"),
    ],
)
def test_errors_name_flags_of_the_command(run_command, arguments, expected, unexpected):
    code, _, error = run_command(arguments)
    assert code == 1 and expected in error and unexpected not in error


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Passing ridge=1e-05 would work.", "Passing --ridge 1e-05 would work."),
        ("as in encoding='cp1252' (--text-encoding).", "as in --text-encoding 'cp1252'."),
        ("It can't use 'a ridge=1' or d_model=8.", None),
        ("Can't read top_p.csv: no such file.", None),
    ],
)
def test_translation_preserves_user_text(message, expected):
    flags = ["--ridge", "--text-encoding", "--top-p"]
    assert translate_message(message, flags) == (expected or message)
