"""Aggregate logged calls into one visit per encounter and release, with its outcome."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, lru_cache

from aida_history.audit.outcomes import LoggedCall
from aida_history.ingest.normalization import map_to_icd10
from aida_preprocess.schema.codes import Code
from aida_release.manifest import BaseManifest
from aida_release.synonyms import Synonyms


@dataclass(slots=True)
class Visit:
    last_call: LoggedCall  # The last logged call for the encounter, which had the most input.
    doctor_code: str | None  # The first, where there are several.
    shown: bool | None
    comparable: bool  # The doctor's diagnosis is known, and in the release's code system.
    agrees: bool | None  # None for an abstention too.
    shadows: tuple[tuple[str, bool | None], ...]  # Whether each agrees, where comparable.
    newest: bool  # No other release was called for the encounter later.
    is_in_shortlist: bool | None = None  # None without a shortlist, or if not comparable.


def aggregate_visits(
    calls: Iterable[LoggedCall], load_manifest: Callable[[str], BaseManifest]
) -> list[Visit]:
    """Return the visits of `calls`, ordered by their last call."""
    last_calls: dict[tuple[str, str], LoggedCall] = {}
    encounters: dict[str, LoggedCall] = {}
    was_shown: dict[str, bool | None] = {}  # Whether any answer so far was shown.
    for call in calls:
        shown_before = was_shown.get(call.encounter, False)
        shown = was_shown[call.encounter] = max(
            shown_before, call.shown, key=[False, None, True].index
        )
        earlier = encounters.get(call.encounter)
        if earlier:
            final, stated = call.final or earlier.final, call.stated or earlier.stated
            call = call._replace(final=final, stated=stated)
        if call.stated and not call.final:
            # The diagnosis predates the response to the first request that contained it.
            shown = earlier.shown if earlier and earlier.stated == call.stated else shown_before
        if shown != call.shown:
            call = call._replace(shown=shown)
        last_calls.pop((call.encounter, call.release), None)
        encounters[call.encounter] = last_calls[call.encounter, call.release] = call
    del was_shown

    @cache
    def load_code_tables(release: str) -> tuple[Synonyms, dict[str, str], str]:
        manifest = load_manifest(release)
        systems = {label.code or label.title: label.system for label in manifest.classes}
        return Synonyms(manifest.synonyms), systems, manifest.classes[0].system

    @lru_cache(2**16)
    def compare_code(
        release: str, code: str | None, doctor_codes: tuple[Code, ...]
    ) -> tuple[bool, bool | None]:
        """Whether a release's code can be compared with the doctor's, and whether they agree."""
        synonyms, systems, default_system = load_code_tables(release)
        answer = Code(systems.get(code or "", default_system), code or "")
        agrees = synonyms.agree(answer, [*map(map_to_icd10, doctor_codes), *doctor_codes])
        return agrees is not None, agrees if code else None

    visits = []
    for (name, release), call in last_calls.items():
        latest_call = encounters[name]
        doctor_codes = latest_call.final or ((latest_call.stated,) if latest_call.stated else ())
        comparable, agrees = compare_code(release, call.code, doctor_codes)
        judged = (
            (shadow, *compare_code(shadow, code, doctor_codes))
            for shadow, code in call.shadows.items()
        )
        shadows = tuple(
            (shadow, shadow_agrees)
            for shadow, is_comparable, shadow_agrees in judged
            if is_comparable and comparable
        )
        code = map_to_icd10(doctor_codes[0]).code if doctor_codes else None
        hits = [
            compare_code(release, listed_code, doctor_codes)[1] for listed_code in call.shortlist
        ]
        is_listed = any(hits) if hits and comparable else None
        visits.append(
            Visit(
                call,
                code,
                latest_call.shown,
                comparable,
                agrees,
                shadows,
                latest_call is call,
                is_listed,
            )
        )
    return visits
