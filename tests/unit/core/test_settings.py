import os
import subprocess
import sys

import pytest

from aida_core.errors import InvalidInputError
from aida_core.settings import load_settings
from support import Home

INVALID_VALUES = [
    ("AIDA_TRITON_SLOTS", "0"),
    ("AIDA_TRITON_SLOTS", "hunter2"),
    ("AIDA_EMBEDDING_CACHE", "-1"),
    ("AIDA_GATEWAY_PROCESSES", "1.5"),
    ("AIDA_DEVICE", "hunter2"),
    ("AIDA_ISSUER_ALIASES", "hunter2"),
    ("AIDA_TIMEZONE", "hunter2"),
    ("AIDA_TIMEZONE", "Europe"),
]


@pytest.fixture
def load(monkeypatch):
    """A function that loads the settings with only the given `AIDA_*` variables set."""
    for name in [name for name in os.environ if name.startswith("AIDA_")]:
        monkeypatch.delenv(name)

    def load_with_variables(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return load_settings()

    return load_with_variables


def test_empty_variables_have_the_defaults(load):
    defaults = load()
    assert (defaults.triton_slots, defaults.default_issuer) == (3, "local")
    assert load(**dict.fromkeys(defaults.model_dump(by_alias=True), "")) == defaults


def test_lists_and_paths_are_parsed(load, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = load(
        AIDA_HOME="site",
        AIDA_SAFETY_RULES="rules.toml",
        AIDA_TRITON_URL="grpc://a:1, dns:///b:2,",
        AIDA_ISSUER_ALIASES=" HOSP = http://h/mrn?a=b ,",
        AIDA_RECORD_NUMBER_SYSTEMS="1.2, urn:x",
        AIDA_TIMEZONE="Europe/Berlin",
    )
    assert settings.get_repository() == tmp_path / "site" / "models"
    assert settings.safety_rules == tmp_path / "rules.toml"
    assert settings.get_triton_addresses() == ["a:1", "dns:///b:2"]
    assert settings.issuer_aliases == {"HOSP": "http://h/mrn?a=b"}
    assert settings.record_number_systems == ("1.2", "urn:x")
    assert settings.timezone == "Europe/Berlin"


def test_secrets_are_masked(load):
    url = "postgresql://aida:hunter2@db/aida"
    settings = load(AIDA_DATABASE_URL=url, AIDA_TRITON_URL="a:1", AIDA_TRITON_KEY="hunter2")
    assert (settings.get_database_url(), settings.get_triton_key()) == (url, "hunter2")
    assert "hunter2" not in repr(settings) + settings.model_dump_json()


@pytest.mark.parametrize(("name", "value"), INVALID_VALUES)
def test_error_names_the_variable_and_not_its_value(load, name, value):
    with pytest.raises(InvalidInputError, match=f"^{name}: ") as error:
        load(**{name: value})
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"AIDA_TRITON_SLOTS": "many"}, "AIDA_TRITON_SLOTS"),
        ({"AIDA_SAFETY_RULES": "missing.toml"}, "missing.toml"),
    ],
)
def test_up_reports_an_invalid_value_before_it_starts_a_server(tmp_path, variables, expected):
    result = Home(tmp_path / "home").run("up", **variables)
    assert result.returncode in (2, 3) and expected in result.stderr
    assert not (tmp_path / "home").exists()


def test_client_commands_do_not_import_pydantic():
    script = (
        "import sys, aida_cli.main, aida_cli.commands.inference.predict,"
        " aida_core.settings as settings;"
        "settings.get_home_directory(), settings.get_time_zone();"
        "sys.exit('pydantic' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
