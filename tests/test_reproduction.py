import hashlib
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from experiments.reproduction import claims, protocol, regression
from experiments.reproduction import reference as data
from experiments.reproduction.study import Study
from geomhooks import GeometryError

RESULTS = Path(regression.__file__).with_name("results")


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_fetch_takes_the_pinned_commit_and_checks_it(tmp_path):
    origin = tmp_path / "origin"
    (origin / "data").mkdir(parents=True)

    def git(*words):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        return subprocess.check_output(["git", "-C", origin, *identity, *words], text=True).strip()

    git("init")
    for content in (b"pinned\r\n", b"later\n"):
        (origin / "data/[a - b].txt").write_bytes(content)
        git("add", ".")
        git("commit", "-m", "data")
    hashes = {"ours/[a - b].txt": hashlib.sha256(b"pinned\r\n").hexdigest()}

    def fetch(commit):
        data.fetch(tmp_path, {"ours": (origin.as_uri(), git("rev-parse", commit), "data/")}, hashes)

    fetch("HEAD~")
    assert (tmp_path / "ours/[a - b].txt").read_bytes() == b"pinned\r\n"
    with pytest.raises(GeometryError, match="not the pinned version"):
        fetch("HEAD")


@pytest.mark.parametrize(
    ("low", "high", "above", "below"),
    [
        (2, 3, "holds", "fails"),
        (0, 0.5, "fails", "holds"),
        (0.5, 2, "inconclusive", "inconclusive"),
        (np.nan, np.nan, "inconclusive", "inconclusive"),
    ],
)
def test_a_verdict_needs_the_whole_interval(low, high, above, below):
    found = [claims.verdict(protocol.Claim("", "", side, 1), low, high) for side in "><"]
    assert found == [above, below]


@pytest.mark.pretrained
@pytest.mark.reference
@pytest.mark.parametrize(
    ("source", "options"),
    [
        ("threads and float64", {}),
        ("seeds", {"seed": max(regression.SEEDS) + 1}),  # not one that set the tolerance
    ],
)
def test_the_short_version_repeats_within_the_measured_spread(reference, source, options):
    data.check(reference)
    stored = pd.read_csv(RESULTS / "tolerances.csv", index_col="figure")
    found = regression.figures(Study(regression.MODEL, reference), **options)
    assert ((found / stored.value - 1).abs() <= stored[source]).all(), found
