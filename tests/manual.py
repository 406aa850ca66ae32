"""The generated parts of the manual. `python -m tests.manual` writes them."""

import dataclasses
import inspect
import re
import textwrap

import pandas as pd

import geomhooks
from experiments.publish import DOCS, publish
from geomhooks import report
from tests import tiny
from tests.models import variants

INTERNAL = {
    "from_rows",
    "require_equal",
    "compute_scale",
    "expand_strength",
    "edit_logits",
    "edits_logits",
    "bases",
    "token_sets",
    "source_tokens",
    "apply_shifts",
    "needs",
    "needs_context",
    "extra_repr",
    "label",
    "set_extra_state",
    "select_text_methods",
    "create_splits",
    "Hook.run",
    "edits_every_prediction",
    "at_layer",
    "LayerVectors.create",
    "redirect",
    "randomize",
    "readers",
    "require_model",
}

# For the table of models: the cases in tests/models that have tests of their own, not a list.
ALSO_SUPPORTED = ["DistributedDataParallel", "DataParallel on one device", "mistral-common"]
ALSO_REFUSED = {
    "a classifier in place of a language model": "not a causal",
    "weights only as .bin": "a pickle",
}

SECTION = re.compile(r"^(Args|Attributes|Returns|Yields|Raises|Examples?):\n", re.M)


def signature(thing):
    """The parameters without their types, or nothing for what users don't call."""
    if not (inspect.isfunction(thing) or inspect.ismethod(thing) or has_own_constructor(thing)):
        return ""
    found = inspect.signature(thing)
    kept = (p for p in found.parameters.values() if p.name != "self")
    bare = [p.replace(annotation=p.empty) for p in kept]
    return str(found.replace(parameters=bare, return_annotation=found.empty))


def section(title, body):
    """One section of a Google-style docstring, as Markdown."""
    body = textwrap.dedent(body).strip()
    if title in ("Returns", "Yields"):
        return f"{title}: {' '.join(body.split())}"
    if title.startswith("Example"):
        return f"```pycon\n{body}\n```"
    items = re.sub(r"\n\s+", " ", body).splitlines()  # An indented line continues its item.
    cells = (item.replace("|", "\\|").split(": ", 1) for item in items)
    heading = {"Args": "Argument", "Attributes": "Attribute", "Raises": "Error"}[title]
    rows = [f"| `{name}` | {meaning} |" for name, meaning in cells]
    return "\n".join([f"| {heading} | Meaning |", "|---|---|", *rows])


def markdown(docstring):
    text, has_example, example = docstring.partition("\n>>> ")  # One with no heading.
    prose, *sections = SECTION.split(text)
    parts = [prose.strip(), *map(section, sections[::2], sections[1::2])]
    if has_example:
        parts.append(section("Example", f">>> {example}"))
    return "\n\n".join(parts)


def entry(heading, name, thing):
    call = signature(thing)
    usage = [f"`{name}{call}`"] if call and not (inspect.isclass(thing) and call == "()") else []
    docstring = inspect.getdoc(thing)
    if dataclasses.is_dataclass(thing) and "Attributes:" not in docstring:
        fields = ", ".join(f"`{field.name}`" for field in dataclasses.fields(thing))
        usage.append(f"Fields: {fields}.")
    return "\n\n".join([heading, *usage, markdown(docstring)])


def members(thing):
    """The documented methods and properties that a class has from this package."""
    owners = [c for c in getattr(thing, "__mro__", ()) if c.__module__.startswith("geomhooks")]
    return {
        name: getattr(thing, name)
        for owner in owners
        for name, value in vars(owner).items()
        if not name.startswith("_")
        and not INTERNAL & {name, *(f"{base.__name__}.{name}" for base in owners)}
        and not isinstance(value, str | None)
        and getattr(value, "__doc__", None)
        and (callable(getattr(thing, name)) or isinstance(value, property))
    }


def has_own_constructor(thing):
    return (
        inspect.isclass(thing)
        and not dataclasses.is_dataclass(thing)
        and thing is not geomhooks.RepresentationGeometry  # Users call `fit` or a `from_` method.
        and getattr(thing.__init__, "__module__", "").startswith("geomhooks")
    )


def api():
    parts = ["# API", "Generated from the docstrings. Import from `geomhooks`, or as shown."]
    things = {name: getattr(geomhooks, name) for name in geomhooks.__all__}
    things |= {f"report.{name}": getattr(report, name) for name in report.__all__}
    described = {}
    for name, thing in things.items():
        parts.append(entry(f"## {name}", name, thing))
        found = members(thing)
        properties = {key: value for key, value in found.items() if isinstance(value, property)}
        if properties:
            rows = (
                f"{key}: {' '.join(inspect.getdoc(p).split())}" for key, p in properties.items()
            )
            parts.append(section("Attributes", "\n".join(rows)).replace("Attribute", "Property", 1))
        for key, method in found.items():
            if key in properties:
                continue
            # A method that several classes inherit is written out once.
            owner = described.setdefault(getattr(method, "__func__", method), name)
            if owner == name:
                parts.append(entry(f"### {name}.{key}", key, method))
            else:
                anchor = f"{owner}{key}".lower()
                parts.append(f"### {name}.{key}\n\nAs [`{owner}.{key}`](#{anchor}).")
    return "\n\n".join(parts) + "\n"


def write(folder):
    (folder / "api.md").write_text(api(), "utf-8")
    refusals = tiny.REFUSED | tiny.REFUSED_TEXT_SIDES
    refused = pd.Series({name: cause for name, (*_, cause) in refusals.items()} | ALSO_REFUSED)
    supported = {
        "Supported": tiny.SUPPORTED,
        "Supported: the text side": tiny.MULTIMODAL,
        "Supported: adapted or quantized": variants.WRAPPED,
        "Supported: reward heads": variants.REWARD_MODELS,
        "Supported: wrappers and tokenizers": ALSO_SUPPORTED,
    }
    rows = [(outcome, ", ".join(names)) for outcome, names in supported.items()]
    rows += [(f'Refused: "{c}"', ", ".join(names.index)) for c, names in refused.groupby(refused)]
    publish(folder / "models.md", "models", pd.DataFrame(rows, columns=["Outcome", "Models"]))


if __name__ == "__main__":
    write(DOCS)
