import pytest

from aida_core.errors import InvalidInputError
from aida_gateway.auth.access import Access
from aida_gateway.http.cds.settings import Cds
from synthetic_ehr import ACCESS, BASE, PAGE, SOUTH, write_keys


@pytest.mark.parametrize(
    ("old", "new", "error"),
    [
        (f'base_url = "{BASE}/"', "", "cds.base_url"),
        (f'["{PAGE}"]', '["*"]', "cds.origins.0"),
        ('"cloud"', '"staff"', "listed twice"),
        ('keys = "keys.json"\ntenants', "tenants", "keys or keys_url"),
        ("NORTH", "http://ehr.example/fhir", "must be https"),
        ("NORTH", "https://user@ehr.example/fhir", "no user"),
        ("NORTH", SOUTH, "listed twice"),
        ("fetch = true", 'fetch = true\nca = "keys.json"', "PEM"),
        pytest.param(ACCESS[ACCESS.index("[[cds.fhir") :], "", "list them", id="two EHRs"),
        ("explain", "explian", "cds.explian"),
    ],
)
def test_unsafe_or_mistaken_settings_are_refused(tmp_path, old, new, error):
    write_keys(tmp_path)
    path = tmp_path / "access.toml"
    path.write_text(ACCESS.replace(old, new).replace("NORTH", "https://ehr.example/fhir"))
    with pytest.raises(InvalidInputError, match=error):
        Cds.read(Access.read(path), path)
