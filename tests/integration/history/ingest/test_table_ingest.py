"""Tables, through `aida ingest` into Postgres."""

from datetime import date

import pytest

from in_process import run_command, run_json_command
from workbook_files import write_workbook

HEADER = "kind,patient,id,occurred_at,title,value"


@pytest.fixture(autouse=True)
def use_database(database_url, monkeypatch):
    monkeypatch.setenv("AIDA_DATABASE_URL", database_url)


@pytest.fixture
def ingest_rows(tmp_path):
    def ingest_rows(*rows, encoding="utf-8", options=()):
        path = tmp_path / "rows.csv"
        path.write_text("\n".join([HEADER, *rows]), encoding)
        return run_command("ingest", path, *options)

    return ingest_rows


def read_field(patient, field, as_of="2026-05-01"):
    events = run_json_command("history", patient, "--as-of", as_of)["events"]
    return sorted(event[field] for event in events)


def test_correction_crosses_a_merge(ingest_rows):
    ingest_rows("lab,old,7,2026-04-01,Potassium,68", "lab,new,8,2026-04-01,Sodium,140")
    run_json_command("patient", "merge", "old", "--into", "new")
    ingest_rows("lab,new,7,2026-04-01,Potassium,6.8", "lab,new,8,2026-04-01,Sodium,140")
    assert read_field("new", "value") == [6.8, 140]


def test_lab_without_a_known_time_is_hidden_for_a_day(ingest_rows):
    ingest_rows("lab,1,,2026-04-01T09:00Z,Potassium,4")
    assert read_field("1", "value", as_of="2026-04-02T08:59Z") == []
    assert read_field("1", "value", as_of="2026-04-02T09:01Z") == [4]


def test_encoding_option(ingest_rows):
    row = "lab,1,,2026-04-01,Créatinine,90"
    assert "--encoding" in ingest_rows(row, encoding="cp1252").stderr
    assert ingest_rows(row, encoding="cp1252", options=["--encoding", "cp1252"]).returncode == 0
    assert read_field("1", "title") == ["Créatinine"]


def test_workbook_stores_what_its_csv_export_stores(ingest_rows, tmp_path):
    rows = [HEADER.split(","), ["lab", 1001, None, date(2026, 4, 1), "Potassium", 4.2]]
    path = write_workbook(tmp_path / "a.xlsx", {"Labs": rows, "Notes": [["x"]]})
    report = run_json_command("ingest", path)
    assert (report["stored"], report["unread_files"]) == (1, [f"{path}[Notes]"])
    ingest_rows('lab,"1,001",,2026-04-01 00:00:00,Potassium,"4,2"')
    assert read_field("1001", "value") == [4.2]
