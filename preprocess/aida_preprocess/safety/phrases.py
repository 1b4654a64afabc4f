"""Match many phrases at once, in time linear in the token count.

Phrases compile to one acyclic automaton over tokens, which is determinized lazily. A match has at
most `MAX_PHRASE_TOKENS` tokens, so no rule file can cause backtracking.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from aida_core.errors import InvalidInputError
from aida_preprocess.safety.tokens import MAX_CACHE_SIZE, normalize_word

MAX_PHRASE_TOKENS = 16
MAX_NESTING_DEPTH = 8
MAX_EDGE_COUNT = 500_000

_ATOM = re.compile(r"[^\W\d_]+|[^\W\d_]{2,}\*|\d+|#|#year|#pair|#gestation|[,:-]")

Match = tuple[int, int, tuple[str, ...]]
"""The start index, the end index, and the labels of the phrases that match there."""


@dataclass(eq=False, slots=True)
class _Node:
    edges: dict[str, list["_Node"]] = field(default_factory=dict)
    labels: list[str] = field(default_factory=list)


class _State:
    """A set of nodes, with the transitions computed so far."""

    __slots__ = ("atoms", "labels", "nodes", "transitions")

    def __init__(self, nodes: Collection[_Node]) -> None:
        self.nodes = nodes
        self.atoms = frozenset(atom for node in nodes for atom in node.edges)
        self.labels = tuple(sorted({label for node in nodes for label in node.labels}))
        self.transitions: dict[frozenset[str], _State] = {}


class PhraseCompiler:
    def __init__(self, concepts: Mapping[str, list[str]], ignored_words: Iterable[str]) -> None:
        self.root = _Node()
        self.atoms: set[str] = set()
        self._concepts = concepts
        self._ignored_words = set(map(normalize_word, ignored_words))
        self._edge_count = 0
        self._parsed_words: dict[str, str] = {}

    def add_phrase(self, phrase: str, label: str) -> None:
        """Compile `phrase` so that its matches carry `label`."""
        ends = self._add_sequence(phrase.split(), [self.root], 0)
        if self.root in ends:
            raise InvalidInputError("has no required word")
        for node in ends:
            node.labels.append(label)

    def select_required_atoms(self, phrases: Iterable[str]) -> frozenset[str]:
        """Return a set of atoms such that every match of `phrases` contains one of them."""
        selected: set[str] = set()
        for phrase in sorted(phrases, key=lambda phrase: phrase.count(" ")):
            candidates = []
            for element in phrase.split():
                if not element.endswith("?"):
                    start = _Node()
                    self._add_alternatives(element, [start], _Node(), 0)
                    candidates.append(start.edges.keys() - selected)
            # Long words are rarer than short ones.
            selected |= max(candidates, key=lambda atoms: min(map(len, atoms), default=100))
        return frozenset(selected)

    def _add_sequence(self, elements: list[str], starts: list[_Node], depth: int) -> list[_Node]:
        if len(elements) > MAX_PHRASE_TOKENS:
            raise InvalidInputError(f"has {len(elements)} words, limit {MAX_PHRASE_TOKENS}")
        for element in elements:
            end = _Node()
            self._add_alternatives(element.removesuffix("?"), starts, end, depth)
            starts = [*starts, end] if element.endswith("?") else [end]
        return starts

    def _add_alternatives(self, element: str, starts: list[_Node], end: _Node, depth: int) -> None:
        for alternative in element.split("/"):
            if alternative.startswith("@"):
                for phrase in self._get_phrases(alternative[1:], depth):
                    self._add_path(phrase.split(), starts, end, depth + 1)
            elif "_" in alternative:
                self._add_path(alternative.split("_"), starts, end, depth)
            else:
                atom = self._parse_word(alternative)
                self._edge_count += len(starts)
                if self._edge_count > MAX_EDGE_COUNT:
                    raise InvalidInputError(f"the patterns expand to over {MAX_EDGE_COUNT} words")
                for start in starts:
                    start.edges.setdefault(atom, []).append(end)

    def _add_path(self, elements: list[str], starts: list[_Node], end: _Node, depth: int) -> None:
        if not elements or elements[-1].endswith("?"):
            raise InvalidInputError("a concept inside a phrase must end in a required word")
        starts = self._add_sequence(elements[:-1], starts, depth)
        self._add_alternatives(elements[-1], starts, end, depth)

    def _get_phrases(self, name: str, depth: int) -> list[str]:
        if name not in self._concepts:
            raise InvalidInputError(f"@{name} is not a concept")
        if depth >= MAX_NESTING_DEPTH:
            raise InvalidInputError(f"@{name} is circular or nested over {depth} levels deep")
        if any("+" in phrase or "&" in phrase for phrase in self._concepts[name]):
            raise InvalidInputError(f"@{name} uses + or &, so it cannot be inside a phrase")
        return self._concepts[name]

    def _parse_word(self, word: str) -> str:
        if word not in self._parsed_words:
            atom = normalize_word(word)
            if not _ATOM.fullmatch(atom):
                raise InvalidInputError(f"{word!r} is not a word, a stem* or a number")
            if atom in self._ignored_words:
                raise InvalidInputError(f"{word!r} is in words.ignored and never matches: omit it")
            self.atoms.add(atom)
            self._parsed_words[word] = atom
        return self._parsed_words[word]


class PhraseMatcher:
    def __init__(self, compiler: PhraseCompiler) -> None:
        self._root = _State([compiler.root])
        self._transition_count = 0

    def find_matches(self, tokens: list[frozenset[str]]) -> list[Match]:
        """Return every match in `tokens` (each token's atoms), ordered by start and then end."""
        matches: list[Match] = []
        root, token_count = self._root, len(tokens)
        for start, atoms in enumerate(tokens):
            state, end = root, start
            while not state.atoms.isdisjoint(atoms):
                state = state.transitions.get(atoms) or self._add_transition(state, atoms)
                end += 1
                if state.labels:
                    matches.append((start, end, state.labels))
                if end == token_count or end - start == MAX_PHRASE_TOKENS:
                    break
                atoms = tokens[end]
        return matches

    def _add_transition(self, state: _State, atoms: frozenset[str]) -> _State:
        self._transition_count += 1
        if self._transition_count > MAX_CACHE_SIZE:
            self._root.transitions.clear()
            self._transition_count = 0
        nodes = {end for node in state.nodes for atom in atoms for end in node.edges.get(atom, ())}
        state.transitions[atoms] = successor = _State(nodes)
        return successor
