"""Remove the findings that a text does not assert of the patient."""

import re

from aida_preprocess.safety.rules import SafetyRules
from aida_preprocess.safety.schema import Status
from aida_preprocess.safety.scopes import find_scopes
from aida_preprocess.safety.tokens import normalize_word

# A removed run of tokens (`x`), with the fillers and separators that it would leave dangling.
_REMOVED_RUN = re.compile(r"(?<![fSspb&|,:.n-])[fSspb&|,:.n-]*+x(?:[fSspb&|,:.n-]*+x)*+")
_PREVIOUS_CLAUSE_END = re.compile(r"[fSsp]++(?=[b&|,:.n-])|[:-][fSsp]++(?=[,.n])")
_DANGLING_SUFFIX = re.compile(r"[fSsp]*+(?:[b&|,:.n-]++|$)(?:[fSsp]++(?:[,:.n]++|$))*+")
_CONTENT_WORD = re.compile("[wg]")


def remove_unasserted(text: str, rules: SafetyRules) -> str:
    """Return `text` without denied, resolved, hypothetical and other people's findings.

    A finding in an ambiguous scope is removed too. A text with none is returned unchanged, and
    one that is left with no finding becomes empty.
    """
    if not rules.may_contain_trigger(text):
        return text
    tokens = rules.tokenizer.tokenize(text)
    roles = tokens.roles
    marked = list(roles)
    for scope in find_scopes(roles, rules.phrase_matcher.find_matches(tokens.atoms), rules):
        if scope.status is not Status.HISTORICAL:
            marked[scope.start : scope.end] = "x" * (scope.end - scope.start)
    marked_roles = "".join(marked)
    if "x" not in marked_roles:
        return text
    # A model would otherwise diagnose the "last week" of "The cough cleared up last week".
    if all(
        normalize_word(tokens.get_token(word.start())) in rules.non_findings
        for word in _CONTENT_WORD.finditer(marked_roles)
    ):
        return ""
    chunks: list[str] = []
    offset = 0
    for run in _REMOVED_RUN.finditer(marked_roles):
        start, end = run.span()
        if start and (clause_end := _PREVIOUS_CLAUSE_END.match(marked_roles, start)):
            start = clause_end.end()
        if suffix := _DANGLING_SUFFIX.match(marked_roles, end):
            end = suffix.end()
        start_offset, end_offset = tokens.get_boundary(start), tokens.get_boundary(end)
        chunks.append(text[offset:start_offset].rstrip())
        removed_text = text[start_offset:end_offset]
        if start and removed_text.count(")") > removed_text.count("("):
            chunks.append(")")
        if start and end < len(roles):
            chunks.append(_choose_separator(marked_roles[start:end]))
        elif start and roles[-1] == ".":
            chunks.append(".")
        offset = end_offset
    return "".join([*chunks, text[offset:]]).strip()


def _choose_separator(removed_roles: str) -> str:
    """Return the strongest of the separators that were removed with a finding."""
    for role, separator in ((".", ". "), ("n", "\n"), (",", ", ")):
        if role in removed_roles:
            return separator
    return ", " if removed_roles.strip("xfSsp") else " "
