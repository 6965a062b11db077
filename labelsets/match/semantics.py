"""Match class names by meaning.

Embeddings select each name's nearest candidates. Similarity alone cannot distinguish `sofa, couch` from `cat, dog`, so
an entailment model then tests whether one name implies the other: a synonym in both directions, a subclass in one.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from .encoder import predict_entailment
from .terms import MIN_RENAME_SCORE, Proposal, Relation, Term

NEIGHBOR_COUNT = 3
# Thresholds on the cosine similarity of two names' embeddings, and on the probability of entailment.
MUTUAL_SIMILARITY, CANDIDATE_SIMILARITY, SYNONYM_SIMILARITY, INTERCHANGEABLE_SIMILARITY = 0.6, 0.66, 0.76, 0.91
NO_ENTAILMENT, ENTAILMENT, STRONG_ENTAILMENT = 0.05, 0.85, 0.95

# The entailment model lets a part imply its object (`a hand` implies `a person`), so parts are recognized by noun.
PART_NOUNS = """
    ankle arm beak beard blade branch bumper chin claw door ear elbow engine eye eyebrow face fender fin finger foot
    hair hand handle handlebar head headlight hip hoof horn knee knob leaf leg lid lip mirror mouth neck nose paw pedal
    petal plate propeller roof saddle seat shoulder sleeve stem strap tail taillight tire tooth torso trunk tyre wheel
    window windshield wing wrist
"""
PARTS = frozenset(PART_NOUNS.split())


@dataclass(frozen=True)
class Candidate:
    a: Term
    b: Term
    similarity: float
    forward: float  # the probability that `a` implies `b`
    backward: float
    is_mutual: bool  # each is the other's nearest neighbor among the unmatched names

    @property
    def min_entailment(self) -> float:
        return min(self.forward, self.backward)

    @property
    def max_entailment(self) -> float:
        return max(self.forward, self.backward)

    def to_proposal(self, relation: Relation, score: float, reason: str) -> Proposal:
        return Proposal(self.a.name, self.b.name, relation, round(score, 2), reason)


def match_by_meaning(
    terms_a: Sequence[Term], terms_b: Sequence[Term], similarity: np.ndarray, spelling_matches: Sequence[Proposal]
) -> list[Proposal]:
    """Return `spelling_matches`, with ambiguous names flagged, followed by the pairs that only meaning relates."""
    matched_a, matched_b = {pair.a for pair in spelling_matches}, {pair.b for pair in spelling_matches}
    candidates = _find_candidates(terms_a, terms_b, similarity, matched_a, matched_b)
    flagged = {(pair.a, pair.b): pair for pair in reversed(list(_flag_ambiguous_names(candidates, spelling_matches)))}
    proposals = [flagged.get((pair.a, pair.b), pair) for pair in spelling_matches]
    for candidate in candidates:
        is_available = candidate.a.name not in matched_a and candidate.b.name not in matched_b
        if (is_available and _propose_synonym(candidate)) or candidate.min_entailment >= ENTAILMENT:
            candidate = _verify_entailment(candidate, candidates)
        if is_available and (proposal := _propose_synonym(candidate)):
            matched_a.add(proposal.a)
            matched_b.add(proposal.b)
            proposals.append(proposal)
        elif proposal := _propose_part_or_subclass(candidate):
            proposals.append(proposal)
    return proposals


def _find_candidates(
    terms_a: Sequence[Term], terms_b: Sequence[Term], similarity: np.ndarray, matched_a: set[str], matched_b: set[str]
) -> list[Candidate]:
    """Return candidates by descending similarity. Two names that both datasets already have are not inconsistent."""
    unmatched_a = np.array([term.name not in matched_a for term in terms_a])[:, None]
    unmatched_b = np.array([term.name not in matched_b for term in terms_b])
    either, both = similarity * (unmatched_a | unmatched_b), similarity * (unmatched_a & unmatched_b)
    is_mutual = _is_top_k(both, 1, axis=0) & _is_top_k(both, 1, axis=1)
    is_neighbor = _is_top_k(either, NEIGHBOR_COUNT, axis=0) | _is_top_k(either, NEIGHBOR_COUNT, axis=1)
    is_candidate = (is_neighbor & (either >= CANDIDATE_SIMILARITY)) | (is_mutual & (both >= MUTUAL_SIMILARITY))
    indices = sorted(map(tuple, np.argwhere(is_candidate)), key=lambda index: -similarity[index])
    pairs = [pair for i, j in indices for pair in ((terms_a[i], terms_b[j]), (terms_b[j], terms_a[i]))]
    return [
        Candidate(terms_a[i], terms_b[j], float(similarity[i, j]), forward, backward, bool(is_mutual[i, j]))
        for (i, j), (forward, backward) in zip(indices, _score_entailment(pairs).reshape(-1, 2).tolist(), strict=True)
    ]


def _is_top_k(similarity: np.ndarray, count: int, axis: int) -> np.ndarray:
    rank = min(count, similarity.shape[axis])
    return similarity >= np.take(np.partition(similarity, -rank, axis), [-rank], axis)


def _propose_synonym(pair: Candidate) -> Proposal | None:
    if _is_part(pair.a) != _is_part(pair.b):
        return None
    if pair.similarity >= SYNONYM_SIMILARITY and pair.min_entailment >= ENTAILMENT:
        score = max(MIN_RENAME_SCORE, (pair.similarity + pair.min_entailment) / 2) if pair.is_mutual else 0.7
        return pair.to_proposal("synonym", score, "each implies the other")
    is_interchangeable = pair.is_mutual and pair.similarity >= INTERCHANGEABLE_SIMILARITY
    if is_interchangeable and pair.max_entailment >= ENTAILMENT and pair.min_entailment > 0:
        return pair.to_proposal("synonym", 0.75, "used almost interchangeably")
    return None


def _verify_entailment(pair: Candidate, candidates: Sequence[Candidate]) -> Candidate:
    """The model lets `a vehicle` imply `a car`. Reset that to 0 if `a truck` implies only the first of the two."""
    subclasses_of_b = [c.a for c in candidates if c.b == pair.b and c.a != pair.a and c.forward >= STRONG_ENTAILMENT]
    subclasses_of_a = [c.b for c in candidates if c.a == pair.a and c.b != pair.b and c.backward >= STRONG_ENTAILMENT]
    if (_score_entailment([(term, pair.a) for term in subclasses_of_b[:NEIGHBOR_COUNT]]) < NO_ENTAILMENT).any():
        return replace(pair, backward=0)
    if (_score_entailment([(term, pair.b) for term in subclasses_of_a[:NEIGHBOR_COUNT]]) < NO_ENTAILMENT).any():
        return replace(pair, forward=0)
    return pair


def _propose_part_or_subclass(pair: Candidate) -> Proposal | None:
    score = pair.similarity * pair.max_entailment
    if _is_part(pair.a) != _is_part(pair.b):
        part, parent = (pair.a, pair.b) if _is_part(pair.a) else (pair.b, pair.a)
        if part.words[:-1] == parent.words or (pair.forward if part == pair.a else pair.backward) >= ENTAILMENT:
            return pair.to_proposal("part", score, f"{part.name} is part of {parent.name}")
        return None
    narrow, broad = (pair.a, pair.b) if pair.forward > pair.backward else (pair.b, pair.a)
    is_modifier = broad.words[-1] in narrow.words[:-1] and broad.words[-1] != narrow.words[-1]  # as in `coffee table`
    is_entailed = pair.max_entailment >= (ENTAILMENT if pair.is_mutual else STRONG_ENTAILMENT)
    if not is_entailed or pair.min_entailment >= ENTAILMENT or is_modifier or _is_named_after_animal(narrow, broad):
        return None
    relation: Relation = "narrower" if narrow == pair.a else "broader"
    return pair.to_proposal(relation, score, f"{narrow.name} is a kind of {broad.name}")


def _is_named_after_animal(narrow: Term, broad: Term) -> bool:
    """A common word misleads the entailment model: a hot dog is food and a teddy bear is a toy, not an animal."""
    if len(narrow.words) < 2 or predict_entailment([(broad.noun_phrase, "an animal")])[0] < STRONG_ENTAILMENT:
        return False
    return bool(predict_entailment([(narrow.noun_phrase, "food"), (narrow.noun_phrase, "a toy")]).max() >= ENTAILMENT)


def _flag_ambiguous_names(candidates: Sequence[Candidate], matches: Sequence[Proposal]) -> Iterator[Proposal]:
    """If one list has both `Mouse` and `Computer mouse`, the other list's `mouse` may refer to either class."""
    by_a, by_b = {match.a: match for match in matches}, {match.b: match for match in matches}
    for pair in candidates:
        for short, long, match in (pair.a, pair.b, by_a.get(pair.a.name)), (pair.b, pair.a, by_b.get(pair.b.name)):
            if match and pair.similarity >= INTERCHANGEABLE_SIMILARITY and long.words[1:] == short.words:
                reason = f"{match.reason}, but {short.name} may mean {long.name}"
                yield replace(match, score=0.5, reason=reason, rival=long.name)


def _is_part(term: Term) -> bool:
    return term.words[-1] in PARTS


def _score_entailment(pairs: Sequence[tuple[Term, Term]]) -> np.ndarray:
    return predict_entailment([(a.noun_phrase, b.noun_phrase) for a, b in pairs]) if pairs else np.zeros(0)
