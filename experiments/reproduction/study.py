"""One pinned model with the reference data, each part loaded when a step first needs it."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from experiments.reproduction import protocol, reference
from geomhooks import ConceptDirection, Experiment, RepresentationGeometry


@dataclass
class Study:
    name: str
    folder: Path
    revision: str | None = None
    device: str = "cpu"

    @property
    def source(self) -> dict[str, Any]:
        name = protocol.NULL_ARCHITECTURE if self.name == protocol.NULL else self.name
        revision = self.revision or protocol.MODELS.get(name)
        return {
            "pretrained_model_name_or_path": name,
            "revision": revision,
            "trust_remote_code": False,
        }

    def load(self, dtype: torch.dtype) -> Any:
        model: Any
        if self.name == protocol.NULL:
            torch.manual_seed(protocol.SEED)
            config = AutoConfig.from_pretrained(**self.source)
            model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).to(dtype)
        else:
            model = AutoModelForCausalLM.from_pretrained(**self.source, dtype=dtype)
        return model.eval().requires_grad_(False).to(self.device)

    @cached_property
    def model(self) -> Any:
        return self.load(torch.float32)

    @cached_property
    def tokenizer(self) -> Any:
        return AutoTokenizer.from_pretrained(**self.source)

    @cached_property
    def geometry(self) -> RepresentationGeometry:
        return RepresentationGeometry.from_hf(self.model, self.tokenizer)

    @cached_property
    def concepts(self) -> dict[str, ConceptDirection]:
        """Every concept that has a usable pair."""
        files = reference.concepts(self.folder, "linear_rep_geometry/word_pairs")
        usable = {name: self.geometry.screen(pairs)[0] for name, pairs in files.items()}
        return {name: self.geometry.concept(pairs, name) for name, pairs in usable.items() if pairs}

    @property
    def claimed(self) -> dict[str, ConceptDirection]:
        return {n: c for n, c in self.concepts.items() if len(c.pairs) >= protocol.LEAST_PAIRS}

    def without(self, concept: str, tokens: set[int]) -> list[tuple[int, int]]:
        return [pair for pair in self.concepts[concept].pairs if not tokens & set(pair)]

    def experiment(
        self, concepts: Any = None, count: int = protocol.CONTEXTS, **options: Any
    ) -> Experiment:
        concepts = concepts or {name: concept.pairs for name, concept in self.claimed.items()}
        settings: dict[str, Any] = {"max_tokens": protocol.TOKENS, "seed": protocol.SEED}
        return Experiment(concepts, reference.natural(self.folder, count), **settings | options)

    def light(self, concepts: Any = None, **options: Any) -> Experiment:
        """The metric against the raw direction alone, on few contexts."""
        methods = ("metric", "raw")
        return self.experiment(
            concepts, protocol.FEW_CONTEXTS, methods=methods, shifts=[1], **options
        )
