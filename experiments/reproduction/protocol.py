"""Everything that was fixed before the experiments ran: models, settings and pass criteria.

The quadruples, prompts and token sets here are model-written.
"""

from typing import NamedTuple

MODELS = {
    "openai-community/gpt2": "607a30d783dfa663caf39e06633721c8d4cfcd7e",
    "EleutherAI/pythia-70m": "a39f36b100fe8a5377810d56c3f4789b9c53ac42",
    "EleutherAI/pythia-160m": "50f5173d932e8e61f858120bcb800b97af589f46",
    "HuggingFaceTB/SmolLM2-135M": "93efa2f097d58c2a74874c7e644dbc9b0cee75a2",
    "HuggingFaceTB/SmolLM2-360M": "f8027fd0eaeea54caa13c31d31b9fdc459c38b49",
}
# The null has this model's architecture and tokenizer, and random weights.
NULL, NULL_ARCHITECTURE = "untrained", "EleutherAI/pythia-70m"

SEED = 0
LEAST_PAIRS = 4  # Concepts with fewer usable pairs are reported, but enter no claim.
RANDOM_PAIRS = 100_000
CONTEXTS, FEW_CONTEXTS, TOKENS = 1000, 128, 24
RECORDS, PER_RECORD = 20, 5
ALPHAS = (0.0, 0.1, 0.2, 0.3, 0.4)
TARGET_RATIO = 0.9
VERB_SHIFTS = (1, 2, 3, 4, 5, 6, 8, 12, 16)
RIDGES = (1e-6, 1e-4, 1e-2, 1e-1, 1.0, 1e2)  # times the covariance's mean eigenvalue
PAIR_COUNTS = (1, 2, 4, 8, 16, 32)

# A file of paired contexts: its concept, then that concept's lo and hi languages.
LANGUAGES = {
    "en-fr": ("English - French", "en", "fr"),
    "fr-de": ("French - German", "fr", "de"),
    "fr-es": ("French - Spanish", "fr", "es"),
    "es-de": ("German - Spanish", "de", "es"),
}


def family(concept: str) -> str:
    """Concepts of one family overlap. Those of different families count as separable."""
    first = concept.split(" - ")[0]
    if first in ("verb", "Ving", "3pSg"):
        return "verb"
    if first in ("English", "French", "German"):
        return "language"
    return "adjective" if first == "adj" else concept


PROMPTS = ("Long live the", "The crown passed to the young", "In chess, you must protect your")
QUADRUPLES = {
    "male - female": (
        "king queen King Queen",
        "man woman Man Woman",
        "father mother Father Mother",
        "boy girl boys girls",
        "brother sister brothers sisters",
        "son daughter sons daughters",
    ),
    "noun - plural": ("dog dogs Dog Dogs", "book books Book Books", "boy boys girl girls"),
    "lower - upper": ("king King queen Queen", "game Game games Games", "man Man woman Woman"),
    "verb - Ving": ("read reading Read Reading", "work working Work Working"),
}
CATEGORIES = {
    "weekdays": "Monday Tuesday Wednesday Thursday Friday Saturday Sunday",
    "seasons": "spring summer autumn winter",
    "colours": "red green blue yellow purple orange",
    "animals": "mammal bird fish insect",
    "compass": "north south east west",
    "numbers": "two three four five six seven",
    "countries": "France Germany Japan Brazil Egypt India",
}


class Claim(NamedTuple):
    """It holds if the effect's 95% interval is wholly on `side` of `threshold`, fails if it is
    wholly on the other side, and is otherwise inconclusive."""

    words: str
    effect: str
    side: str
    threshold: float


CLAIMS = {
    "1": Claim(
        "A concept's pairs share a direction",
        "Median over concepts of the AUROC of leave-one-out projections against random pairs",
        ">",
        0.75,
    ),
    "2a": Claim(
        "Separable concepts are nearer orthogonal than in the Euclidean metric",
        "Their mean absolute causal cosine over the Euclidean one",
        "<",
        1,
    ),
    "2b": Claim("... and than in a rotated metric", "The same, over the rotated one", "<", 1),
    "2c": Claim(
        "... and about as orthogonal as random-pair concepts",
        "The same, over the causal cosine of random-pair concepts of the same sizes",
        "<",
        1.5,
    ),
    "2d": Claim(
        "Overlapping concepts stay oblique",
        "Mean absolute causal cosine within families over that between them",
        ">",
        2,
    ),
    "3a": Claim(
        "A language concept reads its contexts",
        "Mean AUROC of the matching concept over the four sets",
        ">",
        0.75,
    ),
    "3b": Claim(
        "... better than unrelated concepts do",
        "That, minus the mean AUROC of non-language concepts, each taken its better way round",
        ">",
        0,
    ),
    "4a": Claim(
        "Equation 4.1 moves a quadruple's target and little else",
        "Median over quadruples of the off-target change's size over the target change",
        "<",
        0.25,
    ),
    "4b": Claim(
        "... with less leakage than the raw direction",
        "Median of that leakage minus the raw direction's",
        "<",
        0,
    ),
    "4c": Claim(
        "Held-out pairs move beyond the controls",
        "Median over concepts of the metric's change minus the best control's, per nat of shift",
        ">",
        0.1,
    ),
    "4d": Claim(
        "The metric disturbs less than raw, at equal held-out effect",
        "Median over concepts of the ratio of off-target KLs at 2 nats",
        "<",
        1,
    ),
    "4e": Claim(
        "... and on the large verb sets, at equal target ratio",
        "Geometric mean over the two sets of the ratio of off-target KLs at a ratio of 0.9",
        "<",
        1,
    ),
    "5a": Claim(
        "Separable readings are uncorrelated",
        "Size of the rank correlation over tokens of male-female with English-French",
        "<",
        0.1,
    ),
    "5b": Claim(
        "... and overlapping ones are not", "The same for verb-3pSg with verb-Ving", ">", 0.2
    ),
    "6": Claim(
        "No ridge or population clearly beats the default",
        "Median over concepts of the best variant's off-target KL over the default's, at 2 nats",
        ">",
        0.8,
    ),
    "7": Claim(
        "Category tokens are a more regular simplex than random tokens",
        "Median over token sets of the spread of distances over the null's median",
        "<",
        1,
    ),
}
