"""Lookup by name or synonym, ignoring case, Unicode composition and punctuation."""

import re
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from unicodedata import normalize

from aida_core.errors import InvalidInputError
from aida_core.validation import MAX_NAME_LENGTH

_SEPARATORS = re.compile(r"[\s_.,;:'’\"/()\[\]-]")


def build_name_key(name: str) -> str:
    return _SEPARATORS.sub("", normalize("NFKC", name)).casefold()


def make_slug(text: str) -> str:
    """Return a snake-case identifier that has the same lookup key as `text`."""
    return "_".join(filter(None, _SEPARATORS.split(normalize("NFKC", text).lower())))


class NameIndex:
    def __init__(self, entity_type: str, synonyms: Mapping[str, Iterable[str]]) -> None:
        self._entity_type = entity_type
        self._names: dict[str, str] = {}
        for name, aliases in synonyms.items():
            for alias in (name, *aliases):
                if (owner := self._names.setdefault(build_name_key(alias), name)) != name:
                    raise ValueError(f"{entity_type}s.{name}: {alias!r} already names {owner}")

    def get(self, text: str) -> str | None:
        return self._names.get(build_name_key(text))

    def require(self, text: str, field: str, also: "NameIndex | None" = None) -> str:
        """Resolve `text`, or raise with the nearest names. `text` may be patient data: omit it."""
        if name := self.get(text):
            return name
        names = (also._names if also else {}) | self._names
        close_keys = get_close_matches(build_name_key(text[:MAX_NAME_LENGTH]), names, 12, 0)
        nearest = ", ".join(list(dict.fromkeys(names[key] for key in close_keys))[:3])
        hint = f"the nearest are {nearest}" if nearest else "it has none"
        raise InvalidInputError(
            f"{field}: not a {self._entity_type} of this knowledge base; {hint}"
        )
