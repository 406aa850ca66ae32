"""The parts of `experiments.prompting` that its figures depend on."""

import torch
from torch.testing import assert_close
from transformer_lens.tools.analysis import JacobianLens

from experiments.prompting.baselines import compute_lens_vectors
from experiments.prompting.concepts import read_concepts
from geomhooks.data import read_builtin_prompts
from geomhooks.models.sites import HeadAdapter
from tests import tiny
from tests.hooks.layered import DeepRig


def test_lens_baseline_has_the_vectors_of_transformer_lens():
    rig, texts = DeepRig("llama", "bridge"), [tiny.TEXTS[0], tiny.TEXTS[2]]
    lens = JacobianLens.fit(
        rig.model, texts, corpus="tiny", skip_first_positions=1, show_progress=False
    )
    expected = torch.cat([lens.lens_vectors(rig.model, 9, layer) for layer in (1, 2)])
    rows = [rig.model.to_tokens(text)[0].tolist() for text in texts]
    covectors = rig.twin.lm_head.weight.detach()[[9]]
    (actual,) = compute_lens_vectors(HeadAdapter(rig.twin), rows, (1, 2), covectors)
    assert_close(actual / len(texts), expected, atol=1e-4, rtol=1e-4)


def test_reported_concepts_and_requests_are_new_to_tuning_and_calibration():
    tuning, reported = read_concepts("tuning"), read_concepts("report")
    assert (len(tuning), len(reported)) == (14, 28)
    used = {text for concept in tuning for text in (concept.name, *concept.requests)}
    used.update(read_builtin_prompts(chat=True))
    assert not used & {text for concept in reported for text in (concept.name, *concept.requests)}
