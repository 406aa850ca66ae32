"""Installs the package outside the checkout, beside the dependencies that are already here."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.package, pytest.mark.pretrained]
ROOT = Path(__file__).parents[1]


def python(*words, **options):
    return subprocess.check_output([sys.executable, *map(str, words)], text=True, **options)


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_copy_runs(route, tmp_path):
    source, site = f"git+{ROOT.as_uri()}", tmp_path / "site"
    if route == "wheel":  # build makes the wheel from the sdist, so both are tried.
        copy = shutil.copytree(
            ROOT, tmp_path / "copy", ignore=shutil.ignore_patterns(".*", "*.egg-info")
        )
        python("-m", "build", "--outdir", tmp_path / "dist", copy)
        (source,) = (tmp_path / "dist").glob("*.whl")
    python("-m", "uv", "pip", "install", "--no-deps", "--target", site, source)
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert str(site) in python("-c", "import geomhooks; print(geomhooks.__file__)", **outside)
    assert (site / "geomhooks/py.typed").exists()
    command = site / "bin/geomhooks"
    assert "synthetic" in python(command, "demo", **outside)
    printed = json.loads(python(command, "run", "--limit", 16, "--json", **outside))
    assert [verdict["moved"] for verdict in printed["verdicts"]] == ["yes"] * 16
    assert len(printed["manifest"]["model"]["revision"]) == 40
    assert str(tmp_path) not in (tmp_path / "results/manifest.json").read_text()
    assert (tmp_path / "results/report.html").exists()
