"""`aida knowledge`. It needs no server."""

from argparse import Namespace
from pathlib import Path
from tempfile import TemporaryDirectory

from aida_cli.output import format_table, print_result, write_new_file
from aida_export.bayesian import write_bayesian
from aida_pipelines.releases import verify_release
from aida_preprocess.knowledge.files import SHIPPED_BASE_PATH, read_knowledge_base
from aida_release.bayesian.differential import KNOWLEDGE_FILE


def export_base(arguments: Namespace) -> None:
    write_new_file(arguments.file, _get_knowledge_path(arguments).read_bytes())
    text = f"Wrote {arguments.file}. After editing it, run `aida knowledge check` on it."
    print_result(arguments, {"file": str(arguments.file)}, text)


def check_base(arguments: Namespace) -> None:
    base = read_knowledge_base(arguments.file)
    with TemporaryDirectory() as directory:
        write_bayesian(Path(directory), base, synthetic=False, notes={})
    counts = {
        "diseases": len(base.diseases),
        "findings": len(base.findings),
        "danger_signs": sum(finding.danger for finding in base.findings.values())
        + len(base.alarms),
    }
    text = (
        "It is well formed, which says nothing of its medicine:"
        " {diseases} diseases, {findings} findings, {danger_signs} danger signs.\n".format(**counts)
        + f"Every answer will say: {base.notice}\n"
        + "Release it with `aida train bayesian --knowledge FILE`."
    )
    print_result(arguments, counts | {"notice": base.notice}, text)


def list_findings(arguments: Namespace) -> None:
    base = read_knowledge_base(_get_knowledge_path(arguments))
    rows = [
        {"name": name, "kind": entry.kind, "danger": entry.danger, "question": entry.question}
        | {"synonyms": entry.synonyms}
        for name, entry in base.findings.items()
    ] + [
        {"name": name, "kind": "measurement", "unit": entry.unit, "synonyms": entry.synonyms}
        for name, entry in base.measurements.items()
    ]
    rows += [
        {"name": name, "kind": "alarm", "danger": True, "synonyms": entry.synonyms}
        for name, entry in base.alarms.items()
    ]
    table_rows = [
        {
            "name": row["name"],
            "kind": f"{row['kind']}{', danger' if row.get('danger') else ''}",
            "question or unit": row.get("question", row.get("unit")),
        }
        for row in rows
    ]
    print_result(arguments, rows, format_table(table_rows))


def _get_knowledge_path(arguments: Namespace) -> Path:
    if not arguments.release:
        return SHIPPED_BASE_PATH
    return verify_release(arguments.release, "bayesian", "--release") / KNOWLEDGE_FILE
