"""The methods `prompt` and `calibrated`, and relevance."""

import pytest
import torch
import transformers

from geomhooks import Experiment, GeometryError, RepresentationGeometry, Results, Steer, attach
from geomhooks.models.synthetic import planted
from geomhooks.report import write_report
from tests import tiny
from tests.generation import common
from tests.generation.oracle import decode_without_cache

TEMPLATE = "<s>King{{ messages[0].content }}</s>{% if add_generation_prompt %}Queen{% endif %}"
INSTRUCTIONS = {"gender": "so she saw"}


def create_experiment(contexts=tiny.TEXTS, **options):
    defaults = {"held_out": {"gender": tiny.PLURAL}, "shifts": [6], "matched_effect": 0}
    return Experiment({"gender": tiny.GENDER}, contexts, **defaults | options)


@pytest.mark.parametrize("chat", [False, True])
def test_prompted_texts_continue_the_context_with_its_instruction(chat):
    model, tokenizer = tiny.model("llama"), tiny.tokenizer()
    tokenizer.chat_template = TEMPLATE
    results = create_experiment(methods=["prompt", "metric", "prompt+metric"], chat=chat).generate(
        model, tokenizer, new_tokens=6, temperature=0, instructions=INSTRUCTIONS
    )
    concept = RepresentationGeometry.from_hf(model, tokenizer).concept(tiny.GENDER)
    assert results.text_summary.method.tolist()[1:] == ["prompt", "metric", "prompt+metric"]
    assert set(results.texts.prompt) == set(tiny.TEXTS)
    for row in results.texts.itertuples():
        text = row.prompt
        if "prompt" in row.method:
            text = f"{text} so she saw" if chat else f"so she saw\n\n{text}"
        prompt = tokenizer(f"<s>King{text}</s>Queen" if chat else text).input_ids
        with attach(model, Steer(concept.intervention(6), float("metric" in row.method))):
            expected = decode_without_cache(model, prompt, 6, eos_ids={2})
        assert common.ids(row) == [token for token in expected if token != 2], row.method
        plain = tokenizer(f"<s>King{row.prompt}</s>Queen" if chat else row.prompt).input_ids
        logits = model(torch.tensor([plain + expected])).logits[0, len(plain) - 1 : -1]
        nats = torch.nn.functional.cross_entropy(logits, torch.tensor(expected))
        assert row.perplexity == pytest.approx(nats.exp().item(), rel=1e-3)


def test_default_instruction_leaves_out_the_held_out_words():
    experiment = Experiment({"pets": ["cat", "dog"]}, tiny.TEXTS, held_out={"pets": ["cats"]})
    results = experiment.generate(tiny.model("llama"), tiny.tokenizer(), methods=["prompt"])
    expected = [{"concept": "pets", "text": "The following text is about cat, dog."}]
    assert results.manifest["generation"]["instructions"] == expected


def test_long_context_loses_its_start_and_not_the_instruction():
    model, tokenizer = tiny.model("llama"), tiny.tokenizer()
    experiment = create_experiment(["the king saw a dog a cat"], methods=["prompt"], max_tokens=8)
    options = {"new_tokens": 4, "temperature": 0}
    results = experiment.generate(model, tokenizer, instructions={"gender": " she"}, **options)
    prompt = tokenizer(" she\n\n").input_ids
    prompt += tokenizer("the king saw a dog a cat").input_ids[len(prompt) - 8 :]
    assert common.ids(results.texts.iloc[-1]) == decode_without_cache(model, prompt, 4)
    with pytest.raises(GeometryError, match="leave no room"):
        experiment.generate(model, tokenizer, instructions={"gender": " she" * 8}, **options)


def generate_plurals(methods, limits=(), **options):
    """The planted edit has a large effect, and no limit on fluency applies."""
    model, concepts, contexts = planted()
    lenient = {"perplexity_ratio": 1e9, "diversity_ratio": 0, "repetition_change": 1}
    experiment = Experiment({"c": concepts["plural"]}, contexts[:60], methods=methods, shifts=[8])
    return experiment.generate(model, new_tokens=48, limits=lenient | dict(limits), **options)


def test_verdict_has_the_paired_difference_from_the_prompt(tmp_path):
    results = generate_plurals(
        ["metric", "prompt"], instructions={"c": "bapos <b>so"}, out=tmp_path
    )
    texts = results.texts[results.texts.half == "reporting"]
    on_target = (texts.hi_words > texts.lo_words).groupby(texts.method).mean()
    metric, prompt = (row for _, row in Results.load(tmp_path).recommendations.iterrows())
    assert metric.versus_prompt == pytest.approx(on_target["metric"] - on_target["prompt"])
    assert metric.versus_prompt_low < metric.versus_prompt < metric.versus_prompt_high
    assert (prompt.role, prompt.isna().versus_prompt) == ("reference", True)
    write_report(results, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "Against the prompt alone" in page and "&lt;b&gt;so" in page


@pytest.mark.filterwarnings("ignore:No edit for")
def test_calibrated_method_scales_one_calibration():
    model = tiny.model("llama", num_hidden_layers=3)
    experiment = Experiment(
        {"pets": ["cat", "dog"]},
        tiny.TEXTS,
        held_out={"pets": ["cats"]},
        methods=["calibrated", "prompt+calibrated"],
        shifts=[1e-6, 16],
    )
    summary = experiment.generate(model, tiny.tokenizer(), new_tokens=8).text_summary
    kl = summary.set_index(["method", "shift"]).kl
    assert kl["calibrated", 1e-6] < 1e-6 and kl["calibrated", 16] > 0.01
    assert kl["prompt+calibrated", 16] > 0.01


@pytest.fixture
def encoder(tmp_path):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.BertConfig(vocab_size=tiny.VOCAB, num_hidden_layers=1, **sizes)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = transformers.BertModel(config).eval()
    for part in (model, tiny.tokenizer()):
        part.save_pretrained(tmp_path / "encoder")
    return model, str(tmp_path / "encoder")


def test_relevance_is_the_cosine_of_mean_outputs(encoder):
    (bert, name), tokenizer = encoder, tiny.tokenizer()
    model = tiny.model("llama", vocab_size=len(tokenizer))
    results = create_experiment(methods=["metric"]).generate(model, tokenizer, relevance=name)

    def embed(text):
        ids = tokenizer(text or " ", return_tensors="pt").input_ids
        return bert(ids).last_hidden_state[0].mean(0)

    for row in results.texts.itertuples():
        expected = torch.cosine_similarity(embed(row.prompt), embed(row.text), dim=0)
        assert row.relevance == pytest.approx(expected.item(), abs=1e-5)
    assert "relevance_change_low" in results.text_summary


def test_loss_of_relevance_denies_a_recommendation(encoder):
    results = generate_plurals(["metric"], {"relevance_change": 0.9}, relevance=encoder[1])
    row = results.recommendations.iloc[0]
    assert (row.verdict, row.reason) == ("none works", "limits_violated")
    assert row.relevance_change_violation == results.text_summary.relevance_change.iloc[1]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"methods": ["prompt"]}, "needs an instruction for 'gender'"),
        ({"methods": ["prompt+unedited"]}, "must be a list drawn from"),
        ({"instructions": {"other": "so"}}, "instructions must map"),
        ({"limits": {"relevance_change": 0}}, "limits must"),
        ({"relevance": "x", "scorers": {"relevance": len}}, "no scorer"),
    ],
)
def test_invalid_options_name_their_cause(options, cause):
    with pytest.raises(GeometryError, match=cause):
        create_experiment().generate(tiny.model("llama"), tiny.tokenizer(), **options)


def test_next_token_run_refuses_text_methods():
    with pytest.raises(GeometryError, match="Use Experiment.generate"):
        create_experiment(methods=["metric", "prompt"]).run(tiny.model("llama"), tiny.tokenizer())
