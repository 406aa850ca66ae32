"""Chat templates, written to behave as those of the named model families do."""

import json

import pandas as pd
import pytest
import torch
from tokenizers import ByteLevelBPETokenizer, Tokenizer
from transformers import PreTrainedTokenizerFast

from geomhooks import Experiment, GeometryError, RepresentationGeometry, activations, read_contexts
from tests import tiny

TURNS = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}"
PLAIN = TURNS + "{% if add_generation_prompt %}assistant:{% endif %}"


def create_conversation(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]


class ChatModel:
    """A tiny model whose tokenizer encodes every character."""

    def __init__(self, template):
        backend = ByteLevelBPETokenizer()
        backend.train_from_iterator(
            [], special_tokens=["<pad>", "<s>", "</s>"], show_progress=False
        )
        self.tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=Tokenizer.from_str(backend.to_str()), chat_template=template
        )
        self.model = tiny.model("llama", vocab_size=259, max_position_embeddings=256)
        self.geometry = RepresentationGeometry.from_hf(self.model, self.tokenizer)

    def get_activations(self, contexts, **options):
        return activations(self.model, self.geometry, contexts, self.tokenizer, **options)

    def run_experiment(self, contexts, **options):
        experiment = Experiment(
            {"c": [(4, 5)]}, contexts, methods=["metric"], shifts=[1], **options
        )
        return experiment.run(self.model, self.tokenizer, geometry=self.geometry)

    def assert_renders_as(self, conversation, expected_text, **options):
        expected = self.get_activations([self.tokenizer.encode(expected_text)])
        assert torch.equal(self.get_activations([conversation], **options).raw, expected.raw)


def test_tool_call_without_content_is_rendered(tmp_path):
    chat_model = ChatModel(
        "{% for m in messages %}{{ m.role + ':' + m.content }}"
        "{% for call in m.tool_calls %}{{ call.name }}(){% endfor %};{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    tool_call = {"role": "assistant", "content": None, "tool_calls": [{"name": "f"}]}
    messages = [*create_conversation("a"), tool_call, {"role": "tool", "content": "7"}]
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": messages}))
    pd.DataFrame({"messages": [messages]}).to_parquet(tmp_path / "a.parquet")
    from_pandas = pd.read_parquet(tmp_path / "a.parquet").messages[0]
    for conversation in (messages, from_pandas, *read_contexts(tmp_path / "a.jsonl")):
        chat_model.assert_renders_as(conversation, "user:a;assistant:f();tool:7;assistant:")
    with pytest.raises(GeometryError, match="ends in a tool call"):
        chat_model.get_activations([messages[:2]])
    with pytest.raises(GeometryError, match="has the message"):
        chat_model.get_activations([create_conversation("a", None, "b")])


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        (  # Llama 3.2
            "  {% if strftime_now is defined %}{{ strftime_now('%d %b %Y') }}{% endif %}",
            "15 Jan 2026",
        ),
        (  # gpt-oss
            "\n{% macro f() %}{{ 'on ' + strftime_now('%Y-%m-%d') }}{% endmacro %}{{ f() }}",
            "\non 2026-01-15",
        ),
        ("{% set f = '%A %-m %H:%M' %}{{ strftime_now(f) }}", "Thursday 1 12:00"),
    ],
)
def test_template_date_is_fixed_and_recorded(header, expected):
    chat_model = ChatModel(header + PLAIN)
    chat_model.assert_renders_as(create_conversation("a"), f"{expected}user:a;assistant:")
    contexts = chat_model.run_experiment(["a"], chat=True).manifest["contexts"]
    assert contexts["chat_template"]["date"] == "2026-01-15T12:00:00"
    assert chat_model.tokenizer.chat_template == header + PLAIN


def create_thinking_template(generation_prompt, answer_header):
    return (
        "{% for m in messages %}{{ m.role }}:{% if m.role == 'assistant' %}"
        + answer_header
        + "{% endif %}{{ m.content }};{% endfor %}{% if add_generation_prompt %}assistant:"
        + generation_prompt
        + "{% endif %}"
    )


SWITCHED = create_thinking_template(
    "<think>{% if enable_thinking is false %}</think>{% endif %}", ""
)
CHANNELS = create_thinking_template("", "<|channel|>final<|message|>")
THINKING_ON = {"template_args": {"enable_thinking": True}}


@pytest.mark.parametrize(
    ("template", "answer_start", "reasoning_start"),
    [
        (SWITCHED, "<think></think>", "<think>"),
        (CHANNELS, "<|channel|>final<|message|>", ""),
        (create_thinking_template("<think>", "<think></think>"), "<think></think>", "<think>"),
        (create_thinking_template("", " "), "", ""),
    ],
    ids=["switch", "channels", "no switch", "space"],
)
def test_prompt_ends_at_the_answer_by_default(template, answer_start, reasoning_start):
    chat_model = ChatModel(template)
    for options, ending in (({}, answer_start), (THINKING_ON, reasoning_start)):
        expected = f"user:a;assistant:{ending}"
        chat_model.assert_renders_as(create_conversation("a"), expected, **options)
        actual = chat_model.run_experiment(["a"], chat=True, **options)
        reference = chat_model.run_experiment([chat_model.tokenizer.encode(expected)])
        assert actual.manifest["contexts"]["hash"] == reference.manifest["contexts"]["hash"]


def test_unavoidable_reasoning_is_rejected_with_working_remedies():
    chat_model = ChatModel(create_thinking_template("<think>\n", ""))  # DeepSeek-R1
    with pytest.raises(GeometryError, match="ends the prompt in '<think>'.*enable_thinking"):
        chat_model.run_experiment(["a"], chat=True)
    chat_model.run_experiment(["a"], chat=True, **THINKING_ON)
    chat_model.assert_renders_as(create_conversation("a", "It is"), "user:a;assistant:It is")


def test_system_prompt_and_arguments_are_applied_and_recorded():
    chat_model = ChatModel("{{ effort }}|" + SWITCHED)
    with_system = [{"role": "system", "content": "own"}, *create_conversation("b")]
    options = {"system_prompt": "S", "template_args": {"effort": "low"}}
    manifest = chat_model.run_experiment(["a", with_system], chat=True, **options).manifest
    expected = [
        chat_model.tokenizer.encode(f"low|system:{system};user:{text};assistant:<think></think>")
        for system, text in (("S", "a"), ("own", "b"))
    ]
    reference = chat_model.run_experiment(expected).manifest
    assert manifest["contexts"]["hash"] == reference["contexts"]["hash"]
    assert options.items() <= manifest["settings"].items()
    recorded = manifest["contexts"]["chat_template"]["template_args"]
    assert recorded == {"effort": "low", "enable_thinking": False}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"chat": True, "template_args": {"efort": 1}}, "takes no argument 'efort'"),
        ({"chat": True, "template_args": {"add_generation_prompt": False}}, "takes no argument"),
        ({"chat": True, "template_args": {"a": object()}}, "JSON values"),
        ({"chat": True, "system_prompt": 3}, "system_prompt.*3"),
        ({"system_prompt": "S"}, "plain texts"),
    ],
)
def test_ineffective_chat_options_are_rejected(options, expected):
    with pytest.raises(GeometryError, match=expected):
        ChatModel(PLAIN).run_experiment(["a"], **options)


@pytest.mark.parametrize(
    "template", [PLAIN, SWITCHED, CHANNELS], ids=["plain", "switch", "channel"]
)
def test_chat_options_do_not_hide_training_conversations(template):
    chat_model = ChatModel(template)
    with_system = [{"role": "system", "content": "S"}, *create_conversation("e")]
    conversations = [create_conversation("a", "b", "c"), create_conversation("d"), with_system]
    h = chat_model.get_activations(conversations)
    interventions = {"own": {"c": chat_model.geometry.contrast(h[:1], h[1:]).intervention()}}
    cases = [(c, o) for c in (*conversations, "d") for o in ({"system_prompt": "S"}, THINKING_ON)]
    for context, options in [*cases, ("e", {"system_prompt": "S"} | THINKING_ON)]:
        with pytest.raises(GeometryError, match="was built from the context"):
            chat_model.run_experiment([context], chat=True, interventions=interventions, **options)
