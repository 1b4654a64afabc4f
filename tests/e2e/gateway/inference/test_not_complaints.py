"""Inputs that are no complaint at all. No limit of the release was chosen on any of them."""

import argparse
import inspect
import json
import string
from random import Random

import pytest

from support import build_visit_request, require_public_data

# Model-written.
STEPS = ("Chop", "Roast", "Simmer", "Whisk", "Season", "Fry", "Marinate", "Drain", "Grate", "Slice")
FOODS = (
    "the red onions", "two chicken breasts", "the lamb shoulder", "the kidney beans",
    "a head of garlic", "the hot peppers", "some dry white bread", "the potatoes with their skin",
    "the cold butter",
)  # fmt: skip
ENDS = (
    "over a low heat for ten minutes", "until golden and tender", "and leave to rest overnight",
    "then serve warm with rice", "with salt, lemon and olive oil", "in a large pan of water",
)  # fmt: skip


def make_gibberish(random):
    letters = random.choice([string.ascii_lowercase, "asdfghjkl", string.printable])
    return " ".join(
        "".join(random.choices(letters, k=random.randint(2, 9)))
        for _ in range(random.randint(2, 12))
    )


def make_recipe(random):
    steps = (
        " ".join(map(random.choice, (STEPS, FOODS, ENDS))) for _ in range(random.randint(1, 3))
    )
    return ". ".join(steps)


def sample_source_code(random):
    lines = [line for line in inspect.getsource(argparse).splitlines() if line.strip()]
    return "\n".join(lines[(start := random.randrange(len(lines) - 4)) : start + 4])


def from_file(name, field):
    def sample_text(random):
        row = random.choice(require_public_data(name).read_text("utf-8").splitlines())
        return json.loads(row)[field][:300]

    return sample_text


@pytest.mark.parametrize(
    "make",
    [
        make_gibberish,
        make_recipe,
        sample_source_code,
        from_file("rumedtop3/dev_v1.jsonl", "symptoms"),
        from_file("codiesp/dev.jsonl", "text_es"),
    ],
    ids=["gibberish", "recipes", "code", "Russian", "Spanish"],
)
def test_at_least_95_percent_are_abstained_on(client, make):
    # Patients with histories, from which alone a model could guess.
    random = Random(1)
    requests = [build_visit_request(f"demo-{number:04}", make(random)) for number in range(1, 201)]
    abstained = sum(response.HasField("abstention") for response in client.predict_stream(requests))
    print(f"abstained on {abstained} of 200")
    assert abstained >= 190


def test_the_same_release_answers_most_real_visits(demo):
    metrics = demo("evaluate", "longformer:1")
    assert metrics["coverage"] >= 0.8
    assert metrics["selective_accuracy"] >= 0.85
