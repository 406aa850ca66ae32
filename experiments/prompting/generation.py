"""Generates the replies under many edits, in shared batches."""

from collections.abc import Sequence
from contextlib import nullcontext
from itertools import batched
from math import ceil
from typing import Any, NamedTuple

import torch

from geomhooks import RepresentationGeometry, attach
from geomhooks.data.tokenization import ContextEncoder
from geomhooks.hooks.base import Edit
from geomhooks.models.decoding import Decoder, TokenSelector
from geomhooks.models.loading import load_model
from geomhooks.models.sites import HeadAdapter
from geomhooks.models.tokenizer import has_chat_template

NEW_TOKENS = 48
_BATCH_SIZE = 72


class Job(NamedTuple):
    """One text to generate. `edit` must leave the prompt alone, except for its last token."""

    prompt: Any
    edit: Edit | None = None
    strength: float = 1.0


def _identify_job(job: Job) -> tuple:
    return repr(job.prompt), job.edit, job.strength


class Subject:
    """A model under test."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.model, self.tokenizer = load_model(name, None, "auto", "float32")
        self.adapter = HeadAdapter(self.model)
        self.geometry = RepresentationGeometry.from_hf(self.model, self.tokenizer)
        chat = has_chat_template(self.tokenizer)
        self.encoder = ContextEncoder(self.adapter, self.tokenizer, None, None, chat)

    def generate(
        self, jobs: Sequence[Job], new_tokens: int = NEW_TOKENS, select: TokenSelector | None = None
    ) -> list[str]:
        """Each job's text, which is greedy without `select`."""
        keys = list(map(_identify_job, jobs))
        if select is None and len(distinct := dict(zip(keys, jobs, strict=True))) < len(jobs):
            texts = self.generate(list(distinct.values()), new_tokens)
            return list(map(dict(zip(distinct, texts, strict=True)).__getitem__, keys))
        batches = batched(jobs, ceil(len(jobs) / ceil(len(jobs) / _BATCH_SIZE)), strict=False)
        return [text for b in batches for text in self._generate_batch(b, new_tokens, select)]

    def _generate_batch(
        self, jobs: Sequence[Job], new_tokens: int, select: TokenSelector | None
    ) -> list[str]:
        rows = list(map(tuple, next(self.encoder.iter_chunks([job.prompt for job in jobs]))))
        distinct = list(dict.fromkeys(rows))
        edits = list(dict.fromkeys(job.edit for job in jobs if job.edit is not None))
        decoder = Decoder(self.adapter, list(map(list, distinct)), new_tokens, len(jobs))
        with attach(self.model, *edits) if edits else nullcontext():
            for edit in edits:
                edit.strength = 0.0
            decoder.branch(torch.tensor(list(map(distinct.index, rows))))
            for edit in edits:
                edit.strength = [job.strength * (job.edit is edit) for job in jobs]
            eos_ids = self.adapter.get_special_ids("eos", tokenizer=self.tokenizer)
            replies = decoder.generate(new_tokens, eos_ids, select)
        for edit in edits:
            edit.strength = 1.0
        return [self.tokenizer.decode(ids, skip_special_tokens=True) for ids in replies]
