"""The steps of `Experiment.generate`: fit, sample prompts, verify, decode, score and tabulate."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby, product
from pathlib import Path
from typing import Any

import pandas as pd

from geomhooks.core.errors import GeometryError, format_list
from geomhooks.data.words import create_instruction, join_words
from geomhooks.experiment.checkpointing import CheckpointStore, open_store
from geomhooks.experiment.conditions import ConditionGroup, FittedMethod
from geomhooks.experiment.distributed import require_same
from geomhooks.experiment.fold import ConceptKind
from geomhooks.experiment.generation.config import GenerationConfig
from geomhooks.experiment.generation.decoding import DecodingConfig
from geomhooks.experiment.generation.edits import HeadEditor
from geomhooks.experiment.generation.jobs import run_jobs
from geomhooks.experiment.generation.metrics import Estimator, build_text_table
from geomhooks.experiment.generation.recommendation import (
    NULL_VECTOR_COUNT,
    GenerateTexts,
    GroupTexts,
    Row,
    recommend_shifts,
)
from geomhooks.experiment.generation.sampling import sample_prompts
from geomhooks.experiment.generation.scoring import TextScorers, rescore_prompted_texts
from geomhooks.experiment.generation.verification import verify_decoding
from geomhooks.experiment.methods import PROMPT, REGISTRY, Method
from geomhooks.experiment.runner import Runner
from geomhooks.experiment.tables import list_sites, list_unchecked_splits
from geomhooks.experiment.verification import LiveCheck
from geomhooks.geometry import RepresentationGeometry
from geomhooks.models.decoding import require_decodable
from geomhooks.results.results import Results
from geomhooks.results.schema import COLUMNS, HI_SHARE, REPORTING, Role
from geomhooks.stats.bootstrap import draw_weights, to_interval_columns
from geomhooks.stats.token_sampling import TokenSampler

# The entries of the manifest that a text depends on.
_PROVENANCE_KEYS = ("model", "tokenizer", "geometry", "pair_hashes", "versions")


class GenerationRunner:
    """Adds the text tables to the results of `runner`. Create it before `runner` starts."""

    def __init__(
        self, runner: Runner, config: GenerationConfig, output_directory: Path | None
    ) -> None:
        self._runner, self._experiment = runner, runner.config
        self._eval_context, self._stream = runner.eval_context, runner.stream
        self._config, self._output_directory = config, output_directory
        require_decodable(self._eval_context.adapter)
        self._scorers = TextScorers(config, self._eval_context, self._stream.encoder.chat)
        self._settings = config.describe() | self._scorers.describe()
        require_same("options", (self._settings, config.max_prompts))
        self._stream.enable_replay()

    def add_text_tables(
        self,
        results: Results,
        geometry: RepresentationGeometry,
        progress: Callable[[int], object] | None,
    ) -> tuple[Results, CheckpointStore]:
        """Returns the extended results, and the checkpoints to discard once they are saved."""
        eval_context, config, seed = self._eval_context, self._config, self._experiment.seed
        groups = self._fit_groups(geometry)
        self._stream.exclude_source_contexts({group.fitted for group in groups})
        token_rows = (row for chunk in self._stream for row in chunk)
        prompts = sample_prompts(token_rows, config.max_prompts, seed)
        edits = self._create_head_edits(groups)
        conditions = [condition for group in groups for condition in group.conditions]
        instructions = {(c.split.name, c.instruction): None for c in conditions if c.instruction}
        for (_, instruction), prompt in product(instructions, prompts):
            prompt.add_instruction(instruction, self._stream.encoder)
        live_check = verify_decoding(
            LiveCheck(eval_context, geometry, seed), edits, conditions, prompts
        )

        decoding = self._create_decoding_config()
        store = self._create_store(results, decoding)
        output, resumed_count = run_jobs(decoding, edits, groups, prompts, store, progress)
        if config.judge is None:
            rescore_prompted_texts(eval_context, output)
        texts = build_text_table(output, self._stream.encoder, decoding.eos_ids)
        self._scorers.apply_judge(texts)
        self._scorers.apply_relevance(texts)
        self._scorers.apply_scorers(texts)

        def generate_null(null_groups: list[ConditionGroup]) -> GroupTexts:
            half = [prompt for prompt in prompts if prompt.half == REPORTING]
            null_edits = self._create_head_edits(null_groups)
            null_output, _ = run_jobs(decoding, null_edits, null_groups, half, store)
            null_texts = build_text_table(null_output, self._stream.encoder, decoding.eos_ids)
            self._scorers.apply_scorers(null_texts)
            return _split_by_group(null_texts, null_groups)

        distinct_keys = [prompt.key for prompt in prompts if prompt.copy_index == 0]
        estimator = Estimator(draw_weights(seed, distinct_keys), seed, config.new_tokens)
        tables = _build_tables(_split_by_group(texts, groups), config, estimator, generate_null)
        record = self._settings | {
            "prompts": len(prompts),
            "distinct_prompts": len(distinct_keys),
            "texts": len(texts),
            "instructions": [{"concept": name, "text": text} for name, text in instructions],
            "resumed": resumed_count,
            "null_vectors": NULL_VECTOR_COUNT,
            "eos_ids": sorted(decoding.eos_ids),
            "live_check": live_check,
        }
        manifest = results.manifest | {"generation": record}
        fitted_methods = dict.fromkeys(group.fitted for group in groups)
        unchecked = list_unchecked_splits(fitted_methods, self._experiment.user_methods)
        for key, rows in {"sites": list_sites(groups), "unchecked_splits": unchecked}.items():
            earlier = results.manifest[key]
            manifest[key] = earlier + [row for row in rows if row not in earlier]
        return replace(results, manifest=manifest, texts=texts, **tables), store

    def _fit_groups(self, geometry: RepresentationGeometry) -> list[ConditionGroup]:
        """By concept, then method, then shift. Each concept's first is the unedited model."""
        config, fits = self._config, []
        for split in self._experiment.create_splits(geometry)[0]:
            if split.name in config.concepts:
                methods = config.methods_by_concept[split.name]
                fits += self._runner.create_fitter(geometry, methods).fit(split)
        if not fits:
            raise GeometryError(
                f"Can't generate for {format_list(config.concepts)}: all their pairs were "
                "dropped. Give pairs whose words are one token each."
            )
        return [
            fitted.create_group(shift)
            for fitted in map(self._add_instructions, fits)
            for shift in self._select_shifts(fitted.method)
        ]

    def _select_shifts(self, method: Method) -> Sequence[float]:
        """A method that makes no edit has one shift, which only labels its rows."""
        if method is REGISTRY[PROMPT]:
            return [1.0]
        return [0.0] if method.role is Role.BASELINE else self._config.shifts

    def _add_instructions(self, fitted: FittedMethod) -> FittedMethod:
        if not fitted.method.is_prompted:
            return fitted
        given, chat = self._config.instructions, self._stream.encoder.uses_template
        concepts: list[Any] = [fold.concept for fold in fitted.folds]
        instructions = [
            given.get(concept.name) or create_instruction(join_words(concept.words), chat)
            for concept in concepts
        ]
        return replace(fitted, instructions=instructions)

    def _create_head_edits(self, groups: Sequence[ConditionGroup]) -> HeadEditor:
        return HeadEditor(self._eval_context, [c for group in groups for c in group.conditions])

    def _create_decoding_config(self) -> DecodingConfig:
        eval_context, config, seed = self._eval_context, self._config, self._experiment.seed
        vocab_size = len(eval_context.weight)
        sampler = TokenSampler(
            seed, config.temperature, config.top_p, vocab_size, eval_context.device
        )
        eos_ids = frozenset(
            eval_context.adapter.get_special_ids("eos", tokenizer=eval_context.tokenizer)
        )
        return DecodingConfig(eval_context, sampler, config.new_tokens, eos_ids)

    def _create_store(self, results: Results, decoding: DecodingConfig) -> CheckpointStore:
        provenance = {key: results.manifest[key] for key in _PROVENANCE_KEYS}
        sampling = (self._config.temperature, self._config.top_p, self._experiment.seed)
        settings = (*sampling, decoding.new_tokens, sorted(decoding.eos_ids))
        return open_store(self._output_directory, self._eval_context, provenance, *settings)


def _split_by_group(texts: pd.DataFrame, groups: Sequence[ConditionGroup]) -> GroupTexts:
    size = len(texts) // len(groups)
    return {group: texts[i * size : (i + 1) * size] for i, group in enumerate(groups)}


def _build_tables(
    texts: GroupTexts, config: GenerationConfig, estimator: Estimator, generate_null: GenerateTexts
) -> dict[str, Any]:
    summary: list[Row] = []
    recommendations: list[Row] = []
    for _, groups in groupby(texts, key=lambda group: group.split):
        concept_texts = {group: texts[group] for group in groups}
        summary += _summarize_texts(concept_texts, estimator)
        recommendations += recommend_shifts(concept_texts, config, estimator, generate_null)
    return {
        "text_summary": pd.DataFrame(summary),
        "recommendations": pd.DataFrame(recommendations, columns=list(COLUMNS["recommendations"])),
    }


def _summarize_texts(texts: GroupTexts, estimator: Estimator) -> Iterator[Row]:
    """Rows of `text_summary`. `texts` has one concept, and the unedited model first."""
    unedited = next(iter(texts.values()))
    for group, table in texts.items():
        method, sign = group.fitted.method, -1 if group.shift < 0 else 1
        row: Row = dict.fromkeys(COLUMNS["text_summary"])  # In the table's order.
        row |= {"concept": group.split.name, "method": method.name, "shift": group.shift}
        row["role"] = str(method.role)
        for name, interval in estimator.estimate(table, unedited, sign).items():
            # A word list has no lo words, so these shares have no meaning.
            if HI_SHARE in name and group.split.concept_kind is ConceptKind.WORDS:
                interval = interval * math.nan
            row |= to_interval_columns(name, interval)
        yield row
