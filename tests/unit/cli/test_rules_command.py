import json

import pytest

from aida_cli.arguments import build_parser
from aida_cli.commands.rules import check_rules, export_rules, try_rules
from aida_core.errors import InvalidInputError
from aida_preprocess.safety.rules import load_rules


def parse_arguments(*arguments):
    return build_parser().parse_args(["rules", *map(str, arguments), "--json"])


def test_exported_rules_equal_the_shipped_ones_and_are_never_overwritten(tmp_path, capsys):
    path = tmp_path / "rules.toml"
    export_rules(parse_arguments("export", path))
    capsys.readouterr()
    check_rules(parse_arguments("check", path))
    result = json.loads(capsys.readouterr().out)
    assert result["digest"] == load_rules().digest
    assert "not clinically reviewed" in result["notice"]
    with pytest.raises(InvalidInputError, match="exists"):
        export_rules(parse_arguments("export", path))


def test_try_applies_all_three_kinds_of_rule(capsys):
    try_rules(parse_arguments("try", "Slurred speech, no fever", "--sex=male", "--code=O21.0"))
    result = json.loads(capsys.readouterr().out)
    assert result["asserted_text"] == "Slurred speech"
    assert [alert["rule"] for alert in result["alerts"]] == ["stroke"]
    assert result["ruled_out"] == ["O21.0"]
