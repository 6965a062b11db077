"""Class names as words, proposed pairs of names, and matching by spelling."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ..data.taxonomy import find_ambiguous_keys, normalize_name

Relation = Literal["same", "synonym", "broader", "narrower", "part"]

MIN_RENAME_SCORE = 0.8  # a mix file applies the renames that have at least this score, and lists the others as comments
PLURAL_RULES = (("(?<!s)s$", ""), ("(?<=[sxzho])es$", ""), ("ies$", "y"), ("ves$", "f"), ("ves$", "fe"))
PLURAL_ONLY = ("glasses", "shorts")  # these are not the plurals of "glass" and "short"


@dataclass(frozen=True)
class Term:
    name: str
    phrases: tuple[str, ...]  # the name, then its listed synonyms, as lowercase words separated by spaces

    @classmethod
    def from_category(cls, category: Mapping[str, Any]) -> "Term":
        name, synonyms = category["name"], category.get("synonyms")
        spellings = [*name.split("/"), *(map(str, synonyms) if isinstance(synonyms, list) else ())]
        phrases = list(dict.fromkeys(filter(None, map(_to_phrase, spellings)))) or [name]
        if "/" in str(category.get("listed_as", name)) and [len(phrase.split()) for phrase in phrases] == [1, 2]:
            phrases.append(f"{phrases[0]} {phrases[1].split()[1]}")  # in `left/right hand`, the noun belongs to both
        return cls(name, tuple(phrases))

    @property
    def words(self) -> list[str]:
        return [word.removesuffix("s") for word in self.phrases[0].split()] or [self.phrases[0]]

    @property
    def noun_phrase(self) -> str:
        return f"{'an' if self.phrases[0][0] in 'aeiou' else 'a'} {self.phrases[0]}"


@dataclass(frozen=True)
class Proposal:
    """`a` is the same as, a synonym of, broader than or narrower than `b`; or one is part of the other."""

    a: str
    b: str
    relation: Relation
    score: float
    reason: str
    rival: str | None = None  # another class that `a` or `b` may refer to instead
    sources: tuple[int, int] = (0, 1)  # the indices of the datasets of `a` and `b`

    @property
    def is_equivalence(self) -> bool:
        """Whether `a` and `b` name the same class."""
        return self.relation in ("same", "synonym")


def _list_singulars(*names: str) -> list[str]:
    """Return each normalized name, followed by the words of which it could be the regular plural."""
    forms = []
    for key in map(normalize_name, names):
        rules = () if len(key) < 4 or key in PLURAL_ONLY else PLURAL_RULES
        forms += [key, *(re.sub(plural, ending, key) for plural, ending in rules)]
    return forms


def _to_phrase(name: str) -> str:
    """Convert `TennisRacket` to `tennis racket`, and `mouse_(animal)` to `animal mouse`, so that the noun is last."""
    name = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", name)
    name = re.sub(r"^([^(]+)\(([^()]+)\)\s*$", r"\2 \1", name)
    return " ".join(re.sub(r"[_-]", " ", name).casefold().split())


def match_by_spelling(terms_a: Sequence[Term], terms_b: Sequence[Term]) -> Iterator[Proposal]:
    """Pair names one to one, by the strictest rule that applies."""
    rules: list[tuple[Callable[[Term], Iterable[str]], Relation, float, str]] = [
        (lambda term: [normalize_name(term.name)], "same", 1.0, "spelled alike"),
        (lambda term: _list_singulars(term.name), "same", 0.95, "singular and plural"),
        (lambda term: _list_singulars(*term.phrases), "synonym", 0.9, "listed as a synonym"),
    ]
    # Names that either list distinguishes only by case or separators are paired only by exact spelling.
    ambiguous = set().union(*(find_ambiguous_keys(term.name for term in terms) for terms in (terms_a, terms_b)))
    names_b = {term.name for term in terms_b}
    for term in terms_a:
        if normalize_name(term.name) in ambiguous and term.name in names_b:
            yield Proposal(term.name, term.name, *rules[0][1:])
    terms_a, terms_b = ([t for t in terms if normalize_name(t.name) not in ambiguous] for terms in (terms_a, terms_b))
    for get_keys, relation, score, reason in rules:
        index = {key: term for term in reversed(terms_b) for key in get_keys(term)}
        paired: dict[Term, Term] = {}
        for a in terms_a:
            if b := next((index[key] for key in get_keys(a) if key in index and index[key] not in paired), None):
                paired[b] = a
                yield Proposal(a.name, b.name, relation, score, reason)
        paired_a = set(paired.values())
        terms_a, terms_b = [a for a in terms_a if a not in paired_a], [b for b in terms_b if b not in paired]
