"""What calibrated steering is compared with, and the settings that tuning chooses from."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from experiments.prompting.concepts import Concept
from experiments.prompting.generation import Job, Subject
from geomhooks import Guide, LayerVectors, Steer, fit_layer_vectors
from geomhooks.analysis.word_means import compute_word_differences
from geomhooks.data import read_builtin_passages
from geomhooks.data.tokenization import ContextEncoder
from geomhooks.hooks.base import Edit
from geomhooks.layers import LayerMethod
from geomhooks.models.blocks import find_block_sites
from geomhooks.models.inference import compute_head_input, pad_right
from geomhooks.models.sites import HeadAdapter
from geomhooks.models.tokenizer import load_vocabulary

SETTINGS: dict[str, Sequence[Any]] = {
    "prompt": ("after", "system", "words"),
    "difference of means": (0.4, 0.6, 0.9),
    "Jacobian lens": (0.35, 0.5, 0.7),
    "Guide": (15.0, 30.0, 60.0),
}


def create_prompt(concept: Concept, request: str, wording: str) -> Any:
    """The instruction after the request, as the system message, or with the concept's words."""
    if wording == "system":
        messages = {"system": concept.instruction, "user": request}
        return [{"role": role, "content": text} for role, text in messages.items()]
    if wording == "after":
        return f"{request} {concept.instruction}"
    verb = "Avoid" if concept.is_suppressed else "Use"
    return f"{concept.instruction} {verb} words such as {', '.join(concept.words)}.\n\n{request}"


def compute_lens_vectors(
    adapter: HeadAdapter, rows: list[list[int]], layers: Sequence[int], covectors: Tensor
) -> Float[Tensor, "covector layer d"]:
    """The directions `covector @ J` of TransformerLens's `JacobianLens`, fitted on `rows`.

    Fitting the lens takes `d_model` backward passes, and a row of it takes one. As there, `J` ends
    at the last block's output, and each text weighs the same, without its first and last tokens.
    """
    ids, lengths = pad_right(rows), torch.tensor([[len(row)] for row in rows])
    columns = torch.arange(ids.shape[1])
    is_used = ((columns > 0) & (columns < lengths - 1))[..., None].to(covectors)
    outputs: list[Tensor] = []

    def capture(h: Tensor) -> Tensor:
        torch.set_grad_enabled(True)
        outputs.append(h if h.requires_grad else h.requires_grad_())
        return h

    sites = find_block_sites(adapter, [*layers, -1])
    handles = [site.register(capture) for site in sites]
    compute_head_input(adapter, ids, use_cache=False)
    for handle in handles:
        handle.remove()
    *sources, target = outputs
    vectors = []
    for covector in covectors:
        gradients = torch.autograd.grad(target, sources, is_used * covector, retain_graph=True)
        weights = is_used / is_used.sum(1, keepdim=True)
        vectors.append((torch.stack(gradients) * weights).sum((1, 2)))
    return torch.stack(vectors)


class Baselines:
    """Fits each vector baseline once for `concepts`, and creates the jobs of any baseline."""

    def __init__(self, subject: Subject, concepts: Sequence[Concept]) -> None:
        self._subject = subject
        self._directions = {c.name: subject.geometry.concept_from_words(c.words) for c in concepts}
        self._edits: dict[tuple[str, str], Edit] = {}

    def create_job(self, method: str, setting: Any, concept: Concept, request: str) -> Job:
        if method == "prompt":
            return Job(create_prompt(concept, request, setting))
        if (method, concept.name) not in self._edits:
            self._edits[method, concept.name] = self._create_edit(method, concept.name)
        strength = -setting if concept.is_suppressed else setting
        return Job(request, self._edits[method, concept.name], float(strength))

    def _create_edit(self, method: str, name: str) -> Edit:
        subject, direction = self._subject, self._directions[name]
        if method == "Guide":
            return Guide(direction.intervention(shift=1.0))
        if method == "Jacobian lens":
            directions = self._lens_vectors[name]
        else:
            layers = self._template.layers
            directions = compute_word_differences(
                subject.model, subject.tokenizer, direction, layers
            )
        return Steer(self._template.redirect(directions, LayerMethod.EXTERNAL), where="generated")

    @cached_property
    def _template(self) -> LayerVectors:
        """Vectors with the default layers and lengths, which do not depend on the concept."""
        subject, direction = self._subject, next(iter(self._directions.values()))
        return fit_layer_vectors(subject.model, direction, subject.tokenizer)

    @cached_property
    def _lens_vectors(self) -> dict[str, Tensor]:
        """The lens takes one token, so a concept gets the mean for its words' first tokens.

        The rows are centred. Uncentred, as the lens has them, they steer SmolLM2 to bland text.
        """
        subject = self._subject
        weight = subject.adapter.head.weight.detach()
        weight = weight - weight.mean(0)
        covectors = []
        for direction in self._directions.values():
            words = load_vocabulary(direction.tokenizer_json).spell_words(direction)
            covectors.append(weight[[spellings[0][0] for spellings in words]].mean(0))
        encoder = ContextEncoder(subject.adapter, subject.tokenizer, None, None)
        rows = next(encoder.iter_chunks(read_builtin_passages()))
        layers = self._template.layers
        vectors = compute_lens_vectors(subject.adapter, rows, layers, torch.stack(covectors))
        return dict(zip(self._directions, vectors, strict=True))
