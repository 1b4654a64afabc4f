"""Load, merge and compile safety rules."""

import json
import tomllib
from functools import lru_cache
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

from aida_core.errors import InvalidInputError, NotFoundError
from aida_core.validation import translate_validation_errors
from aida_preprocess.knowledge.measurements import convert_to_base_unit
from aida_preprocess.knowledge.names import build_name_key
from aida_preprocess.safety.concepts import ConceptMatcher, locate_errors
from aida_preprocess.safety.phrases import PhraseCompiler, PhraseMatcher
from aida_preprocess.safety.schema import RuleFile, Status
from aida_preprocess.safety.tokens import Tokenizer, WordCache, normalize_word

MAX_FILE_BYTES = 2_000_000

_SHIPPED_FILES = ("header", "assertion", "concepts", "measurements", "alerts", "plausibility")


class Condition(NamedTuple):
    """One entry of an alert rule's `when`."""

    required: tuple[str, ...]
    forbidden: tuple[str, ...]


class SafetyRules:
    """A rule file, compiled for matching. Threads may share it."""

    def __init__(self, definition: RuleFile) -> None:
        self.definition = definition
        content = definition.model_dump(mode="json", exclude={"mode", "notice"})
        self.digest = sha256(json.dumps(content).encode()).hexdigest()

        compiler = PhraseCompiler(definition.concepts, definition.words.ignored)
        self.concept_matcher = ConceptMatcher(definition.concepts, compiler)
        # A phrase's label is its field path, except that a concept's is its name.
        self.triggers = {f"triggers.{n}.patterns": t for n, t in definition.triggers.items()}
        self.measurement_names = {f"measurements.{n}.patterns": n for n in definition.measurements}
        phrases = {f"cues.{name}": patterns for name, patterns in definition.cues}
        phrases |= {label: trigger.patterns for label, trigger in self.triggers.items()}
        for label, name in self.measurement_names.items():
            phrases[label] = definition.measurements[name].patterns
        for label, patterns in phrases.items():
            for index, pattern in enumerate(patterns):
                with locate_errors(f"{label}.{index} ({pattern[:60]!r})"):
                    compiler.add_phrase(pattern, label)
        self.phrase_matcher = PhraseMatcher(compiler)
        self.tokenizer = Tokenizer(compiler.atoms, definition.words, definition.spellings)
        self.non_findings = frozenset(map(normalize_word, definition.words.non_findings))

        removing = [t for t in self.triggers.values() if t.status is not Status.HISTORICAL]
        self._trigger_atoms = compiler.select_required_atoms(
            [*definition.cues.conditions, *(p for trigger in removing for p in trigger.patterns)]
        )
        self._chunk_cache = WordCache(self._has_trigger_atom)

        self.measurements_by_key = {
            build_name_key(key): name
            for name, vital in definition.measurements.items()
            for key in (name, vital.loinc, *vital.codes, *vital.synonyms)
            if key
        }
        for name, vital in definition.measurements.items():
            for unit in vital.assumed_units:
                convert_to_base_unit(
                    vital, 1.0, unit, f"measurements.{name}.assumed_units ({unit!r})"
                )
        for name, threshold in definition.thresholds.items():
            if threshold.measurement not in definition.measurements:
                raise InvalidInputError(
                    f"thresholds.{name}.measurement: {threshold.measurement} is not a measurement"
                )
        self.conditions_by_concept: dict[str, list[tuple[int, str, Condition]]] = {}
        conditions = [
            (name, self._parse_condition(text, f"alerts.{name}.when.{index}"))
            for name, rule in definition.alerts.items()
            for index, text in enumerate(rule.when)
            if rule.enabled
        ]
        self.condition_concepts = {n for _, c in conditions for n in (*c.required, *c.forbidden)}
        for rank, (name, condition) in enumerate(conditions):
            entries = self.conditions_by_concept.setdefault(condition.required[0], [])
            entries.append((rank, name, condition))

    def may_contain_trigger(self, text: str) -> bool:
        """Return False only if `text` has no trigger that removes text. Faster than matching."""
        chunks = text.replace("( ", "(").replace("[ ", "[").split()
        return any(map(self._chunk_cache.__getitem__, chunks))

    def _has_trigger_atom(self, chunk: str) -> bool:
        tokens = self.tokenizer.tokenize(f"{chunk})").atoms  # Completes the `(-` of `( - )`.
        return not all(map(self._trigger_atoms.isdisjoint, tokens))

    def _parse_condition(self, text: str, field_path: str) -> Condition:
        terms = " ".join(text.split()).split(" and ")
        for name in (term.removeprefix("not ") for term in terms):
            if name not in self.definition.concepts and name not in self.definition.thresholds:
                raise InvalidInputError(f"{field_path}: {name!r} is not a concept or a threshold")
        required = tuple(term for term in terms if not term.startswith("not "))
        if not required:
            raise InvalidInputError(f"{field_path}: requires a concept without `not`")
        return Condition(required, tuple(term[4:] for term in terms if term not in required))


def read_shipped_rules() -> str:
    """Return the shipped rules as one TOML document."""
    directory = Path(__file__).with_name("data")
    return "\n".join((directory / f"{name}.toml").read_text("utf-8") for name in _SHIPPED_FILES)


@lru_cache(8)
def load_rules(path: Path | None = None) -> SafetyRules:
    """Return the rules of the site's TOML file at `path`, or the shipped rules for None."""
    with locate_errors(str(path or "shipped rules")):
        document = _read_document(path) if path else tomllib.loads(read_shipped_rules())
        if document.get("mode") == "extend":
            document = _merge(tomllib.loads(read_shipped_rules()), document)
        with translate_validation_errors("rules"):
            definition = RuleFile.model_validate(document)
        return SafetyRules(definition)


def _read_document(path: Path) -> dict[str, Any]:
    try:
        if (size := path.stat().st_size) > MAX_FILE_BYTES:
            raise InvalidInputError(f"has {size} bytes, limit {MAX_FILE_BYTES}")
        return tomllib.loads(path.read_text("utf-8-sig"))
    except FileNotFoundError:
        raise NotFoundError(f"{path}: no such file") from None
    except OSError as error:
        raise InvalidInputError(str(error.strerror)) from None
    except UnicodeDecodeError:
        raise InvalidInputError("not UTF-8 text") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InvalidInputError(f"invalid TOML: {error}") from None


def _merge(base: Any, extension: Any, key: str = "") -> Any:
    """Merge tables, append lists (other than a `plausible` range) and override the rest."""
    if isinstance(base, dict) and isinstance(extension, dict):
        return base | {k: _merge(base.get(k), value, k) for k, value in extension.items()}
    if isinstance(base, list) and isinstance(extension, list) and key != "plausible":
        return base + extension
    return extension
