import pytest
import torch
from torch import nn

from geomhooks import Clamp, Experiment, GeometryError, Record, Steer, attach
from geomhooks.hooks.base import forbid_edits, require_unedited
from geomhooks.models.sites import HeadAdapter
from tests import tiny
from tests.hooks.threads import run_in_thread

POINT = "unembed.hook_in"


def after_the_norm(rig, edit):
    rig.hf.model.norm = nn.Sequential(rig.hf.model.norm, edit)


WAYS = {
    "attach": lambda rig, edit: attach(rig.model, Record(rig.gender), edit),
    "attach to the wrapped model": lambda rig, edit: attach(rig.hf, edit),
    "another thread": lambda rig, edit: run_in_thread(lambda: attach(rig.model, edit)),
    "add_hook": lambda rig, edit: rig.model.add_hook(POINT, edit),
    "at the norm": lambda rig, edit: rig.model.add_hook("ln_final.hook_out", edit),
    "permanent": lambda rig, edit: rig.model.add_hook(POINT, edit, is_permanent=True),
    "lambda": lambda rig, edit: rig.model.add_hook("blocks.0.hook_out", lambda h, hook: edit(h)),
    "PyTorch hook": lambda rig, edit: rig.head.register_forward_pre_hook(lambda _, a: edit(a[0])),
    "Sequential": after_the_norm,
}


@pytest.mark.parametrize("way", WAYS)
def test_edit_raises_however_is_registered(way):
    rig = tiny.Rig("llama", "bridge")
    require_unedited(HeadAdapter(rig.model), "Measuring")
    WAYS[way](rig, Steer(rig.vector))
    with pytest.raises(GeometryError, match="Measuring: Steer.* is still attached"):
        require_unedited(HeadAdapter(rig.model), "Measuring")


def test_edit_that_would_not_change_probe_raises(llama):
    for edit in (
        Steer(llama.vector, 0),
        Steer(llama.vector, [1, 2, 3]),
        Steer(llama.vector, where=torch.ones(2, 9, dtype=torch.bool)),
        Clamp(llama.gender, 1, where=llama.plural.above(1e9)),
    ):
        with attach(llama.model, edit), pytest.raises(GeometryError, match="still attached"):
            require_unedited(HeadAdapter(llama.model), "Measuring")
    require_unedited(HeadAdapter(llama.model), "Measuring")


def test_run_inside_bridges_own_hooks_raises():
    rig = tiny.Rig("llama", "bridge")
    experiment = Experiment({"gender": tiny.GENDER}, tiny.TEXTS)
    edited = rig.model.hooks([(POINT, Steer(rig.vector))])
    with edited, pytest.raises(GeometryError, match="still attached"):
        experiment.run(rig.model)


def test_record_is_allowed_and_skips_the_probe():
    rig = tiny.Rig("llama", "bridge")
    reader = Record(rig.gender)
    with attach(rig.model, reader), rig.model.hooks([(POINT, reader)]):
        require_unedited(HeadAdapter(rig.model), "Measuring")
        assert not reader.values
        rig.logits()
    assert len(reader.values) == 2


def test_edit_that_arrives_during_measurement_raises_in_that_thread_only(llama):
    before = llama.logits()
    with forbid_edits("Measuring"), attach(llama.model, Steer(llama.vector)):
        assert not torch.equal(run_in_thread(llama.logits), before)
        with pytest.raises(GeometryError, match="still attached"):
            llama.logits()
