"""A use of every public call on a model that is on some device. Each returns what it computed."""

import copy
import warnings
from contextlib import contextmanager
from functools import cached_property
from operator import attrgetter

import pytest
import torch
from torch import nn
from transformers import AutoModelForSequenceClassification

import geomhooks as gh
from geomhooks.cli.run import PAIR_METHODS
from geomhooks.models.loading import load_model
from tests import tiny
from tests.models import variants

# These take and hold no tensor.
WITHOUT_TENSORS = {
    "GeometryBasis",
    "GeometryBasis.layer",
    "GeometryError",
    "UnsupportedModelError",
    "Experiment.settings",
    "Guide.forward",  # These two only refuse.
    "Swap.forward",
    "builtin_concepts",
    "builtin_contexts",
    "CalibratedEdit.forward",
    "build_choice_contrast",
    "read_choices",
    "read_questions",
    "read_concepts",
    "read_contexts",
    "read_contrast",
    "read_words",
}
TOKEN_METHODS = [name for name, method in PAIR_METHODS.items() if not method.is_text_only]
CONTEXTS = [*tiny.TEXTS, "so she saw cats", "the Queen saw", "dogs saw the man"]


class Scene:
    """Models that the commands' loader has put on `device`, with their heads on `head_device`."""

    def __init__(self, directory, device, head_device):
        self.directory, self.device, self.head_device = directory, device, head_device
        self.tokenizer = tiny.tokenizer()
        variants.saved(tiny.model("llama"), directory / "model")
        variants.saved(tiny.model("llama", num_hidden_layers=3), directory / "deep")
        scorer = tiny.model("llama", loader=AutoModelForSequenceClassification, num_labels=3)
        variants.saved(scorer, directory / "reward")

    def load(self, name="model", dtype="float32"):
        is_reward, path = name == "reward", str(self.directory / name)
        if self.device == self.head_device:
            return load_model(path, None, str(self.device), dtype, classifier=is_reward)[0]
        places = {"model": self.device, "score" if is_reward else "lm_head": self.head_device}
        return load_model(path, None, "auto", dtype, device_map=places, classifier=is_reward)[0]

    model = cached_property(load)
    half = cached_property(lambda s: s.load(dtype="bfloat16"))
    reward = cached_property(lambda s: s.load("reward"))
    bridge = cached_property(lambda s: tiny.bridge(tiny.model("llama")).to(s.device))
    geometry = cached_property(lambda s: gh.RepresentationGeometry.from_hf(s.model, s.tokenizer))
    objectives = cached_property(lambda s: gh.MultiObjectiveGeometry.from_hf(s.reward))
    gender = cached_property(lambda s: s.geometry.concept(tiny.GENDER, "gender"))
    plural = cached_property(lambda s: s.geometry.concept(tiny.PLURAL, "plural"))
    from_file = cached_property(lambda s: s.reloaded(s.plural))  # It is on the CPU.
    g = cached_property(lambda s: s.gender.differences)
    v = cached_property(lambda s: s.gender.intervention(shift=2.0))
    captured = cached_property(lambda s: gh.activations(s.model, s.geometry, CONTEXTS, s.tokenizer))
    contrast = cached_property(lambda s: s.geometry.contrast(s.captured[:3], s.captured[3:]))
    shape = cached_property(lambda s: s.geometry.categorical(s.geometry.unembeddings([5, 6, 7])))
    words = cached_property(lambda s: s.geometry.concept_from_words(["cat", "the queen"]))
    deep = cached_property(lambda s: s.load("deep"))
    deep_geometry = cached_property(
        lambda s: gh.RepresentationGeometry.from_hf(s.deep, s.tokenizer)
    )

    @cached_property
    def vectors(self):
        concept = self.deep_geometry.concept_from_words("cat")
        return gh.fit_layer_vectors(self.deep, concept, layers=[0, 2], contexts=CONTEXTS)

    @cached_property
    def calibrated(self):
        with warnings.catch_warnings(action="ignore"):
            return gh.calibrate_steering(self.model, self.words, prompts=tiny.TEXTS[:2])

    @cached_property
    def h(self):
        """Activations as a user holds them: in float32, where the head is."""
        return torch.randn(2, 3, 32, generator=torch.manual_seed(0)).to(self.head_device)

    @cached_property
    def inputs(self):
        batch = self.tokenizer(tiny.TEXTS, padding=True, padding_side="left", return_tensors="pt")
        return {name: batch[name].to(self.device) for name in ("input_ids", "attention_mask")}

    def reloaded(self, thing):
        path = self.directory / type(thing).__name__
        thing.save(path)
        return type(thing).load(path)

    def generate(self, model, **options):
        return model.generate(**self.inputs, max_new_tokens=2, eos_token_id=None, **options)

    def under(self, *hooks):
        """The logits and the beams with these hooks, and the half-precision model's logits."""
        with gh.attach(self.model, *hooks), gh.attach(self.half, *hooks):
            beams = self.generate(self.model, num_beams=2)
            return self.model(**self.inputs).logits, beams, self.half(**self.inputs).logits

    def by_row(self):
        return torch.tensor([0.0, 1.0, -2.0], device=self.device)


def vector_calls(kind, of):
    def arithmetic(s):
        here, on_cpu = of(s), s.reloaded(of(s))
        scale = torch.tensor(2.0, device=s.device)
        return here + on_cpu, on_cpu - here, on_cpu * scale, here / scale, here[None]

    def stack(s):
        here, on_cpu = of(s), s.reloaded(of(s))
        return type(here).stack([here, on_cpu]), type(here).stack([on_cpu, here])

    return {
        kind: arithmetic,
        f"{kind}.stack": stack,
        f"{kind}.mean": lambda s: of(s).mean(0),
        **stored(kind, of),
        **properties(kind, of, "metric_derived estimated_from_contexts"),
    }


def direction_calls(kind, of):
    return {
        kind: of,
        f"{kind}.read": lambda s: (of(s).read(s.h), s.reloaded(of(s)).read(s.h), of(s).read(s.v)),
        f"{kind}.intervention": lambda s: (
            of(s).intervention(1.0, hold=[s.from_file]),
            s.reloaded(of(s)).intervention(hold=[s.plural]),
        ),
        f"{kind}.above": lambda s: of(s).above(0)(s.h),
        f"{kind}.below": lambda s: of(s).below(0)(s.h),
        f"{kind}.describe": lambda s: of(s).describe(),
        **stored(kind, of),
        **properties(kind, of, "metric"),
    }


def stored(kind, of):
    return dict.fromkeys([f"{kind}.save", f"{kind}.load"], lambda s: s.reloaded(of(s)))


def properties(kind, of, names):
    return {f"{kind}.{name}": lambda s, name=name: getattr(of(s), name) for name in names.split()}


def on_geometry(**arguments):
    """For each method of the geometry, a function that gives its arguments."""

    def call(name):
        return lambda s: getattr(s.geometry, name)(*arguments[name](s))

    return {f"RepresentationGeometry.{name}": call(name) for name in arguments}


def as_a_child(s):
    """A geometry and a hook follow their parent to the device, and its state dict loads."""
    parent = nn.ModuleList([s.reloaded(s.geometry), gh.Clamp(s.from_file, 1.0)])
    parent.to(s.head_device).half().load_state_dict(copy.deepcopy(parent.state_dict()))
    return parent[0].dual(s.g), parent[1](s.h)


def learned(s):
    """The gradients of a vector and a strength that are parameters on the model's device."""
    vector = nn.Parameter(s.h[0, 0].clone())
    strength = nn.Parameter(torch.tensor(0.5, device=s.device))
    v, reader = s.geometry.intervention(vector), gh.Record(s.plural, detach=False)
    with torch.enable_grad(), gh.attach(s.model, gh.Steer(v, strength), reader):
        logits = s.model(**s.inputs).logits
        from_logits = torch.autograd.grad(
            logits[..., 5].sum(), (vector, strength), retain_graph=True
        )
        from_readings = torch.autograd.grad(reader.values[0].sum(), (vector, strength))
    with_others = v + s.v, s.g @ v, s.geometry.cosine(v, s.v), s.geometry.logit_bias(v)
    return from_logits, from_readings, with_others


def steered(s):
    mask = s.inputs["attention_mask"] == 1
    rules = ("all", "last", s.from_file.above(0), lambda h: h[..., 0] > 0)
    found = [s.under(gh.Steer(s.v, s.by_row(), where=rule)) for rule in rules]
    with gh.attach(s.model, gh.Steer(s.v, where=mask), gh.Steer(s.v, [1, 2, 3], where=mask.cpu())):
        found.append(s.model(**s.inputs).logits)
    return found, s.under(gh.Steer(s.from_file.intervention(1.0))), learned(s)


def recorded(s):
    reader = gh.Record(s.from_file, s.gender, s.contrast)
    with gh.attach(s.model, reader):
        s.generate(s.model)
    return reader


def record_at_layers(s):
    """A recording of a generation under each kind of edit at layers."""
    reader = gh.Record(s.vectors)
    edits = [gh.Steer(s.vectors, s.by_row(), where=rule) for rule in ("generated", [1, -1])]
    edits.append(gh.Clamp(s.vectors.select(0), 0.0, 0.5, where=lambda h: s.vectors.read(h, 0) > 0))
    with gh.attach(s.deep, *edits, reader):
        s.generate(s.deep)
        s.generate(s.deep, cache_implementation="static", disable_compile=True)
    return reader


def wrap_outside_vectors(s):
    h = gh.activations(s.deep, s.deep_geometry, CONTEXTS, s.tokenizer, layer=1)
    vectors = gh.LayerVectors.from_tensors(s.deep, {0: s.h[0, 0], 1: h[0] - h[1]})
    return vectors, vectors.read(h)


def on_a_bridge(s):
    hooks = gh.Steer(s.v, where="last"), gh.Clamp(s.plural, 1.0)
    with gh.attach(s.bridge, *hooks, gh.Guide(s.v)):
        attached = s.bridge(tiny.TEXTS)
    listed = [("unembed.hook_in", hook) for hook in hooks]
    return attached, s.bridge.run_with_hooks(tiny.TEXTS, fwd_hooks=listed)


def on_a_reward_model(s):
    first, *others = s.objectives.objectives
    reader = gh.Record(first)
    with gh.attach(s.reward, gh.Steer(first.intervention(1.0, hold=others)), reader):
        return s.reward(**s.inputs).logits, reader.values


def experiment(s, *methods):
    @contextmanager
    def inside(concept, shift):
        edit = shift * concept.intervention(1.0).raw.float().to(s.device)
        with s.model.model.layers[0].register_forward_hook(lambda *call: call[2] + edit):
            yield

    def with_a_rule(concept, shift):
        return gh.Steer(concept.intervention(shift), where=lambda h: h[..., 0] > -9)

    own = {
        "interventions": {"stored": {"gender": s.from_file.intervention(1.0)}},
        "edits": {"inside": inside, "rule": with_a_rule},
    }
    settings = {"shifts": [2], "methods": methods or TOKEN_METHODS, "folds": 2, "draws": 2}
    return gh.Experiment({"gender": tiny.GENDER}, CONTEXTS, **settings, **({} if methods else own))


def generated(s):
    readers = {
        "judge": str(s.directory / "model"),
        "scorers": {"s": f"{s.directory}/reward:LABEL_1"},
    }
    return experiment(s).generate(s.model, s.tokenizer, new_tokens=2, prompts=2, **readers)


def saved_results(s):
    on_cpu = s.reloaded(s.geometry)
    experiment(s, "metric").run(
        s.model, s.tokenizer, geometry=on_cpu, out=s.directory / "out", overwrite=True
    )
    return gh.Results.load(s.directory / "out")


def steer_command(s):
    return variants.steer_command(s.directory / "model", s.directory, "--device", s.device)[
        "shifts"
    ]


def run_command(s):
    (s.directory / "gender.csv").write_text("king,queen\nman,woman\nhe,she\n")
    (s.directory / "texts.txt").write_text("\n".join(CONTEXTS))
    inputs = ["--concepts", s.directory / "gender.csv", "--contexts", s.directory / "texts.txt"]
    options = [
        "--methods",
        "metric",
        "--shifts",
        2,
        "--device",
        s.device,
        "--out",
        s.directory / "run",
    ]
    printed = variants.command("run", s.directory / "model", *inputs, *options)
    assert printed["manifest"]["model"]["device"] == str(s.device)
    return printed["summary"]


def objectives_command(s):
    (s.directory / "texts.txt").write_text("\n".join(CONTEXTS))
    options = ["--texts", s.directory / "texts.txt", "--out", s.directory / "heatmap.svg"]
    return variants.command("objectives", s.directory / "reward", *options, "--device", s.device)


COMMANDS = {"steer": steer_command, "run": run_command, "objectives": objectives_command}


def suggest_without_agreement(s):
    """A random model's lists have no word in common, which shows only after they are sampled."""
    with pytest.raises(gh.GeometryError, match="none in common"):
        gh.suggest_words(s.model, "cats", s.tokenizer)


def measure_with_letter_tokens(s):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["A", "B"])
    return gh.measure_choices(s.model, {"edit": gh.Steer(s.v)}, [("a", "he", "she")], tokenizer)


CALLS = {
    "RepresentationGeometry": as_a_child,
    "RepresentationGeometry.from_bridge": lambda s: gh.RepresentationGeometry.from_bridge(s.bridge),
    "RepresentationGeometry.refit": lambda s: s.geometry.refit(ridge=0.1, tokens=range(99)),
    **on_geometry(
        fit=lambda s: [s.h[0, :, :9]],
        from_hf=lambda s: [s.half],
        from_checkpoint=lambda s: [s.directory / "model"],
        token_id=lambda s: [s.inputs["input_ids"][0, -1]],
        spell=lambda s: s.inputs["input_ids"][0],
        unembeddings=lambda s: [s.inputs["input_ids"][0]],
        screen=lambda s: [s.inputs["input_ids"][:, -2:]],
        concept=lambda s: [tiny.GENDER],
        concept_from_words=lambda s: [["cat", "King"]],
        expand=lambda s: [s.from_file],
        contrast=lambda s: [s.reloaded(s.captured[:3]), s.geometry.intervention(s.h[0])],
        top_tokens=lambda s: [s.reloaded(s.v)],
        logit_bias=lambda s: [s.reloaded(s.v)],
        categorical=lambda s: [s.reloaded(s.g)],
        categorical_null=lambda s: [2],
        random_concepts=lambda s: [2],
        measurement=lambda s: [s.h],
        intervention=lambda s: [s.h],
        whiten=lambda s: [s.reloaded(s.g)],
        unwhiten=lambda s: [s.h, "measurement"],
        dual=lambda s: [s.reloaded(s.v)],
        inner=lambda s: [s.g, s.from_file.measurement],
        cosine=lambda s: [s.from_file.measurement, s.g],
        raw_cosine=lambda s: [s.from_file.measurement, s.g],
        describe=lambda s: [],
    ),
    **stored("RepresentationGeometry", attrgetter("geometry")),
    **properties("RepresentationGeometry", attrgetter("geometry"), "diagnostics whitening"),
    **vector_calls("Measurement", attrgetter("g")),
    **vector_calls("Intervention", attrgetter("captured")),
    **direction_calls("ConceptDirection", attrgetter("gender")),
    **properties(
        "ConceptDirection",
        attrgetter("gender"),
        "whitened dispersion raw_dispersion given found scores",
    ),
    "ConceptDirection.table": lambda s: s.gender.table(),
    **direction_calls("WordDirection", attrgetter("words")),
    **properties("WordDirection", attrgetter("words"), "whitened"),
    "WordDirection.table": lambda s: s.words.table(),
    "fit_layer_vectors": attrgetter("vectors"),
    "fit_contrast_vectors": lambda s: gh.fit_contrast_vectors(
        s.deep, CONTEXTS[:3], CONTEXTS[3:], s.tokenizer, layers="all"
    ),
    "LayerVectors": lambda s: record_at_layers(s).values,
    "LayerVectors.from_tensors": wrap_outside_vectors,
    "calibrate_steering": lambda s: s.calibrated.token_weights,
    "CalibratedEdit": lambda s: s.under(s.calibrated),
    "CalibratedEdit.table": lambda s: len(s.calibrated.table()),
    "CalibratedEdit.describe": lambda s: s.calibrated.describe(),
    **stored("CalibratedEdit", attrgetter("calibrated")),
    **properties("CalibratedEdit", attrgetter("calibrated"), "works summary"),
    "suggest_words": suggest_without_agreement,
    "measure_capability": lambda s: gh.measure_capability(
        s.model, {"edit": s.calibrated}, s.tokenizer, questions=[("a", "cat")], new_tokens=2
    ),
    "measure_choices": measure_with_letter_tokens,
    "LayerVectors.select": lambda s: s.vectors.select(2),
    "LayerVectors.read": lambda s: s.vectors.read(s.h, 2),
    "LayerVectors.transfer": lambda s: s.vectors.select(0).transfer(s.model),
    "LayerVectors.describe": lambda s: s.vectors.describe(),
    **stored("LayerVectors", attrgetter("vectors")),
    **direction_calls("ContrastDirection", attrgetter("contrast")),
    **properties("ContrastDirection", attrgetter("contrast"), "gap"),
    "CategoricalGeometry": lambda s: repr(s.shape),
    "CategoricalGeometry.describe": lambda s: s.shape.describe(),
    **properties(
        "CategoricalGeometry",
        attrgetter("shape"),
        "centroid centred gram distances angle_valid angles is_simplex is_regular_simplex",
    ),
    "MultiObjectiveGeometry": lambda s: (
        gh.MultiObjectiveGeometry(s.h[0], bias=s.h[1, :, 0], transform=s.h[1, :, :3]).objectives
    ),
    "MultiObjectiveGeometry.from_hf": lambda s: s.objectives.cosine_matrix,
    "MultiObjectiveGeometry.from_checkpoint": lambda s: gh.score_correlation(
        s.reward,
        gh.MultiObjectiveGeometry.from_checkpoint(s.directory / "reward"),
        [[5], [6], [7]],
        None,
    ),
    "MultiObjectiveGeometry.objective": on_a_reward_model,
    "MultiObjectiveGeometry.describe": lambda s: s.objectives.describe(),
    **properties(
        "MultiObjectiveGeometry",
        attrgetter("objectives"),
        "n_objectives mean_offdiagonal_cosine min_cosine max_offdiagonal_cosine objectives "
        "n_conflicting_pairs most_opposed most_aligned null_std z_matrix null_limit "
        "pairs_beyond_null mean_cosine_z verdict",
    ),
    "attach": on_a_bridge,
    "Steer": steered,
    "Steer.forward": lambda s: gh.Steer(s.v, [1, 2])(s.h),
    "Clamp": lambda s: s.under(gh.Clamp([s.from_file, s.gender], s.h[0, 0, :2], where="last")),
    "Clamp.forward": lambda s: gh.Clamp([s.gender, s.from_file], 1.0)(s.h),
    "Guide": lambda s: s.under(gh.Guide(s.reloaded(s.v), s.by_row()), gh.Guide(s.v, [1, 2, 3])),
    "Guide.logits_processor": lambda s: s.generate(
        s.model,
        logits_processor=[
            gh.Guide(s.v, [1, 2, 3]).logits_processor(s.model, s.inputs["attention_mask"])
        ],
    ),
    "Swap": lambda s: s.under(
        gh.Swap(s.from_file, 2.0), gh.Swap(s.gender, 1.0, s.by_row(), where=s.plural.above(0))
    ),
    "Record": lambda s: recorded(s)._repr_html_() is not None,
    "Record.values": lambda s: recorded(s).values,
    "Record.frame": lambda s: recorded(s).frame(),
    "Record.table": lambda s: record_at_layers(s).table(),
    "Record.save_html": lambda s: record_at_layers(s).save_html(s.directory / "page.html"),
    "Record.clear": lambda s: recorded(s).clear(),
    "Record.forward": lambda s: gh.Record(s.gender)(s.h),
    "activations": lambda s: gh.activations(
        s.model, s.geometry, CONTEXTS, s.tokenizer, pool="mean"
    ),
    "separation": lambda s: gh.separation(
        s.geometry, [s.from_file, s.gender], s.reloaded(s.captured[:3]), s.captured[3:]
    ),
    "score_correlation": lambda s: gh.score_correlation(
        s.reward, s.objectives, CONTEXTS, s.tokenizer
    ),
    "push_effects": lambda s: gh.push_effects(
        s.reward, s.objectives, CONTEXTS, s.tokenizer, hold=s.objectives.objectives[0]
    ),
    "Experiment": lambda s: (
        experiment(s, "metric", "guide").run(s.half, s.tokenizer),
        experiment(s, "jacobian", "difference_of_means").run(s.deep, s.tokenizer),
    ),
    "Experiment.run": lambda s: experiment(s).run(s.model, s.tokenizer),
    "Experiment.generate": generated,
    "Experiment.sweep_layers": lambda s: experiment(s, "metric").sweep_layers(s.deep, s.tokenizer),
    "Experiment.sensitivity": lambda s: experiment(s, "metric").sensitivity(
        s.model, s.tokenizer, ridges=[0.1], populations={"some": range(99)}
    ),
    **dict.fromkeys(["Results", "Results.save", "Results.load"], saved_results),
}
