import csv
import os
from random import Random

import pytest
from hypothesis import settings

from aida_cli.demo.cohort import generate_complaints
from aida_cli.demo.conditions import CONDITIONS
from aida_history.database.connections import connect, migrate_schema
from postgres_cluster import create_database, run_postgres
from support import ROOT, Store

MIGRATED_TEMPLATE = "migrated_template"
E2E_TIMEOUT_SECONDS = 1200  # A test's fixtures count, and may download and train an encoder.
SLOWEST_FIRST = ("demo", "real_complaints", "served", "tests/e2e/", "tests/integration/")

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"  # Avoid oversubscribing the cores.


def pytest_make_parametrize_id(val, argname):
    """Keep bytes out of test ids: xdist needs stable ids, and gzip data has a timestamp."""
    return argname if isinstance(val, bytes) else None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Assign each file to an xdist group, and put the slowest groups first.

    Files that use the same costly session fixture form one group, so that one worker builds it.
    """
    groups = {item.path: item.nodeid.partition("::")[0] for item in items}
    for fixture in ("served", "demo"):
        groups |= {item.path: fixture for item in items if fixture in item.fixturenames}
    for item in items:
        item.add_marker(pytest.mark.xdist_group(groups[item.path]))
        if item.path.is_relative_to(ROOT / "tests" / "e2e"):
            item.add_marker(pytest.mark.timeout(E2E_TIMEOUT_SECONDS))

    def get_priority(item):
        group = groups[item.path]
        matches = (index for index, name in enumerate(SLOWEST_FIRST) if name in group)
        return next(matches, len(SLOWEST_FIRST))

    items.sort(key=get_priority)


@pytest.fixture(scope="session")
def postgres():
    """A home that runs only Postgres. Call it to run `aida` commands that need no Triton."""
    with run_postgres() as home, create_database(home, name=MIGRATED_TEMPLATE) as template_url:
        migrate_schema(template_url)
        migrate_schema(home.get_database_url())
        yield home


@pytest.fixture
def database_url(postgres):
    """The URL of a new database with the current schema and no records."""
    with create_database(postgres, template=MIGRATED_TEMPLATE) as url:
        yield url


@pytest.fixture
def empty_database_url(postgres):
    """The URL of a new database to which no migration has been applied."""
    with create_database(postgres) as url:
        yield url


@pytest.fixture
def store(database_url, tmp_path):
    with connect(database_url) as connection:
        yield Store(connection, tmp_path)


@pytest.fixture(scope="session")
def case_table(tmp_path_factory):
    """900 synthetic cases of eight diseases."""
    random, path = Random(0), tmp_path_factory.mktemp("table") / "cases.csv"
    with path.open("w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(["complaints", "code", "patient_id"])
        for index, condition in enumerate(random.choices(CONDITIONS[-8:], k=900)):
            rows.writerow([generate_complaints(condition, random), condition.code, index])
    return path


@pytest.fixture(scope="session")
def tiny_encoder(tmp_path_factory, case_table):
    """The directory of a small BERT model with random weights."""
    import torch
    from transformers import BertConfig, BertModel, BertTokenizer

    directory = tmp_path_factory.mktemp("encoder")
    words = sorted(
        set("".join(c if c.isalpha() else " " for c in case_table.read_text()).lower().split())
    )
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", ",", *words]
    BertTokenizer(vocab={token: token_id for token_id, token in enumerate(tokens)}).save_pretrained(
        directory
    )
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    BertModel(BertConfig(vocab_size=len(tokens), num_hidden_layers=2, **sizes)).save_pretrained(
        directory
    )
    return directory
