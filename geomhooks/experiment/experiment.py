"""Experiment: controlled tests of any steering method, on held-out pairs and contexts."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import pandas as pd

from geomhooks.core.contrast import ContrastDirection
from geomhooks.core.errors import GeometryError
from geomhooks.core.files import PathLike
from geomhooks.experiment.config import MAX_SWEEP_LENGTH, ExperimentConfig, parse_shift, to_list
from geomhooks.experiment.distributed import claim_directory, is_main_process, wait_for_all
from geomhooks.experiment.generation.config import GenerationConfig, Scorer
from geomhooks.experiment.generation.runner import GenerationRunner
from geomhooks.experiment.layer_sweep import DEFAULT_SWEEP_METHODS, sweep_layers
from geomhooks.experiment.runner import Runner, open_runner
from geomhooks.geometry import Population, RepresentationGeometry
from geomhooks.results.results import Results, Sensitivity

# No covariance is singular under this ridge, so only each variant's own ridge can fail.
_PLACEHOLDER_RIDGE = 1e30


class Experiment(ExperimentConfig):
    """Steers each concept with each method at each shift, and measures what moves.

    Args:
        concepts: By name, each concept's (lo, hi) pairs; or its words, as a list or a
            `WordDirection`, to be judged by `generate`; or a `ContrastDirection`, to be judged by
            `generate` with a scorer.
        contexts: Texts or lists of token IDs, in any iterable, a file or a `datasets` data set.
        held_out: Test pairs or words, by concept. A concept without them is cross-validated.
        shifts: The strengths to try. For the built-in vectors, a shift is how far the training
            pairs' mean logit gap moves, in nats. The default is 1, 2, 4 and 8 for the next token,
            and 4, 8, 12 and 16 for generated text. For layer vectors, 20 is a strength of 1.
        methods: The built-in methods to run. docs/experiments.md lists them, and the defaults.
        layers: Where the built-in layer methods edit, as in `fit_layer_vectors`.
        prepend_bos: Whether texts start with BOS. None follows the model's own convention.
        seed: Seeds the folds, the controls and the intervals.
        interventions: Your own vectors, by method name. Each maps concepts to an `Intervention`
            or `LayerVectors`, or is a function from a fold's concept to one. It is scaled by the
            shift.
        edits: Your own edits of any kind, by method name. Each is a function `f(concept, shift)`
            of a fold's training concept. It returns a hook, a list of hooks, or a context manager
            that edits the model while it is entered.
        quadruples: By concept, tuples such as (" king", " queen", " King", " Queen").
        folds: The number of folds under cross-validation of pairs. A word list has two.
        draws: How many vectors each control draws for each fold, up to 10,000.
        matched_effect: The held-out effect, in nats, at which methods are compared.
        max_tokens: A longer context keeps its end. The default is the model's window.
        screen: Whether to drop and list unusable pairs, in place of refusing them.
        chat: Whether each context is a user's message in the tokenizer's chat template. A
            thinking model is measured at the start of its answer.
        system_prompt: The system message of each conversation that has none.
        template_args: Variables for the chat template. `{"enable_thinking": True}` measures a
            thinking model at the start of its reasoning.

    >>> from geomhooks import Clamp
    >>> from geomhooks.models.synthetic import planted
    >>> model, concepts, contexts = planted()
    >>> experiment = Experiment(
    ...     {"gender": concepts["gender"]},
    ...     contexts[:16],
    ...     methods=["metric"],
    ...     edits={"set": lambda concept, shift: Clamp(concept, shift)},
    ... )
    >>> experiment.run(model).matched[["method", "target"]].round(2).values.tolist()
    [['metric', 2.0], ['set', 2.0]]
    """

    def run(
        self,
        model: Any,
        tokenizer: Any = None,
        *,
        geometry: RepresentationGeometry | None = None,
        batch_size: int = 32,
        out: PathLike | None = None,
        overwrite: bool = False,
        progress: Callable[[int], object] | None = None,
    ) -> Results:
        """Measures every method on the next token of every context.

        Under `accelerate launch`, every process takes a share of the contexts and returns the
        whole result.

        Args:
            model: A TransformerBridge or a Hugging Face model, with no edit active.
            tokenizer: A Hugging Face model's tokenizer. A Bridge has its own.
            geometry: Replaces the exact fit, for a ridge or a population.
            batch_size: The maximum number of contexts in a forward pass.
            out: The output directory. An interrupted run resumes from its checkpoints there.
            overwrite: Whether to replace earlier results in `out`.
            progress: Called with the number of contexts done in the first pass over them.

        Returns:
            The tables and the manifest.

        >>> from geomhooks.models.synthetic import planted
        >>> model, concepts, contexts = planted()
        >>> Experiment(concepts, contexts[:8], methods=["metric"], shifts=[2]).run(model)
        Results('synthetic', 4 concepts, 35 conditions, 8 contexts)
        """
        self._require_pairs("Experiment.run")
        with (
            nullcontext() if out is None else claim_directory(out, overwrite) as directory,
            open_runner(self, model, tokenizer, batch_size, progress) as runner,
        ):
            geometry = _resolve_geometry(runner, geometry, "Experiment.run")
            results, store = runner.run(geometry, directory)
            _save_results(results, directory, overwrite)
            store.clean_up(reached_end=runner.stream.has_partial_chunk)
        return results

    def generate(
        self,
        model: Any,
        tokenizer: Any = None,
        *,
        new_tokens: int = 32,
        temperature: float = 1.0,
        top_p: float = 0.9,
        prompts: int | None = None,
        only: Sequence[str] | None = None,
        methods: Sequence[str] | None = None,
        instructions: Mapping[str, str] | None = None,
        judge: Any = None,
        relevance: str | None = None,
        scorers: Mapping[str, Scorer] | None = None,
        score_prompt: bool = False,
        effect: str = "on_target",
        limits: Mapping[str, float] | None = None,
        geometry: RepresentationGeometry | None = None,
        batch_size: int = 32,
        out: PathLike | None = None,
        overwrite: bool = False,
        progress: Callable[[int], object] | None = None,
    ) -> Results:
        """Does what `run` does, then judges every method on continuations of the contexts.

        docs/statistics.md defines the columns and the recommendation.

        Args:
            model: As in `run`.
            tokenizer: As in `run`.
            new_tokens: The maximum length of a continuation. An EOS token ends one sooner.
            temperature: For sampling. 0 is greedy.
            top_p: Sampling keeps to the likeliest tokens that together have this probability.
            prompts: How many of the contexts to continue, picked at random. None is all.
            only: The concepts to generate for. None is all.
            methods: The methods to generate with. None is the experiment's, if they were named,
                and otherwise `guide`, `metric`, `random` and your own. A contrast has `difference`
                in place of `metric`, and `noop` too. A word list has `jacobian` in its place, and
                `prompt`. A name such as `"prompt+jacobian"` is that edit and the prompt together.
            instructions: By concept, what `prompt` adds to each context. A word list's default
                names the words that are not held out.
            judge: The model that gives perplexities: a name, or a Hugging Face (model, tokenizer).
                None is the unedited model.
            relevance: The name of a sentence encoder. It adds the column `relevance`, the cosine
                of each text with its context, and a limit on how far that may fall.
            scorers: More columns, by name. Each is a function from a list of texts to their
                scores, or a classifier on the Hub, as `"model"` or `"model:LABEL"`.
            score_prompt: Whether scorers read the prompt too, and not the continuation alone.
            effect: What a recommendation makes strongest: `"on_target"`, the share of texts with
                more held-out words of the intended side than of the other; `"hi_share"`, the share
                of hi among those words; or a scorer's name.
            limits: Changes to a recommendation's limits, such as `{"perplexity_ratio": 1.1}`.
            geometry: As in `run`.
            batch_size: As in `run`. A step of decoding holds up to 8 times as many texts.
            out: As in `run`.
            overwrite: As in `run`.
            progress: Called with the number of prompts that have been continued.

        Returns:
            The results of `run`, with the tables `texts`, `text_summary` and `recommendations`.

        >>> from geomhooks.models.synthetic import planted
        >>> model, concepts, contexts = planted()
        >>> experiment = Experiment(concepts, contexts[:40], methods=["metric"], shifts=[2, 50])
        >>> results = experiment.generate(model, only=["plural"], new_tokens=16)
        >>> results.text_summary[["method", "shift"]].values.tolist()
        [['unedited', 0.0], ['metric', 2.0], ['metric', 50.0]]
        """
        options = GenerationConfig(
            self,
            new_tokens=new_tokens,
            temperature=temperature,
            top_p=top_p,
            prompts=prompts,
            only=only,
            methods=methods,
            instructions=instructions,
            judge=judge,
            relevance=relevance,
            scorers=scorers,
            score_prompt=score_prompt,
            effect=effect,
            limits=limits,
        )
        with (
            nullcontext() if out is None else claim_directory(out, overwrite) as directory,
            open_runner(
                self, model, tokenizer, batch_size, new_tokens=options.new_tokens
            ) as runner,
        ):
            generation = GenerationRunner(runner, options, directory)
            geometry = _resolve_geometry(runner, geometry, "Experiment.generate")
            _require_same_metric(self.contrasts, geometry)
            results, store = runner.run(geometry, directory)
            results, text_store = generation.add_text_tables(results, geometry, progress)
            _save_results(results, directory, overwrite)
            # Generation starts only after the last context has been read.
            store.clean_up(reached_end=True)
            text_store.clean_up(reached_end=True)
        return results

    def sensitivity(
        self,
        model: Any,
        tokenizer: Any = None,
        *,
        ridges: Iterable[float | None] = (None,),
        populations: Mapping[str, Population] | None = None,
        batch_size: int = 32,
    ) -> Sensitivity:
        """Runs under several metrics, on one capture of the activations.

        Args:
            model: As in `run`.
            tokenizer: As in `run`.
            ridges: Numbers to add to the covariance's diagonal. None is the exact fit.
            populations: By name, the tokens over which the covariance is taken. None is all.
            batch_size: As in `run`.

        Returns:
            A dict of `Results` by (population, ridge). Its `table(name)` joins one table of each.

        >>> from geomhooks.models.synthetic import planted
        >>> model, concepts, contexts = planted()
        >>> experiment = Experiment(concepts, contexts[:8], methods=["metric"], shifts=[2])
        >>> experiment.sensitivity(model, ridges=[None, 0.1])
        Sensitivity([('all', None), ('all', 0.1)])
        """
        self._require_pairs("Experiment.sensitivity")
        ridges = to_list(ridges, "ridges", MAX_SWEEP_LENGTH)
        with open_runner(self, model, tokenizer, batch_size) as runner:
            adapter = runner.eval_context.adapter
            base = RepresentationGeometry._from_verified_adapter(
                adapter, tokenizer, _PLACEHOLDER_RIDGE
            )
            variants: dict[tuple[str, float | None], RepresentationGeometry] = {}
            for name, tokens in (populations or {"all": None}).items():
                fit = base.refit(tokens=tokens)
                variants |= {(name, ridge): fit.refit(ridge=ridge) for ridge in ridges}
            runner.stream.enable_replay()
            return Sensitivity((key, runner.run(fit)[0]) for key, fit in variants.items())

    def sweep_layers(
        self,
        model: Any,
        tokenizer: Any = None,
        *,
        shift: float = 8.0,
        methods: Sequence[str] | None = None,
        geometry: RepresentationGeometry | None = None,
        batch_size: int = 32,
        progress: Callable[[int], object] | None = None,
    ) -> pd.DataFrame:
        """Steers at each layer alone, and measures the next token of every context.

        It covers the experiment's `layers`, or else all. Half of a concept's pairs or words are
        held out, unless `held_out` has some. Intervals are over contexts, for that one split.

        Args:
            model: As in `run`.
            tokenizer: As in `run`.
            shift: One strength, in each method's units.
            methods: Methods that steer with `LayerVectors`. None is `jacobian`,
                `difference_of_means` and `random_layers`.
            geometry: As in `run`.
            batch_size: A forward pass has about 32 times this many tokens.
            progress: As in `run`.

        Returns:
            A table for `report.layer_sweep`, with `concept`, `method`, `role`, `layer`, `shift`,
            and the 95% intervals `target` and `kl`. `target` is the change in nats of the held-out
            pairs' mean logit gap, or of the held-out words' mean log-probability.

        >>> from geomhooks.models.synthetic import planted
        >>> model, concepts, contexts = planted()
        >>> table = Experiment({"plural": concepts["plural"]}, contexts[:8]).sweep_layers(model)
        >>> table.method.tolist()
        ['jacobian', 'difference_of_means', 'random_layers']
        """
        names = DEFAULT_SWEEP_METHODS if methods is None else methods
        selected = self._resolve_methods(to_list(names, "methods"))
        shift = parse_shift(shift, "shift")
        with open_runner(self, model, tokenizer, batch_size, progress) as runner:
            geometry = _resolve_geometry(runner, geometry, "Experiment.sweep_layers")
            return sweep_layers(runner, geometry, selected, shift)

    def _require_pairs(self, operation: str) -> None:
        if names := [method.name for method in self.named_methods if method.is_text_only]:
            raise GeometryError(
                f"The methods {names} are judged on generated text, which {operation} does "
                "not have. Use Experiment.generate."
            )
        if not self.concepts:
            raise GeometryError(
                f"{operation} measures held-out token pairs, and {self.concept_names} have none. "
                "Judge word lists with Experiment.generate, and contrasts with Experiment.generate "
                "and a scorer, or with separation on other texts."
            )

    def __repr__(self) -> str:
        sizes = f"{len(self.concept_names)} concepts, {len(self.methods)} methods"
        return f"Experiment({sizes}, shifts={self.shifts})"


def _resolve_geometry(
    runner: Runner, geometry: RepresentationGeometry | None, operation: str
) -> RepresentationGeometry:
    """Validates `geometry` against the model, or fits one if it is None."""
    adapter = runner.eval_context.adapter
    if geometry is None:
        return RepresentationGeometry._from_verified_adapter(adapter, runner.eval_context.tokenizer)
    adapter.require_bases([(geometry.basis, True)], operation)
    return geometry


def _require_same_metric(
    contrasts: Mapping[str, ContrastDirection], geometry: RepresentationGeometry
) -> None:
    """The random control is scaled to a contrast's norm, so both must use the same metric."""
    for name, contrast in contrasts.items():
        geometry.basis.require_equal(contrast.basis, f"The contrast {name!r}")
        if contrast.metric != geometry.label:
            raise GeometryError(
                f"The contrast {name!r} was built under another metric ({contrast.metric}) than "
                f"this run's ({geometry.label}). Pass its geometry as geometry=."
            )


def _save_results(results: Results, directory: Path | None, overwrite: bool) -> None:
    if directory is None:
        return
    if is_main_process():
        results.save(directory, overwrite=overwrite)
    wait_for_all()  # No process may remove its checkpoints before the results are saved.
