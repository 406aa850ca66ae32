"""The authors' data, which may not be redistributed: fetching it, checking it and reading it."""

import hashlib
import json
import random
import subprocess
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

from geomhooks import GeometryError, read_concepts

# Our folder: the repository, its commit, and the folder there.
SOURCES = {
    "linear_rep_geometry": (
        "https://github.com/KihoPark/linear_rep_geometry",
        "40bee00b50a6fafcf2ee4db2c01602023aa366cc",
        "",
    ),
    "dual_steering": (
        "https://github.com/KihoPark/dual-steering",
        "ec4d6657faeba9e13e6b6e07c5cfd53e19ebe7fa",
        "data/",
    ),
    "sentiment_prompts": (
        "https://github.com/Glaciohound/LM-Steer",
        "265982f6d8027d3a2ec4b65b775cf3e704e187f5",
        "data/prompts/sentiment_prompts-10k/",
    ),
}
HASHES: dict[str, str] = json.loads(Path(__file__).with_name("hashes.json").read_text("utf-8"))


def check(folder: Path, hashes: Mapping[str, str] = HASHES) -> None:
    for name, expected in hashes.items():
        path = folder / name
        if not path.is_file() or hashlib.sha256(path.read_bytes()).hexdigest() != expected:
            raise GeometryError(
                f"{path} is missing, or is not the pinned version. "
                f"Run: python -m experiments.reproduction --fetch {folder}"
            )


def fetch(
    folder: Path,
    sources: Mapping[str, tuple[str, ...]] = SOURCES,
    hashes: Mapping[str, str] = HASHES,
) -> None:
    """Copies the pinned files from git's objects, where no line ending has been converted."""
    for ours, (url, commit, theirs) in sources.items():
        with TemporaryDirectory() as clone:
            git = ["git", "-C", clone]
            subprocess.run([*git, "init", "--quiet", "--bare"], check=True)
            subprocess.run([*git, "fetch", "--quiet", "--depth=1", url, commit], check=True)
            for name in hashes:
                if name.startswith(f"{ours}/"):
                    blob = f"{commit}:{theirs}{name.removeprefix(f'{ours}/')}"
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    (folder / name).write_bytes(
                        subprocess.check_output([*git, "cat-file", "blob", blob])
                    )
    check(folder, hashes)


def concepts(folder: Path, within: str) -> dict[str, list]:
    """The pairs as the paper takes them: `burned/burnt` is one word, and no row is a header."""
    files = (folder / name for name in HASHES if name.startswith(within))
    return {
        name: [tuple(" " + str(word).strip().removeprefix("▁") for word in pair) for pair in pairs]
        for file in files
        for name, pairs in read_concepts(file, exact=True).items()
    }


def _records(folder: Path, languages: str) -> list[dict]:
    path = folder / "linear_rep_geometry" / "paired_contexts" / f"{languages}.jsonl"
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines if line.strip()]


def paired(folder: Path, languages: str, language: str, records: int, each: int) -> list[str]:
    """Contexts in one language of a pair, with the target word cut off."""
    texts = []
    for record in _records(folder, languages)[:records]:
        side = [record["lang0"], record["lang1"]].index(language)
        word = record[f"word{side}"]
        texts += [text.removesuffix(word).rstrip() for text in record[f"contexts{side}"][:each]]
    return [text for text in texts if text]


def natural(folder: Path, count: int) -> list[str]:
    """English Wikipedia passages, one for each distinct opening, cut at a random word."""
    rng, passages = random.Random(0), {}
    for record in _records(folder, "en-fr"):
        for text in record["contexts0"]:
            if len(words := text.split()) > 8:
                passages[text[:40]] = " ".join(words[: rng.randint(8, len(words) - 1)])
    return rng.sample(sorted(passages.values()), count)
