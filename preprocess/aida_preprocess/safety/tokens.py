"""Split a text into tokens, each with a grammatical role and the pattern words that it matches."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from itertools import accumulate, compress, count
from typing import NamedTuple, TypeVar
from unicodedata import normalize

from aida_preprocess.safety.schema import WordLists

MAX_WORD_LENGTH = 40
MAX_CACHE_SIZE = 50_000

Span = tuple[int, int]
"""A half-open range of token indices."""

ROLES = {
    "fillers": "f",
    "conjunctions": "&",
    "disjunctions": "|",
    "terminators": "b",
    "subjects": "S",
    "verbs": "s",
    "prepositions": "p",
    "onset_markers": "d",
    "negated_forms": "g",
    "ignored": "",
}
"""Each word list's character in `TokenizedText.roles`. Any other word is `w`, a number `#`, and
punctuation one of `.` (sentence end), `n` (line break), `,`, `:` and `-` (dash or bullet)."""

_PUNCTUATION_ROLES = {
    **dict.fromkeys(".!;…", "."),
    **dict.fromkeys("\n\r\u2028", "n"),
    **dict.fromkeys(",()[]|", ","),
    **dict.fromkeys(":=?", ":"),
    **dict.fromkeys("-–—−•*", "-"),
}
_APOSTROPHES = "'’‘ʼ`´"
_TOKEN = re.compile(
    rf"""(
      [^\W\d_]{{1,{MAX_WORD_LENGTH}}} (?:[{_APOSTROPHES}\u0300-\u036f\u00ad][^\W\d_]{{0,20}}){{0,2}}
      (?:(?<=[oOоО])[2₂](?!\d))?  # SpO2
    | \d{{1,9}} (?:[.,]\d{{1,4}}){{0,2}} (?:\ ?[/\\]\ ?\d{{2,3}}(?!\d))?
    | \(\ ?[-–—−]\ ?\) | -ve\b | \[\ ?\] | [☐∅]
    | [.!;…,()\[\]|:=?•*—&]
    | [-–−] (?:(?!\w)|(?<!\w.))
    # A line break after a long line and before a lower-case letter is a word wrap.
    | (?:\r\n|[\n\r\u2028]) (?:(?![a-zа-яё])|(?<![^\n]{{60}}[\s\S]))
    )""",
    re.VERBOSE,
)
_FOLDING = str.maketrans({"ё": "е"} | dict.fromkeys(_APOSTROPHES + "\u00ad\u0301"))
_SYMBOL_WORDS = {"(": "neg", "-": "neg", "[": "unchecked", "☐": "unchecked", "∅": "nil"}
_VOWEL_GROUPS = ("aeiouy", "аеиоыуэюя")
_NUMBER_CLASSES = {
    "#year": re.compile(r"(19[4-9]|20[0-9])\d"),
    "#gestation": re.compile(r"(?!20)([1-3]?\d|4[0-2])/40"),  # 20/40 is a visual acuity.
}

Value = TypeVar("Value")


class WordCache(dict[str, Value]):
    """Memoize `compute` for short strings, in bounded memory."""

    def __init__(self, compute: Callable[[str], Value]) -> None:
        self._compute = compute

    def __missing__(self, key: str) -> Value:
        value = self._compute(key)
        if len(self) >= MAX_CACHE_SIZE:
            self.clear()
        if len(key) <= 2 * MAX_WORD_LENGTH:
            self[key] = value
        return value


class Token(NamedTuple):
    role: str
    atoms: frozenset[str]  # The words, `stem*` prefixes and number classes that it matches.


def normalize_word(word: str) -> str:
    """Fold letter case, Unicode forms and `ё`, and drop apostrophes."""
    return normalize("NFKC", word.translate(_FOLDING)).casefold().replace("ё", "е")


def generate_typos(word: str) -> Iterator[str]:
    """Yield `word` with one letter omitted, doubled or transposed, or one vowel substituted.

    The first letter is never changed, and consonants are never substituted: such edits usually
    produce another word.
    """
    for index in range(1, len(word)):
        prefix, letter, suffix = word[:index], word[index], word[index + 1 :]
        yield prefix + letter * 2 + suffix
        if suffix:
            yield prefix + suffix
            yield prefix + suffix[0] + letter + suffix[1:]
        for vowels in _VOWEL_GROUPS:
            if letter in vowels:
                yield from (prefix + vowel + suffix for vowel in vowels)


class TokenizedText:
    def __init__(self, text: str, cache: Mapping[str, Token]) -> None:
        self.text = text
        self._chunks = _TOKEN.split(text)  # Separators at even indices, tokens at odd ones.
        tokens = list(map(cache.__getitem__, self._chunks[1::2]))
        roles = [token.role for token in tokens]  # Empty for an ignored word.
        self._chunk_indices = list(compress(count(1, 2), roles))
        self.atoms = [token.atoms for token in compress(tokens, roles)]
        self.roles = "".join(roles)

    @cached_property
    def _offsets(self) -> list[int]:
        return [0, *accumulate(map(len, self._chunks)), len(self.text)]

    def get_token(self, index: int) -> str:
        return self._chunks[self._chunk_indices[index]]

    def get_offsets(self, span: Span) -> tuple[int, int]:
        """Return the code-point range of the non-empty `span`."""
        first, last = self._chunk_indices[span[0]], self._chunk_indices[span[1] - 1]
        return self._offsets[first], self._offsets[last + 1]

    def get_boundary(self, index: int) -> int:
        """Return the offset at which token `index` starts, with the ignored words before it."""
        if index == len(self.roles):
            return len(self.text)
        return self._offsets[self._chunk_indices[index - 1] + 2] if index else 0


class Tokenizer:
    def __init__(
        self, atoms: Iterable[str], words: WordLists, spellings: Mapping[str, list[str]]
    ) -> None:
        self._atoms = frozenset(atoms)
        self._spellings = {
            normalize_word(variant): normalize_word(word)
            for word, variants in spellings.items()
            for variant in variants
        }
        self._corrections = {
            typo: word
            for word in map(normalize_word, words.typo_tolerant)
            for typo in generate_typos(word)
        }
        self._roles = {
            normalize_word(word): role
            for name, role in ROLES.items()
            for word in getattr(words, name)
        }
        self._cache = WordCache(self._classify)

    def tokenize(self, text: str) -> TokenizedText:
        return TokenizedText(text, self._cache)

    def _classify(self, token: str) -> Token:
        if role := _PUNCTUATION_ROLES.get("\n" if token == "\r\n" else token):
            return Token(role, frozenset(role if role in ",:-" else ()))
        if token[0].isdecimal():
            kind = "#pair" if "/" in token or "\\" in token else "#"
            classes = [
                name for name, pattern in _NUMBER_CLASSES.items() if pattern.fullmatch(token)
            ]
            return Token("#", self._atoms.intersection([kind, token, *classes]))
        word = _SYMBOL_WORDS.get(token[0]) or normalize_word(token)
        word = word.removesuffix("2")
        word = self._spellings.get(word, word)
        atoms = self._find_atoms(word) or self._find_atoms(self._corrections.get(word, ""))
        return Token(self._roles.get(word, "w"), atoms)

    def _find_atoms(self, word: str) -> frozenset[str]:
        prefixes = (f"{word[:length]}*" for length in range(2, len(word) + 1))
        return self._atoms.intersection([word, *prefixes])
