"""Adapted, quantized and multimodal models, saved as checkpoints.

Each builder writes a checkpoint to a directory and returns the same model in memory.
"""

import json
from functools import partial

import peft
import torch
import transformers
from typer.testing import CliRunner

from geomhooks.cli import app
from tests import tiny

LORA = {"target_modules": ["q_proj", "v_proj"], "init_lora_weights": False}


def saved(model, directory):
    model.save_pretrained(directory)
    tiny.tokenizer().save_pretrained(directory)
    return model


def adapted(
    config, directory, base_model=None, loader=transformers.AutoModelForCausalLM, **options
):
    """Saves an adapter to `directory`, and its base model to a sibling directory."""
    base = directory.with_name("base")
    saved(base_model or tiny.model("llama"), base)
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = peft.get_peft_model(loader.from_pretrained(base, **options), config)
        for parameter in model.parameters():
            if parameter.requires_grad:  # So that a trained copy differs from its original.
                parameter.add_(0.2 * torch.randn_like(parameter))
    model.save_pretrained(directory)
    return model.eval()


def lora(directory, **options):
    return adapted(peft.LoraConfig(task_type="CAUSAL_LM", **LORA | options), directory)


def save_lora_with_new_token(directory):
    model, tokenizer = lora(directory), tiny.tokenizer()
    tokenizer.add_tokens([f"<{i}>" for i in range(len(tokenizer), tiny.VOCAB + 1)])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.save_pretrained(directory, save_embedding_layers=True)
    tokenizer.save_pretrained(directory)
    return model


def save_quantized(directory, **bits):
    # 4-bit kernels need widths that are multiples of 64.
    model = tiny.model("llama", hidden_size=64, intermediate_size=64, head_dim=16)
    # 8-bit layers treat activations over 6 as outliers, which they do not quantize.
    with torch.no_grad():
        model.model.layers[0].input_layernorm.weight.mul_(3)
    unquantized = directory.with_name("unquantized")
    model.save_pretrained(unquantized)
    config = transformers.BitsAndBytesConfig(**bits)
    load = partial(transformers.AutoModelForCausalLM.from_pretrained, device_map="cpu")
    return saved(load(unquantized, quantization_config=config), directory)


def save_multimodal(name, directory):
    return saved(tiny.model(name), directory)


WRAPPED = {
    "LoRA": lora,
    "LoRA with a trained head": partial(lora, modules_to_save=["lm_head"]),
    "LoRA with a new token": save_lora_with_new_token,
    "8-bit": partial(save_quantized, load_in_8bit=True),
    "4-bit": partial(save_quantized, load_in_4bit=True),
}
LANGUAGE_MODELS = WRAPPED | {name: partial(save_multimodal, name) for name in tiny.MULTIMODAL}


def lora_reward_model(directory, name="llama", **options):
    trunk = tiny.model(name, loader=transformers.AutoModel)
    config = peft.LoraConfig(task_type="SEQ_CLS", **LORA | options)
    return adapted(
        config, directory, trunk, transformers.AutoModelForSequenceClassification, num_labels=3
    )


def save_armorm(directory):
    """Saves ArmoRM's tensor names and remote class. Returns a model of its pre-gate scores."""
    model = tiny.model(
        "llama", loader=transformers.AutoModelForSequenceClassification, num_labels=19
    )
    tensors = {k.replace("score", "regression_layer"): v for k, v in model.state_dict().items()}
    tensors |= {
        "reward_transform_matrix": torch.eye(19),
        "gating.layers.0.weight": torch.ones(8, 32),
    }
    model.save_pretrained(directory, state_dict=tensors)
    tiny.tokenizer().save_pretrained(directory)
    config = json.loads((directory / "config.json").read_text())
    del config["id2label"], config["label2id"]
    config["architectures"] = ["LlamaForRewardModelWithGating"]
    config["auto_map"] = {
        "AutoModelForSequenceClassification": "custom.LlamaForRewardModelWithGating"
    }
    (directory / "config.json").write_text(json.dumps(config))
    (directory / "custom.py").write_text("raise SystemExit('Remote code was run.')")
    return model


REWARD_MODELS = {
    "LoRA on llama": lora_reward_model,
    "LoRA on bert": partial(lora_reward_model, name="bert", target_modules=["query"]),
    "ArmoRM's layout": save_armorm,
}


def command(*arguments):
    """Runs a command with --json and returns its parsed output."""
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def steer_command(model, directory, *extra_options):
    pairs = directory / "pairs.csv"
    pairs.write_text("lo,hi\n" + "".join(f"{lo},{hi}\n" for lo, hi in tiny.GENDER))
    options = ["--concept", pairs, "--prompt", tiny.TEXTS[0], "--shifts", 3, "--new-tokens", 2]
    return command("steer", model, *options, "--unguarded", *extra_options)
