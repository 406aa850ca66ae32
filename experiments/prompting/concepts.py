"""The benchmark's concepts, and the requests that each is tested on."""

import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

type Split = Literal["tuning", "report"]

_TUNING_COUNT = 2  # Of each kind
_REQUEST_COUNTS = {"tuning": 4, "report": 6}  # For each concept


@dataclass(frozen=True)
class Concept:
    kind: str
    name: str
    instruction: str
    words: Sequence[str]
    requests: Sequence[str]
    examples: Sequence[str] = ()
    pattern: str | None = None
    language: str | None = None

    @property
    def is_suppressed(self) -> bool:
        return self.kind == "suppression"


def read_table(name: str) -> dict[str, list]:
    return tomllib.loads((Path(__file__).parent / f"{name}.toml").read_text("utf-8"))


def read_concepts(split: Split) -> list[Concept]:
    """Each concept without requests of its own takes the next few of the split's, in a cycle."""
    count = _REQUEST_COUNTS[split]
    requests, concepts = read_table("requests")[split], list[Concept]()
    for kind, entries in read_table("concepts").items():
        for entry in entries[:_TUNING_COUNT] if split == "tuning" else entries[_TUNING_COUNT:]:
            start = len(concepts) * count % len(requests)
            own = entry.pop("requests", requests[start:])[:count]
            concepts.append(Concept(kind, requests=own, **entry))
    return concepts
