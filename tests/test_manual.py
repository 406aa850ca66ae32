import re
import shlex
import shutil
import subprocess
import sys

import nbformat
import pytest
from nbclient import NotebookClient

from experiments.publish import DOCS
from tests import manual

PAGES = [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))]
RESULT_PAGES = sorted(DOCS.parent.glob("experiments/*/README.md"))
EXAMPLE = re.compile(r"```(python|sh)\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.S)


@pytest.mark.pretrained
@pytest.mark.parametrize(
    "page", [p for p in PAGES if EXAMPLE.search(p.read_text("utf-8"))], ids=lambda p: p.name
)
def test_examples_run_and_print_what_the_page_shows(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pairs.csv").write_text("king,queen\nman,woman\nhe,she\nboy,girl\n")
    (tmp_path / "contexts.txt").write_text("Long live the\nThe nurse said that\n")
    names = {}
    for language, code, shown in EXAMPLE.findall(page.read_text("utf-8")):
        if language == "python":
            exec(code, names)
            printed = capsys.readouterr().out
            assert not shown or printed.endswith(shown)
        else:
            for line in code.splitlines():
                subprocess.run(
                    [sys.executable, "-m", *shlex.split(line, comments=True)], check=True
                )


def test_generated_pages_are_current(tmp_path):
    shutil.copy(DOCS / "models.md", tmp_path)
    manual.write(tmp_path)
    for page in tmp_path.iterdir():
        assert page.read_bytes() == (DOCS / page.name).read_bytes(), "run python -m tests.manual"


def test_a_docstrings_sections_become_markdown():
    docstring = (
        "Adds.\n\nArgs:\n    a: One | or\n        two: both.\n\nReturns:\n    The\n    sum.\n"
    )
    assert manual.markdown(docstring + "\nExample:\n    >>> 1\n    1").split("\n\n") == [
        "Adds.",
        "| Argument | Meaning |\n|---|---|\n| `a` | One \\| or two: both. |",
        "Returns: The sum.",
        "```pycon\n>>> 1\n1\n```",
    ]


def list_anchors(page):
    """The anchors that GitHub derives from the page's headings."""
    headings = re.findall(r"^#+ (.+)", page.read_text("utf-8"), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES + RESULT_PAGES, ids=lambda p: f"{p.parent.name}/{p.name}")
def test_link_targets_and_anchors_exist(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in list_anchors(target), f"{path}#{anchor}"


@pytest.mark.pretrained
def test_the_tutorial_runs_and_shows_tables_text_and_figures():
    notebook = NotebookClient(nbformat.read(DOCS / "tutorial.ipynb", 4), timeout=600).execute()
    shown = [o.get("data", {}) for cell in notebook.cells for o in cell.get("outputs", [])]
    assert sum("text/html" in data for data in shown) >= 4
    assert sum("image/png" in data for data in shown) == 2
