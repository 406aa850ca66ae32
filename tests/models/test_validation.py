import pytest
import torch
from accelerate import cpu_offload
from torch import nn
from transformer_lens.model_bridge.remote_bridge import RemoteBridge

from geomhooks import RepresentationGeometry, Steer, UnsupportedModelError, attach
from tests import tiny


@pytest.mark.parametrize("name", tiny.SUPPORTED)
def test_supported_models_move_by_logit_bias(name, backend):
    rig = tiny.Rig(name, backend)
    before = rig.logits()
    with attach(rig.model, Steer(rig.vector)):
        change = rig.logits() - before
        assert torch.equal(rig.generate(rig.ids)[0], rig.decode_greedily(tiny.TEXTS[0]))
    torch.testing.assert_close(change[0].double(), rig.bias.expand_as(change[0]), atol=1e-4, rtol=0)
    assert rig.geometry.basis == RepresentationGeometry.from_hf(rig.twin).basis


@pytest.mark.parametrize("name", tiny.REFUSED)
def test_unsupported_models_name_their_cause(name, backend):
    hf = tiny.model(name)
    model = tiny.bridge(hf) if backend == "bridge" else hf
    before = tiny.hooks_of(hf)
    with pytest.raises(UnsupportedModelError, match=tiny.REFUSED[name][2]):
        RepresentationGeometry.from_hf(model)
    assert tiny.hooks_of(hf) == before


def test_attach_applies_contract_to_basis_fitted_from_tensor():
    hf = tiny.model("gemma2")
    vector = RepresentationGeometry.fit(hf.lm_head.weight.T).concept([(4, 5)]).intervention()
    with pytest.raises(UnsupportedModelError, match="soft cap"):
        attach(hf, Steer(vector))


class LowRank(nn.Linear):
    def forward(self, h):
        return super().forward(h) + h.sum(-1, keepdim=True)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (nn.utils.parametrizations.weight_norm, "parametrized"),
        (nn.utils.spectral_norm, "parametrized"),
        (lambda head: setattr(head, "__class__", LowRank), "custom module"),
        (lambda head: setattr(head, "forward", lambda h: 2 * h), "custom forward"),
        (lambda head: head.to("meta"), "meta"),
        (cpu_offload, "offloaded"),
        (lambda h: setattr(h, "weight", nn.Parameter(h.weight.char(), False)), "quantized"),
    ],
)
def test_altered_heads_raise(llama, spoil, cause):
    spoil(llama.head)
    with pytest.raises(UnsupportedModelError, match=cause):
        RepresentationGeometry.from_hf(llama.model)


@pytest.mark.parametrize("process", ["process_weights", "enable_compatibility_mode"])
def test_compatibility_processing_raises(process):
    bridge = tiny.bridge(tiny.model("gpt2"))
    getattr(bridge, process)()
    with pytest.raises(UnsupportedModelError, match="compatibility"):
        RepresentationGeometry.from_bridge(bridge)


def test_inconsistent_sizes_raise():
    bridge = tiny.bridge(tiny.model("llama"))
    bridge.cfg.d_vocab_out += 1
    with pytest.raises(UnsupportedModelError, match="inconsistent"):
        RepresentationGeometry.from_bridge(bridge)


def test_objects_without_local_head_raise():
    for thing in (object.__new__(RemoteBridge), "gpt2", tiny.model("llama").model):
        with pytest.raises(UnsupportedModelError, match="not a local|vocabulary head"):
            RepresentationGeometry.from_bridge(thing)


class Stabiliser(nn.Module):
    """An RMSNorm by another name."""

    def forward(self, h):
        return 1.5 * h / h.square().mean(-1, keepdim=True).sqrt()


class NotANorm(nn.Module):
    def forward(self, h):
        return h.tanh()


class NormThenMix(nn.Module):
    def forward(self, h):
        return Stabiliser().forward(h).cumsum(-1)


def test_norm_is_detected_by_behaviour():
    hf = tiny.model("llama")
    for norm in (Stabiliser(), nn.LayerNorm(32, elementwise_affine=False)):
        hf.model.norm = norm
        RepresentationGeometry.from_hf(hf)
    for other in (NotANorm(), NormThenMix(), nn.Identity()):
        hf.model.norm = other
        with pytest.raises(UnsupportedModelError, match="not the output of a final"):
            RepresentationGeometry.from_hf(hf)


def test_overflowing_activations_raise():
    hf = tiny.model("gpt2").half()
    hf.transformer.wpe.weight.data.fill_(torch.inf)
    with pytest.raises(UnsupportedModelError, match="not finite in torch.float16"):
        RepresentationGeometry.from_hf(hf)


def test_probe_leaves_training_flags_hooks_and_random_state():
    hf, calls = tiny.model("gpt2").train(), []
    hf.transformer.ln_f.eval()
    hf.lm_head.register_forward_hook(lambda *_: calls.append(1))
    flags, state = [m.training for m in hf.modules()], torch.get_rng_state()
    RepresentationGeometry.from_hf(hf)
    assert [m.training for m in hf.modules()] == flags and "training" not in vars(nn.Module)
    assert torch.equal(torch.get_rng_state(), state) and not calls
    hf(torch.tensor([[3]]))
    assert calls
