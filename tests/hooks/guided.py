"""An oracle for Guide: the rule on each row alone, from its whole text, with no hook or cache."""

import torch

from geomhooks.hooks.guide import GuideRule

STRENGTH = 3.0


def guided_logits(logits, bias, strength, tokens, mask=None):
    dtype = torch.promote_types(logits.dtype, torch.float32)
    return GuideRule(bias.to(dtype))(logits, strength, tokens, mask)


def next_logits(rig, tokens, strength=STRENGTH, offset=0):
    """What follows one unpadded text. `offset` is what other edits add to the logits first."""
    with torch.no_grad():
        logits = rig.twin(tokens[None], use_cache=False).logits[:, -1].float() + offset
    strength = torch.tensor([float(strength)])
    return guided_logits(logits.float(), rig.bias.float(), strength, tokens[None])[0]


def greedy(rig, tokens, strength=STRENGTH, n=8):
    for _ in range(n):
        tokens = torch.cat([tokens, next_logits(rig, tokens, strength).argmax()[None]])
    return tokens[-n:]


def greedy_rows(rig, ids, mask, strengths=(STRENGTH,) * 3, n=8):
    rows = zip(ids, mask.bool(), strengths, strict=False)
    return torch.stack([greedy(rig, row[real], strength, n) for row, real, strength in rows])


def generate(hf, ids, mask=None, n=8, **options):
    """Hugging Face's loop from a fixed seed, with each step's logits."""
    torch.manual_seed(0)
    options |= {"return_dict_in_generate": True, "output_logits": True, "eos_token_id": None}
    return hf.generate(ids, attention_mask=mask, max_new_tokens=n, **options)


def generate_by_oracle(rig, ids, mask, strengths=(STRENGTH,) * 3, **options):
    """The twin's own loop with no cache, each step's logits replaced with the oracle's."""

    def replace(_module, _args, kwargs, output):
        rows = kwargs["input_ids"]
        copies = len(rows) // len(ids)
        for index, row in enumerate(rows):
            padding = int((mask[index // copies] == 0).sum())
            output.logits[index, -1] = next_logits(rig, row[padding:], strengths[index // copies])

    def only_in_the_loop(module, args, kwargs, output):
        if not args:  # The oracle passes its tokens by position.
            replace(module, args, kwargs, output)

    with rig.twin.register_forward_hook(only_in_the_loop, with_kwargs=True):
        return generate(rig.twin, ids, mask, use_cache=False, **options)


def assert_close(actual, expected):
    torch.testing.assert_close(actual.detach(), expected, atol=2e-3, rtol=0)


def assert_same_generation(actual, expected):
    assert torch.equal(actual.sequences, expected.sequences)
    assert_close(torch.stack(actual.logits), torch.stack(expected.logits))
