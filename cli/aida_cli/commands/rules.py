"""`aida rules`: export, check and try the safety rules. It needs no server."""

from argparse import Namespace
from dataclasses import asdict

from aida_cli.output import print_result, write_new_file
from aida_preprocess.safety.alerts import find_alerts
from aida_preprocess.safety.assertion import remove_unasserted
from aida_preprocess.safety.plausibility import is_ruled_out
from aida_preprocess.safety.rules import load_rules, read_shipped_rules
from aida_preprocess.schema.cases import Case


def export_rules(arguments: Namespace) -> None:
    write_new_file(arguments.file, read_shipped_rules().encode())
    text = (
        f"Wrote {arguments.file}. {load_rules().definition.notice}\n"
        "After editing it, run `aida rules check` on it."
    )
    print_result(arguments, {"file": str(arguments.file)}, text)


def check_rules(arguments: Namespace) -> None:
    rules = load_rules(arguments.file)
    definition = rules.definition
    result = {
        "alerts": sum(rule.enabled for rule in definition.alerts.values()),
        "concepts": len(definition.concepts),
        "triggers": len(definition.triggers),
        "plausibility_rules": sum(rule.enabled for rule in definition.plausibility.values()),
        "digest": rules.digest,
        "notice": definition.notice,
    }
    template = (
        "It is well formed, which says nothing of its medicine: {alerts} alert rules, {concepts}"
        " concepts, {triggers} trigger groups, {plausibility_rules} plausibility rules.\n"
        "Notice: {notice}\nTo use it, set AIDA_SAFETY_RULES to its path and restart the gateway."
    )
    print_result(arguments, result, template.format(**result))


def try_rules(arguments: Namespace) -> None:
    rules = load_rules(arguments.rules)
    age, sex = arguments.age, arguments.sex
    alerts = find_alerts(Case(complaints=arguments.text, age=age, sex=sex), rules)
    asserted_text = remove_unasserted(arguments.text, rules)
    ruled_out = [code for code in arguments.code if is_ruled_out("icd-10", code, age, sex, rules)]
    lines = [f"Models read: {asserted_text!r}"]
    lines += [f"Alert {alert.rule}, for {alert.text!r}: {alert.message}" for alert in alerts]
    if not alerts:
        lines.append("No alert, which does not mean no emergency.")
    if arguments.code:
        lines.append(f"Ruled out: {', '.join(ruled_out) or 'none'}")
    result = {
        "asserted_text": asserted_text,
        "alerts": [asdict(alert) for alert in alerts],
        "ruled_out": ruled_out,
    }
    print_result(arguments, result, "\n".join(lines))
