"""A small experiment, and the same edits applied directly to the model."""

from contextlib import contextmanager

import torch

from geomhooks import Clamp, Experiment, Guide, RepresentationGeometry, Steer, attach
from tests import tiny

TRAIN_PAIRS = [(10 + i, 50 + i) for i in range(6)]
HELD_OUT_PAIRS = [(20 + i, 60 + i) for i in range(24)]
EOS_ID = 2


def prompts(count=6):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(4, 44, (2 + i % 5,), generator=generator).tolist() for i in range(count)]


@contextmanager
def edit_embeddings(model, shift):
    """An edit like another library's, which reaches the cache."""
    inner = getattr(model, "original_model", model)

    def edit(_module, _args, embedded):
        return embedded + 0.1 * shift * embedded.roll(1, -1)

    with inner.get_input_embeddings().register_forward_hook(edit):
        yield


HOOKS = {
    "steer": lambda concept, shift: [Steer(concept.intervention(shift=shift))],
    "set": lambda concept, shift: [Clamp(concept, shift, where="last")],
    "if": lambda concept, shift: [Steer(concept.intervention(shift=shift), where=concept.below(0))],
    "guided": lambda concept, shift: [Guide(concept.intervention(shift=shift))],
    "both": lambda concept, shift: [Guide(concept.intervention(shift=1), shift), Clamp(concept, 1)],
    "rule": lambda concept, shift: [Clamp(concept, shift, where=lambda h: h[..., 0] > 0)],
}


def edits(model, names):
    available = HOOKS | {"trunk": lambda concept, shift: edit_embeddings(model, shift)}
    return {name: available[name] for name in names}


def applied(model, method, shift):
    """The context manager that a user would enter to get this condition."""
    if method in ("trunk", "unedited", "noop"):
        return edit_embeddings(model, shift)
    concept = RepresentationGeometry.from_hf(model).concept(TRAIN_PAIRS)
    return attach(model, *HOOKS["steer" if method == "metric" else method](concept, shift))


def experiment(contexts=None, **options):
    """No text depends on the search for a matched shift, so `matched_effect=0` skips it."""
    defaults = {
        "held_out": {"c": HELD_OUT_PAIRS},
        "methods": ["metric"],
        "shifts": [3],
        "matched_effect": 0,
    }
    return Experiment(
        {"c": TRAIN_PAIRS}, prompts() if contexts is None else contexts, **defaults | options
    )


def ids(row):
    return [int(token) for token in row.token_ids.split()]


def prompt_ids(row):
    """Without a tokenizer, a prompt reads "<id 5><id 9>"."""
    return [int(part.removeprefix("<id ")) for part in row.prompt.split(">")[:-1]]


def create_early_ending_model(name="llama", **options):
    """A model with many EOS tokens."""
    model = tiny.model(name, **options)
    model.generation_config.eos_token_id = [EOS_ID, *range(100, 112)]
    return model


def assert_matches_transformers(results, model, new_tokens):
    """Compares each greedy text with that of `model.generate` under the same edit."""
    eos_ids = {EOS_ID, *torch.tensor(model.generation_config.eos_token_id).view(-1).tolist()}
    for (method, shift), texts in results.texts.groupby(["method", "shift"]):
        with applied(model, method, shift):
            for row in texts.itertuples():
                prompt = torch.tensor([prompt_ids(row)], device=model.device)
                options = {"max_new_tokens": new_tokens, "attention_mask": torch.ones_like(prompt)}
                output = model.generate(prompt, do_sample=False, **options)
                expected = output[0, prompt.shape[1] :].tolist()
                assert ids(row) == [token for token in expected if token not in eos_ids], method
                assert row.ended == (expected[-1] in eos_ids)
