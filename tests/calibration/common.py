"""An edit with known parts, and its rule as a loop over tokens on an untouched model."""

import math

import torch

from geomhooks import CalibratedEdit, fit_layer_vectors
from geomhooks.calibration.edit import EditParameters
from geomhooks.calibration.tokens import list_phrase_steps
from tests import tiny
from tests.hooks.layered import CONTEXTS, get_blocks, hook_outputs

SETTINGS = EditParameters(layer_strength=3.0, feedback=0.7, half_life=4.0, ramp_length=3.0)


def create_edit(rig, settings=SETTINGS):
    """Every third token counts, so that random texts exercise the feedback."""
    concept = rig.geometry.concept_from_words(["cat", "the king saw"])
    vectors = fit_layer_vectors(rig.model, concept, layers=[1, 2], contexts=CONTEXTS)
    weights = (torch.arange(tiny.VOCAB) % 3) / 2
    steps = list_phrase_steps(concept)
    return CalibratedEdit("cat", concept.dual, weights, steps, vectors, settings)


@torch.no_grad()
def compute_next_logits(twin, edit, prompt, reply, strength=1.0):
    settings, weights = edit.settings, edit.token_weights.tolist()

    def count_tokens(tokens):
        distances = range(len(tokens) - 1, -1, -1)
        pairs = zip(tokens, distances, strict=True)
        return [
            weights[token] * 0.5 ** (distance / settings.half_life) for token, distance in pairs
        ]

    gains = [0.0] * (len(prompt) - 1) + [
        min(1, (step + 1) / settings.ramp_length)
        * math.exp(-settings.feedback * sum(count_tokens(reply[:step])))
        for step in range(len(reply) + 1)
    ]
    scales = strength * settings.layer_strength * torch.tensor(gains)[:, None]
    (vectors,) = edit.layer_vectors
    functions = {
        get_blocks(twin)[layer]: lambda h, layer=layer: h + scales * vectors[layer].float()
        for layer in vectors.layers
    }
    with hook_outputs(functions):
        logits = twin(torch.tensor([prompt + reply])).logits[0, -1]
    for token, count in zip(reply, count_tokens(reply), strict=True):
        logits[token] -= min(1, strength) * settings.repetition_penalty * count
    steps = [[token for token in step if token >= 0] for step in edit.phrase_steps.tolist()]
    for token in {last for *prefix, last in steps if reply[-len(prefix) :] == prefix}:
        logits[token] += min(1, strength) * settings.phrase_bonus
    return logits


def decode_reply(twin, edit, prompt, count, strength=1.0):
    reply = []
    for _ in range(count):
        reply.append(compute_next_logits(twin, edit, prompt, reply, strength).argmax().item())
    return reply
