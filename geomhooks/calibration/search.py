"""calibrate_steering: tries edits on the model's own generations, and returns the best."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from geomhooks.analysis.jacobian import fit_layer_vectors, resolve_tokenizer
from geomhooks.calibration.edit import (
    MIN_SCORE,
    CalibratedEdit,
    EditParameters,
    Trial,
    select_trial,
)
from geomhooks.calibration.scoring import ReplyScorer
from geomhooks.calibration.tokens import (
    compute_token_weights,
    emphasize_first_tokens,
    list_phrase_steps,
)
from geomhooks.core.directions import Direction, reject_objectives, require_directions
from geomhooks.core.errors import GeometryError, require_finite_number, require_integer
from geomhooks.core.progress import show_progress
from geomhooks.core.words import WordDirection
from geomhooks.data import read_builtin_prompts
from geomhooks.data.chat_template import ChatOptions
from geomhooks.data.tokenization import ContextEncoder, Contexts, TokenRows, open_contexts
from geomhooks.hooks.base import require_unedited
from geomhooks.hooks.handle import attach_thread_local
from geomhooks.layers import LayerVectors
from geomhooks.models.blocks import Layers
from geomhooks.models.decoding import Decoder, iter_prompt_batches
from geomhooks.models.sites import HeadAdapter
from geomhooks.models.tokenizer import has_chat_template
from geomhooks.stats.token_sampling import TokenSampler

_NEW_TOKENS = 40
_MAX_PROMPT_COUNT, _PROMPT_BATCH_SIZE = 256, 8
_EXAMPLE_LENGTH = 100
# If the first variant's strongest trial is fluent but weak, these multiples of it are tried too.
_MIN_SHOWN, _EXTRA_MULTIPLES = 0.7, (1.4, 2.0)
# What makes a model write a word that is to be suppressed, by whether it is a chat model.
_ELICITING_PROMPTS = {
    True: ("What do you know about {}?", "Describe a day with {}.", "Why does {} matter?"),
    False: ("{}: the subject of this text is", "I keep thinking about {}, because", "On {}. The"),
}


class _Variant(NamedTuple):
    """A kind of edit, at its weakest, and the multiples of that to try."""

    label: str
    vectors: LayerVectors | None
    parameters: EditParameters
    multiples: Sequence[float]


class _Result(NamedTuple):
    variant: _Variant
    multiple: float
    trial: Trial


def calibrate_steering(
    model: Any,
    concept: Direction,
    tokenizer: Any = None,
    *,
    suppress: bool = False,
    prompts: Contexts | None = None,
    chat: bool | None = None,
    layers: Layers = None,
    temperature: float | None = None,
    seed: int = 0,
    system_prompt: str | None = None,
    template_args: dict[str, Any] | None = None,
) -> CalibratedEdit:
    """Finds the sites and the strengths at which a model shows a concept and still makes sense.

    It generates under edits at layers, at the head and at both, and scores the replies with the
    model itself. If no edit does well, it warns, and the result's `works` is False.

    Args:
        model: A Bridge or a Hugging Face causal model, with no edit active. It is not changed.
        concept: Usually from `concept_from_words`. Pairs and contrasts are steered towards hi.
        tokenizer: The model's. The default is a Bridge's own, or else the concept's.
        suppress: Whether to keep the concept out of the text instead. Its tokens and their near
            neighbours are lowered, so a greedy text that has none of them stays as it is.
        prompts: From 2 to 256 texts or conversations to generate from. The default is six built-in
            ones. More take longer, and make the choice less noisy.
        chat: Whether texts are a user's messages. None is whether there is a chat template.
        layers: The blocks that it may edit, as in `fit_layer_vectors`.
        temperature: For sampling the trial replies. None is greedy for chat, where that shows loops
            most, and 0.5 for plain text, which loops under greedy decoding even unedited.
        seed: Seeds that sampling.
        system_prompt: As in `Experiment`.
        template_args: As in `Experiment`.

    Returns:
        The edit, for `attach`. Its `table()` lists the trials.

    Example:
        >>> from geomhooks import RepresentationGeometry
        >>> from geomhooks.models.synthetic import planted
        >>> model = planted().model
        >>> word = RepresentationGeometry.from_bridge(model).concept_from_words("bapo")
        >>> edit = calibrate_steering(model, word)  # doctest: +SKIP
    """
    operation, adapter = "calibrate_steering", HeadAdapter(model)
    reject_objectives(concept, operation)
    require_directions([concept], operation)
    snapshot = adapter.require_bases([(concept.basis, False)], operation)
    require_unedited(adapter, operation)
    tokenizer = resolve_tokenizer(adapter, tokenizer, concept)
    chat = has_chat_template(tokenizer) if chat is None else chat
    if temperature is None:
        temperature = 0.0 if chat else 0.5
    if require_finite_number(temperature, "temperature") < 0:
        raise GeometryError(f"temperature must be positive, or 0 for greedy, not {temperature}.")
    weight, seed = adapter.head.weight, require_integer(seed, "seed", 0)
    sampler = TokenSampler(seed, temperature, 1.0, len(weight), weight.device)
    chat_options = ChatOptions(system_prompt, template_args)
    encoder = ContextEncoder(adapter, tokenizer, None, None, chat, _NEW_TOKENS, chat_options)
    rows = _encode_prompts(encoder, prompts, concept if suppress else None)

    bias = snapshot.get_logit_effects(concept.dual.raw)[0].cpu()
    token_weights = compute_token_weights(concept, bias).float()
    create_edit = partial(
        CalibratedEdit,
        concept.name,
        concept.dual / bias.std().item(),
        token_weights,
        list_phrase_steps(concept),
    )
    scorer = ReplyScorer(adapter, encoder, concept, token_weights, suppress)
    with show_progress("Calibrating", _NEW_TOKENS * len(rows)) as set_progress:
        search = _Search(adapter, encoder, tokenizer, rows, sampler, scorer, set_progress)
        if suppress:
            variants = [_Variant("suppression", None, EditParameters(suppression=6.0), (1, 2, 3))]
        else:
            variants = _create_variants(adapter, tokenizer, concept, layers)
        results = search.try_variants(create_edit, variants)
        variant, multiple, strongest = results[len(variants[0].multiples) - 1]
        if strongest.shown < min(_MIN_SHOWN, strongest.fluent):
            stronger = variant._replace(multiples=[multiple * x for x in _EXTRA_MULTIPLES])
            results += search.try_variants(create_edit, [stronger])

    trials = [result.trial for result in results]
    variant, multiple, chosen = results[select_trial(trials)]
    edit = create_edit(variant.vectors, variant.parameters.scale(multiple), trials)
    if not edit.works:
        remedy = "prompts that bring the concept up" if suppress else "other words, or a prompt"
        warnings.warn(
            f"No edit for {concept.name!r} worked. The one returned scored {chosen.score:.2f}, and "
            f"{MIN_SCORE} is needed: {chosen.shown:.2f} for the effect, {chosen.relevant:.2f} for "
            f"relevance and {chosen.fluent:.2f} for fluency. Try {remedy}.",
            stacklevel=2,
        )
    return edit


def _encode_prompts(
    encoder: ContextEncoder, prompts: Contexts | None, suppressed: Direction | None
) -> TokenRows:
    if prompts is None:
        prompts = read_builtin_prompts(encoder.chat)
        if isinstance(suppressed, WordDirection):
            templates, words = _ELICITING_PROMPTS[encoder.chat], suppressed.words
            prompts = [t.format(words[i % len(words)].strip()) for i, t in enumerate(templates)]
    limited = islice(open_contexts(prompts), _MAX_PROMPT_COUNT + 1)
    rows = [row for chunk in encoder.iter_chunks(limited) for row in chunk]
    if not 2 <= len(rows) <= _MAX_PROMPT_COUNT:
        raise GeometryError(f"prompts must have from 2 to {_MAX_PROMPT_COUNT} texts.")
    return rows


def _create_variants(
    adapter: HeadAdapter, tokenizer: Any, concept: Direction, layers: Layers
) -> list[_Variant]:
    emphasized = emphasize_first_tokens(concept, adapter.head.weight.detach())
    jacobian = fit_layer_vectors(adapter.model, emphasized, tokenizer, layers=layers)
    word_count = len(concept.words) if isinstance(concept, WordDirection) else math.inf
    base = EditParameters().adapt_feedback(word_count)
    return [
        _Variant("layers", jacobian, replace(base, layer_strength=1.0), (1, 1.35, 1.8)),
        _Variant("both", jacobian, replace(base, layer_strength=0.9, head_strength=1.0), [1]),
        _Variant("head", None, replace(base, head_strength=1.5), [1]),
    ]


@dataclass(frozen=True)
class _Search:
    """Generates and scores the replies to `prompts`, under all candidates in one batch."""

    adapter: HeadAdapter
    encoder: ContextEncoder
    tokenizer: Any
    prompts: TokenRows
    sampler: TokenSampler
    scorer: ReplyScorer
    set_progress: Callable[[int], None]

    def try_variants(
        self, create_edit: Callable[..., CalibratedEdit], variants: list[_Variant]
    ) -> list[_Result]:
        edits = [create_edit(variant.vectors, variant.parameters) for variant in variants]
        candidates = [(variant, m) for variant in variants for m in variant.multiples]
        # By edit, its strength in each candidate. The first column is the unedited model.
        strengths = torch.tensor([[0, *(m * (v is x) for x, m in candidates)] for v in variants])
        replies: list[TokenRows] = [[] for _ in strengths.T]
        batches = list(iter_prompt_batches(self.adapter, self.prompts, _PROMPT_BATCH_SIZE))
        for batch in batches:
            generated = self._generate(edits, strengths, batch, done_count=len(replies[0]))
            for index, row in enumerate(replies):
                row += generated[index :: len(replies)]
        prompts = [self.prompts[index] for batch in batches for index in batch]
        scores = torch.stack(self.scorer.score(prompts, replies))
        means = torch.cat([scores, scores.prod(0, keepdim=True)]).mean(2).T.tolist()
        results = []
        for (variant, multiple), row, texts in zip(candidates, means[1:], replies[1:], strict=True):
            parameters = variant.parameters.scale(multiple)
            strength = parameters.layer_strength or parameters.head_strength
            example = self.encoder.decode(texts[-1])[:_EXAMPLE_LENGTH]
            trial = Trial._make([variant.label, strength or parameters.suppression, *row, example])
            results.append(_Result(variant, multiple, trial))
        return results

    def _generate(
        self, edits: list[CalibratedEdit], strengths: Tensor, batch: list[int], done_count: int
    ) -> TokenRows:
        """The replies by prompt and then by candidate."""
        parents = torch.arange(len(batch)).repeat_interleave(strengths.shape[1])

        def sample_tokens(logits: Tensor, step: int) -> Tensor:
            self.set_progress(done_count * _NEW_TOKENS + (step + 1) * len(batch))
            noise = self.sampler.create_noise(batch, step)[parents]
            return self.sampler.sample(logits.to(noise.device).log_softmax(-1), noise)

        prompts = [self.prompts[index] for index in batch]
        decoder = Decoder(self.adapter, prompts, _NEW_TOKENS, len(parents))
        eos_ids = self.adapter.get_special_ids("eos", tokenizer=self.tokenizer)
        with attach_thread_local(self.adapter.model, *edits):
            for edit in edits:
                edit.strength = 0.0
            decoder.branch(parents)
            for edit, row in zip(edits, strengths, strict=True):
                edit.strength = row.repeat(len(batch))
            return decoder.generate(_NEW_TOKENS, eos_ids, sample_tokens)
