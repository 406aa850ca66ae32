"""The options of `Experiment.generate`, validated before any model runs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from geomhooks.core.errors import GeometryError, format_list, require_finite_number, require_integer
from geomhooks.experiment.config import ExperimentConfig, to_list
from geomhooks.experiment.methods import REGISTRY
from geomhooks.results.schema import (
    COLUMNS,
    EXPECTED_HI_SHARE,
    HI_SHARE,
    LIMITS,
    ON_TARGET,
    RELEVANCE,
    RELEVANCE_CHANGE,
    RULE_VERSION,
    WORD_EFFECTS,
    Role,
)

Scorer = Callable[[list[str]], Sequence[float]] | str

_DEFAULT_LIMITS = {name: limit.default for name, limit in LIMITS.items()} | {"min_effect": 0.1}
_RESERVED_NAMES = {"", *COLUMNS["texts"], *COLUMNS["text_summary"]}
_RESERVED_SUFFIXES = ("_low", "_high", "_change", "_ratio")


class GenerationConfig:
    """The arguments of `Experiment.generate`, with the defaults that depend on `experiment`."""

    def __init__(
        self,
        experiment: ExperimentConfig,
        *,
        new_tokens: int,
        temperature: float,
        top_p: float,
        prompts: int | None,
        only: Sequence[str] | None,
        methods: Sequence[str] | None,
        instructions: Mapping[str, str] | None,
        judge: Any,
        relevance: str | None,
        scorers: Mapping[str, Scorer] | None,
        score_prompt: bool,
        effect: str,
        limits: Mapping[str, float] | None,
    ) -> None:
        self.temperature = require_finite_number(temperature, "temperature")
        if self.temperature < 0:
            raise GeometryError(
                f"temperature must be positive, or 0 for greedy, not {temperature}."
            )
        self.top_p = require_finite_number(top_p, "top_p")
        if not 0 < self.top_p <= 1:
            raise GeometryError(f"top_p must be above 0 and at most 1, not {top_p}.")
        self.new_tokens = require_integer(new_tokens, "new_tokens", 1)
        self.max_prompts = None if prompts is None else require_integer(prompts, "prompts", 1)
        self.concepts = _select_concepts(experiment.concept_names, only)
        self.judge, self.score_prompt = judge, bool(score_prompt)
        self.scorers = _validate_scorers({} if scorers is None else scorers)
        if relevance is not None and (not isinstance(relevance, str) or RELEVANCE in self.scorers):
            raise GeometryError(
                "relevance must name a sentence encoder, and no scorer may also have that column."
            )
        self.relevance = relevance
        contrasts = [name for name in self.concepts if name in experiment.contrasts]
        self.effect = _validate_effect(effect, list(self.scorers), contrasts)
        self.shifts = experiment.text_shifts
        word_lists = [name for name in self.concepts if name in experiment.word_lists]
        if word_lists and (effect == HI_SHARE or (effect == ON_TARGET and min(self.shifts) < 0)):
            raise GeometryError(
                f"The word lists {word_lists} have no lo words, which effect='hi_share' and "
                "negative shifts need. Use positive shifts, or a scorer as the effect."
            )
        self.methods = experiment.select_text_methods(methods, self.concepts)
        if min(self.shifts) < 0 and any(m.fit is REGISTRY["calibrated"].fit for m in self.methods):
            raise GeometryError(f"The method 'calibrated' takes no negative shift: {self.shifts}.")
        self.methods_by_concept = dict.fromkeys(self.concepts, self.methods)
        if methods is None and experiment.has_default_methods:
            # Each further method tightens a concept's test, so it gets only those of its own kind.
            for name in self.concepts:
                own = experiment.select_text_methods(None, [name])
                self.methods_by_concept[name] = tuple(
                    method
                    for method in self.methods
                    if method in own or method.role is Role.BASELINE
                )
        self.limits = _validate_limits({} if limits is None else limits, relevance is not None)
        self.instructions = _validate_instructions(instructions, experiment.concept_names)
        for name, concept_methods in self.methods_by_concept.items():
            has_instruction = name in self.instructions or name in word_lists
            if not has_instruction and any(method.is_prompted for method in concept_methods):
                raise GeometryError(
                    f"The prompt needs an instruction for {name!r}, which is not a word list. Pass "
                    f"instructions={{{name!r}: 'Write ...'}} (--instruction)."
                )

    def describe(self) -> dict[str, Any]:
        """The options as the manifest records them."""
        return {
            "new_tokens": self.new_tokens,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "concepts": self.concepts,
            "methods": [method.name for method in self.methods],
            "shifts": list(self.shifts),
            "effect": self.effect,
            "limits": self.limits,
            "score_prompt": self.score_prompt,
            "rule": RULE_VERSION,
        }


def _select_concepts(concepts: list[str], only: Sequence[str] | None) -> list[str]:
    selected = concepts if only is None else to_list(only, "only")
    if unknown := [name for name in selected if name not in concepts]:
        raise GeometryError(
            f"Can't generate for [{format_list(unknown)}]: only= must name concepts from "
            f"[{format_list(concepts)}]."
        )
    return [name for name in concepts if name in selected]


def _validate_scorers(scorers: Any) -> dict[str, Scorer]:
    if not isinstance(scorers, Mapping) or not all(isinstance(name, str) for name in scorers):
        raise GeometryError(
            f"scorers must be a dict from column names to scorers, not {scorers!r:.80}."
        )
    for name, scorer in scorers.items():
        if name in _RESERVED_NAMES or name.endswith(_RESERVED_SUFFIXES):
            raise GeometryError(f"scorers[{name!r}] has a reserved column name. Rename it.")
        if not (isinstance(scorer, str) or callable(scorer)):
            raise GeometryError(
                f"scorers[{name!r}] must be a function from a list of texts to their scores, or "
                f"the name of a classifier, not {scorer!r:.80}."
            )
    return dict(scorers)


def _validate_effect(effect: str, scorer_names: list[str], contrasts: list[str]) -> str:
    if effect == EXPECTED_HI_SHARE:
        raise GeometryError(
            f"effect can't be {effect!r}, which changes even if no text does. Omit effect, and "
            "read that column in text_summary."
        )
    if effect not in (choices := [*WORD_EFFECTS, *scorer_names]):
        raise GeometryError(f"effect must be one of {choices}, not {effect!r}.")
    if effect in WORD_EFFECTS and contrasts:
        raise GeometryError(
            f"The effect {effect!r} counts held-out words, and the contrasts {contrasts} have "
            "none. Pass scorers={'name': function} and effect='name'."
        )
    return effect


def _validate_instructions(instructions: Any, concepts: list[str]) -> dict[str, str]:
    instructions = {} if instructions is None else instructions
    if not isinstance(instructions, Mapping) or not all(
        name in concepts and isinstance(text, str) and text.strip()
        for name, text in instructions.items()
    ):
        raise GeometryError(
            f"instructions must map concepts from [{format_list(concepts)}] to texts, not "
            f"{instructions!r:.80}."
        )
    return dict(instructions)


def _validate_limits(limits: Any, has_relevance: bool) -> dict[str, float]:
    defaults = {k: v for k, v in _DEFAULT_LIMITS.items() if has_relevance or k != RELEVANCE_CHANGE}
    if not isinstance(limits, Mapping) or not limits.keys() <= defaults.keys():
        raise GeometryError(
            f"limits must be a dict that overrides keys of {defaults}, not {limits!r:.80}."
        )
    return defaults | {
        name: require_finite_number(value, f"limits[{name!r}]") for name, value in limits.items()
    }
