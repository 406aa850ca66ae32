"""Tiny real tokenizers, models and Bridges, built with no download."""

import copy
import os
from functools import cache, cached_property

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformer_lens.model_bridge import TransformerBridge

from geomhooks import RepresentationGeometry

VOCAB = 160
GENDER = [(" king", " queen"), (" man", " woman"), (" he", " she")]
PLURAL = [(" cat", " cats"), (" dog", " dogs")]
TEXTS = ["the king saw the dog", "a cat", "he saw a woman"]
_CORPUS = ["so the king saw a queen man woman he she cat cats dog dogs King Queen"] * 5


@cache
def _trained(kind):
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    if kind == "byte-level":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
    else:
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    special = ["<pad>", "<s>", "</s>", "<unk>"]
    backend.train_from_iterator(_CORPUS, trainers.BpeTrainer(special_tokens=special))
    if kind == "prepending":  # Llama 2's kind
        backend.pre_tokenizer = None
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        backend.normalizer = normalizers.Sequence(steps)
        steps = [decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        backend.decoder = decoders.Sequence(steps)
    return backend.to_str()


def tokenizer(kind="byte-level"):
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_trained(kind)),
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
    )


def unembedding(d=8, vocab=60, seed=0):
    """Correlated, off-centre columns, so that a missing transpose or mean shows."""
    generator = torch.Generator().manual_seed(seed)
    mix, noise = (torch.randn(d, n, generator=generator, dtype=torch.float64) for n in (d, vocab))
    return (mix + 3 * torch.eye(d)) @ noise + 5


_SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_LLAMA = {"intermediate_size": 48, "num_key_value_heads": 4, "head_dim": 8}
_OPT = {"ffn_dim": 48, "word_embed_proj_dim": 32}
_MAMBA = {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 8}
# name: (model type, options)
SUPPORTED = {
    "gpt2": ("gpt2", {}),
    "gpt_neox": ("gpt_neox", {"intermediate_size": 48}),
    "gptj": ("gptj", {"rotary_dim": 4}),
    "llama": ("llama", _LLAMA),
    "mistral": ("mistral", _LLAMA),
    "mixtral": ("mixtral", _LLAMA),
    "qwen2": ("qwen2", _LLAMA),
    "qwen3": ("qwen3", _LLAMA),
    "phi": ("phi", _LLAMA),
    "phi3": ("phi3", _LLAMA),
    "gemma": ("gemma", _LLAMA),
    "gemma3": ("gemma3_text", _LLAMA),
    "bloom": ("bloom", {}),
    "olmo": ("olmo", _LLAMA),
    "olmo2": ("olmo2", _LLAMA),
    "mamba": ("mamba", {"state_size": 4}),
    "opt": ("opt", _OPT),
}
# name: (model type, options, cause)
REFUSED = {
    "gemma2": ("gemma2", _LLAMA, "soft cap"),
    "gemma3 with a cap": ("gemma3_text", _LLAMA | {"final_logit_softcapping": 30.0}, "soft cap"),
    "nanochat": ("nanochat", _LLAMA, "soft cap"),
    "cohere": ("cohere", _LLAMA, "scales its logits"),
    "granite": ("granite", _LLAMA | {"logits_scaling": 8.0}, "scales its logits"),
    "falcon_h1": ("falcon_h1", _LLAMA | _MAMBA | {"lm_head_multiplier": 0.5}, "scales its logits"),
    "opt with project_out": ("opt", _OPT | {"word_embed_proj_dim": 16}, "output projection"),
    "modernbert decoder": (
        "modernbert-decoder",
        {"intermediate_size": 48, "num_hidden_layers": 2},
        "output projection",
    ),
    "bert": ("bert", {"intermediate_size": 48}, "not causal"),
    "t5": ("t5", {"d_ff": 48, "d_kv": 8, "decoder_start_token_id": 0}, "not a causal"),
}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_CLIP = _VISION | {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
_QWEN_VISION = {"depth": 1, "num_heads": 2, "hidden_size": 16}
_MROPE = {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}}
_PER_LAYER = {"vocab_size_per_layer_input": VOCAB, "hidden_size_per_layer_input": 4}
_GEMMA_3N = _PER_LAYER | {"num_kv_shared_layers": 0, "activation_sparsity_pattern": [0.0]}
_GEMMA_4 = _PER_LAYER | {"global_head_dim": 8}
# name: (model type, options of the text side, the other options). Never put one on a Bridge.
MULTIMODAL = {
    "llava": ("llava", {"model_type": "llama"}, {"vision_config": _CLIP}),
    "qwen2_vl": ("qwen2_vl", _MROPE, {"vision_config": _QWEN_VISION | {"embed_dim": 16}}),
    "qwen3_vl": (
        "qwen3_vl",
        _MROPE,
        {"vision_config": _QWEN_VISION | {"intermediate_size": 16, "out_hidden_size": 32}},
    ),
    "mistral3": ("mistral3", {"model_type": "mistral"}, {"vision_config": _CLIP}),
    "llama4": (
        "llama4",
        {"intermediate_size_mlp": 48, "num_local_experts": 2},
        {
            "vision_config": _CLIP
            | {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16}
        },
    ),
    "gemma3 with vision": ("gemma3", {}, {"vision_config": _CLIP}),
    "gemma4 without a cap": ("gemma4", _GEMMA_4, {}),
}
# As REFUSED. These are the text sides of multimodal models, so they too stay off a Bridge.
REFUSED_TEXT_SIDES = {
    "gemma3n": ("gemma3n_text", _LLAMA | _GEMMA_3N, "soft cap"),
    "gemma4 with a cap": (
        "gemma4_text",
        _LLAMA | _GEMMA_4 | {"final_logit_softcapping": 30.0},
        "soft cap",
    ),
}
_LOADERS = {"bert": transformers.AutoModelForMaskedLM, "t5": transformers.AutoModelForSeq2SeqLM}


def model(name, seed=0, loader=None, **options):
    if name in MULTIMODAL:
        kind, text, others = copy.deepcopy(MULTIMODAL[name])
        settings = others | {"text_config": _SIZES | _LLAMA | text | options}
        loader = transformers.AutoModelForImageTextToText
    else:
        kind, own, *_ = (SUPPORTED | REFUSED | REFUSED_TEXT_SIDES)[name]
        settings = _SIZES | own | options
    config = transformers.AutoConfig.for_model(kind, **settings)
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        hf = (loader or _LOADERS.get(kind, transformers.AutoModelForCausalLM)).from_config(config)
        # Default gains of 1 and biases of 0 would hide the wrong side of the norm.
        for parameter in hf.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    hf.config.architectures = [type(hf).__name__]
    return hf.eval()


def bridge(hf, tok=None):
    if "GEOMHOOKS_SKIP_BRIDGE" in os.environ:
        pytest.skip("TransformerLens does not support this release of transformers")
    # TransformerLens would run `pip install torchvision`, which replaces torch.
    kinds = [kind for kind, *_ in (MULTIMODAL | REFUSED_TEXT_SIDES).values()]
    is_multimodal = hasattr(hf.config, "vision_config") or hf.config.model_type in kinds
    assert not is_multimodal, "Never boot a Bridge on a multimodal model."
    return TransformerBridge.boot_transformers(
        "tiny", hf_model=hf, tokenizer=tok or tokenizer(), dtype=hf.dtype, device="cpu"
    )


class Rig:
    """A model behind one backend, an untouched `twin` as the oracle, and two concepts."""

    def __init__(self, name, backend, dtype=torch.float32):
        self.name, self.dtype = name, dtype
        self.hf, self.tokenizer = model(name).to(dtype), tokenizer()
        weight = self.hf.get_output_embeddings().weight.detach().double()
        self.is_bridge = backend == "bridge"
        self.model = bridge(self.hf) if self.is_bridge else self.hf
        self.geometry = RepresentationGeometry.from_hf(self.model, self.tokenizer)
        self.gender = self.geometry.concept(GENDER, "gender")
        self.plural = self.geometry.concept(PLURAL, "plural")
        self.vector = self.gender.intervention(shift=3.0)
        self.bias = weight @ self.vector.raw
        self.ids = self.batch(TEXTS[:1])[0]

    @cached_property
    def twin(self):
        return model(self.name).to(self.dtype)

    @property
    def head(self):
        head = self.hf.get_output_embeddings()
        return head.original_component if self.is_bridge else head

    def batch(self, texts=TEXTS, side="left"):
        encoded = self.tokenizer(texts, padding=True, padding_side=side, return_tensors="pt")
        return encoded.input_ids, encoded.attention_mask

    def logits(self, ids=None, mask=None):
        ids, options = self.ids if ids is None else ids, {}
        if mask is not None:
            options["attention_mask"] = mask
            if not self.is_bridge:
                options["position_ids"] = (mask.cumsum(1) - 1).clamp_min(0)
        output = self.model(ids, **options)
        return output if self.is_bridge else output.logits

    def generate(self, ids, mask=None, cache=True, n=5):
        """The new tokens from the backend's own greedy loop."""
        options = {"max_new_tokens": n, "do_sample": False, "attention_mask": mask}
        if self.is_bridge:
            options |= {"use_past_kv_cache": cache, "stop_at_eos": False, "verbose": False}
        else:
            options |= {"use_cache": cache, "eos_token_id": None}
        return self.model.generate(ids, **options)[:, ids.shape[1] :]

    def decode_greedily(self, text, scale=1.0, n=5):
        """The same from the twin, with no hook and no cache, by adding the logit bias."""
        ids = self.batch([text])[0]
        for _ in range(n):
            token = (self.twin(ids).logits[:, -1] + scale * self.bias).argmax(-1)
            ids = torch.cat([ids, token[:, None]], 1)
        return ids[0, -n:]

    def gap(self, logits, concept):
        lo, hi = torch.tensor(concept.pairs).T
        return (logits[..., hi].double() - logits[..., lo]).mean(-1).detach()


def hooks_of(module):
    """Everything that attaching could leave behind."""
    return [
        (list(m._forward_hooks), list(m._forward_pre_hooks), "forward" in vars(m))
        for m in module.modules()
    ]
