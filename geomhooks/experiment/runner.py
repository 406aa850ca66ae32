"""The steps of a next-token experiment: split, fit, measure, match and tabulate."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from geomhooks.core.contrast import NOT_DERIVED_LABEL, ContrastDirection
from geomhooks.core.errors import format_list, require_integer
from geomhooks.core.serialization import hash_tensors
from geomhooks.data.tokenization import ContextEncoder
from geomhooks.experiment import distributed, tables
from geomhooks.experiment.aggregation import Aggregator
from geomhooks.experiment.checkpointing import CheckpointStore, build_provenance, open_store
from geomhooks.experiment.conditions import MethodFitter
from geomhooks.experiment.config import ExperimentConfig
from geomhooks.experiment.contexts import ContextStream
from geomhooks.experiment.evaluators.context import EvaluationContext
from geomhooks.experiment.examples import build_example_rows, build_quadruple_rows
from geomhooks.experiment.found_shares import measure_found_shares
from geomhooks.experiment.matching import measure_and_match
from geomhooks.experiment.methods import Method
from geomhooks.experiment.pair_effects import PairIndex
from geomhooks.experiment.splits import Split
from geomhooks.experiment.verification import LiveCheck
from geomhooks.geometry import RepresentationGeometry
from geomhooks.hooks.base import require_unedited
from geomhooks.models.sites import HeadAdapter
from geomhooks.results.results import Results
from geomhooks.results.schema import MethodNote


@contextmanager
def open_runner(
    config: ExperimentConfig,
    model: Any,
    tokenizer: Any,
    batch_size: int,
    progress: Callable[[int], object] | None = None,
    new_tokens: int = 0,
) -> Iterator["Runner"]:
    """Validates `model`, and opens the contexts, truncated to leave room for `new_tokens`."""
    adapter, batch_size = HeadAdapter(model), require_integer(batch_size, "batch_size", 1)
    adapter.verify_all_weights()
    require_unedited(adapter, "Experiment")
    encoder = ContextEncoder(
        adapter,
        tokenizer,
        config.prepend_bos,
        config.max_tokens,
        config.chat,
        new_tokens,
        config.chat_options,
    )
    with ContextStream(config.contexts, encoder, progress) as stream:
        yield Runner(config, EvaluationContext(adapter, tokenizer, batch_size), stream)


@dataclass(frozen=True)
class Runner:
    """One experiment on one model. It can be run under several geometries."""

    config: ExperimentConfig
    eval_context: EvaluationContext
    stream: ContextStream

    def run(
        self, geometry: RepresentationGeometry, output_directory: Path | None = None
    ) -> tuple[Results, CheckpointStore]:
        """Returns the results, and the checkpoints to clean up once the results are saved."""
        config, eval_context, seed = self.config, self.eval_context, self.config.seed

        # Split each concept into folds. One that has no pairs is listed, but not measured.
        all_splits, dropped = config.create_splits(geometry)
        splits = [split for split in all_splits if len(split.pairs)]
        hashed = [split for split in all_splits if split.name not in config.contrasts]
        provenance = build_provenance(eval_context, geometry, hashed)
        self._require_same_inputs(provenance)
        word_lists = {
            split.name: {
                "words": config.word_lists[split.name],
                "held_out": [list(words) for words in split.test_words],
            }
            for split in all_splits
            if split.test_words
        }
        if word_lists:
            provenance["word_lists"] = word_lists
        concept_rows = tables.build_concept_rows(geometry, all_splits, dropped, seed)
        if not splits:
            return self._list_concepts(provenance, all_splits, concept_rows), CheckpointStore(None)
        store = open_store(output_directory, eval_context, provenance, seed)

        # Fit each method on each fold.
        fitter = self.create_fitter(geometry, config.method_objects)
        fitted_methods = fitter.fit_all(splits)
        quadruple_rows = list(build_quadruple_rows(config.quadruples, fitter, splits))
        self.stream.exclude_source_contexts(fitted_methods)
        if any(fitted.needs_replay for fitted in fitted_methods):
            self.stream.enable_replay()

        # Pass over the contexts until every method is matched or unmatched.
        pair_index = PairIndex(splits, eval_context, seed)
        live_check = LiveCheck(eval_context, geometry, seed)
        aggregator = Aggregator(
            eval_context, self.stream, pair_index, fitted_methods, live_check, store
        )
        measured = measure_and_match(
            fitted_methods, config.shifts, config.matched_effect, aggregator
        )
        found_shares = measure_found_shares(measured, aggregator)
        examples = aggregator.examples.gather()

        # Tabulate.
        dropped_rows = tables.build_dropped_rows(dropped)
        manifest = self._build_manifest(provenance, aggregator.resumed_count) | {
            "conditions": aggregator.condition_count,
            "live_check": live_check.describe(),
            "sites": tables.list_sites(m.by_shift[m.shifts[0]].group for m in measured),
            "dropped_pairs": dropped_rows,
            "unchecked_splits": tables.list_unchecked_splits(fitted_methods, config.user_methods),
        }
        results = Results.from_rows(
            manifest,
            summary=tables.build_summary_rows(measured),
            matched=tables.build_matched_rows(
                measured, self.stream.encoder.distinct_count, found_shares
            ),
            unmatched=tables.build_unmatched_rows(measured, all_splits, config.methods),
            methods=tables.build_method_rows(measured, geometry, config.quadruples),
            matrix=tables.build_matrix_rows(measured, splits),
            pairs=tables.build_pair_rows(measured, geometry),
            concepts=concept_rows,
            cosines=tables.build_cosine_rows(geometry, splits, seed),
            quadruples=quadruple_rows,
            examples=build_example_rows(examples, fitter, shift=max(config.shifts, key=abs)),
            dropped=dropped_rows,
        )
        _warn_if_unchanged(results)
        return results, store

    def create_fitter(
        self, geometry: RepresentationGeometry, methods: Sequence[Method]
    ) -> MethodFitter:
        config = self.config
        chat = {"chat": self.stream.encoder.uses_template or bool(config.chat_options)}
        return MethodFitter(
            self.eval_context,
            geometry,
            methods,
            config.draws,
            config.seed,
            config.layers,
            chat | asdict(config.chat_options),
        )

    def _list_concepts(
        self, provenance: dict[str, Any], splits: list[Split], concept_rows: Iterable[tables.Row]
    ) -> Results:
        """The results if no concept has pairs. The contexts are read only to count them."""
        for _ in self.stream:
            pass
        unmatched_rows = tables.build_unmatched_rows([], splits, self.config.methods)
        manifest = self._build_manifest(provenance, resumed_count=0)
        return Results.from_rows(manifest, concepts=concept_rows, unmatched=unmatched_rows)

    def _build_manifest(self, provenance: dict[str, Any], resumed_count: int) -> dict[str, Any]:
        """The manifest, with empty values for the entries that depend on measurements."""
        config, encoder = self.config, self.stream.encoder
        resumed_count = sum(distributed.all_gather(resumed_count))
        manifest = provenance | {
            "conditions": 0,
            "settings": config.settings,
            "contexts": encoder.describe()
            | {"distinct": encoder.distinct_count, "resumed": resumed_count},
            "live_check": {"conditions": 0},
            "user_methods": list(config.user_methods),
            "sites": [],
            "dropped_pairs": [],
            "unchecked_splits": [],
        }
        if config.contrasts:
            manifest["contrasts"] = {n: _describe_contrast(c) for n, c in config.contrasts.items()}
        return manifest

    def _require_same_inputs(self, provenance: dict[str, Any]) -> None:
        config, model = self.config, provenance["model"]
        distributed.require_same("settings", config.settings)
        distributed.require_same("layers", repr(config.layers))
        distributed.require_same("concepts", (provenance["pair_hashes"], config.quadruples))
        distributed.require_same("contrasts", list(config.contrasts))
        for contrast in config.contrasts.values():
            distributed.require_close("contrasts", contrast.difference.raw.detach().cpu())
        distributed.require_same("model", (model["weights_hash"], model["dtype"]))
        distributed.require_same("metric", provenance["geometry"]["metric"])


def _describe_contrast(contrast: ContrastDirection) -> dict[str, Any]:
    return {
        "intervention": NOT_DERIVED_LABEL,
        "contexts": list(contrast.counts),
        "gap": contrast.gap,
        "hash": hash_tensors({"difference": contrast.difference.raw}),
    }


def _warn_if_unchanged(results: Results) -> None:
    unchanged = results.methods[results.methods.note == MethodNote.CHANGES_NOTHING]
    for method, rows in unchanged.groupby("method", sort=False):
        warnings.warn(
            f"The method {method!r} changed no logit in any context, for "
            f"[{format_list(rows.concept)}]. Check that it edits the model that is being run.",
            stacklevel=4,
        )
