"""Compare every pair of datasets, and write the result as a mix file."""

import os
import re
from dataclasses import asdict, dataclass, replace
from itertools import combinations
from pathlib import Path
from typing import Any, get_args

import yaml

from ..data.taxonomy import normalize_name
from ..errors import LabelsetsError
from ..loading.loader import load
from ..utils.paths import StrPath, atomic_output
from ..utils.progress import show_status
from .encoder import embed_texts
from .semantics import match_by_meaning
from .terms import MIN_RENAME_SCORE, Proposal, Relation, Term, match_by_spelling

MAX_CLASSES = 25_000  # per dataset; the similarity matrix grows with the product of two class counts
PREAMBLE = """\
# Proposed by `labelsets match`. Review it, then give this file to any command as DATA.
# Delete a rename that is wrong. Remove the # before an uncertain one that is right.
sources:"""


@dataclass(frozen=True, repr=False)
class Matches:
    """The result of `match`. `len` counts the proposals."""

    paths: tuple[Path, ...]
    classes: tuple[dict[str, str], ...]  # per path: each name, and its full line in a class list, such as `a/b`
    proposals: tuple[Proposal, ...]

    def __len__(self) -> int:
        return len(self.proposals)

    def __repr__(self) -> str:
        return f"<Matches: {len(self)} proposals for {len(self.paths)} datasets>"

    def to_json(self) -> list[dict[str, Any]]:
        """Return the proposals, with names spelled as in their sources."""
        names = list(map(str, self.paths))
        return [
            asdict(p) | {"a": self.classes[i][p.a], "b": self.classes[j][p.b], "sources": [names[i], names[j]]}
            for p in self.proposals
            for i, j in [p.sources]
        ]

    def save(self, path: StrPath) -> None:
        """Write a mix file to `path`, with low-confidence renames as comments. Raise LabelsetsError if it exists."""
        lines, directory = [PREAMBLE], Path(path).absolute().parent.resolve()
        renames: list[dict[str, str]] = []
        for source, source_path in enumerate(self.paths):
            renames.append(self._select_renames(source, renames))
            lines.append(f"  - path: {_format_scalar(os.path.relpath(source_path.resolve(), directory))}")
            lines += self._format_renames(source, renames)
        with atomic_output(path) as temporary_path:
            temporary_path.write_text("\n".join(lines) + "\n", "utf-8")

    def _select_renames(self, source: int, previous: list[dict[str, str]]) -> dict[str, str]:
        """Give the classes of `source` the final names of previous sources, without merging two of its classes."""
        renames: dict[str, str] = {}
        visited, used_keys = set(), {normalize_name(name) for name in self.classes[source]}
        confident = [
            p for p in self.proposals if p.sources[1] == source and p.is_equivalence and p.score >= MIN_RENAME_SCORE
        ]
        for proposal in sorted(confident, key=lambda p: -p.score):
            target = previous[proposal.sources[0]].get(proposal.a, proposal.a)
            if proposal.b not in visited and normalize_name(target) not in used_keys:
                renames[proposal.b] = target
                used_keys.add(normalize_name(target))
            visited.add(proposal.b)
        return renames

    def _format_renames(self, source: int, renames: list[dict[str, str]]) -> list[str]:
        """Return the YAML lines for `source`. Each comment is a rename that takes effect once its # is removed."""
        lines: dict[tuple[str, str], str] = {}
        for proposal in self.proposals:
            (old_source, old), (new_source, new) = self._to_rename(proposal)
            new = renames[new_source].get(new, new) if new_source < source else new
            if old_source == source and proposal.relation != "part" and normalize_name(old) != normalize_name(new):
                prefix = "" if renames[source].get(old) == new else "# "
                reason = "".join(filter(str.isprintable, proposal.reason))
                comment = f"{proposal.relation} {proposal.score:.2f}: {reason}"
                lines.setdefault((old, new), f"      {prefix}{_format_scalar(old)}: {_format_scalar(new)}  # {comment}")
        return ["    rename:", *sorted(lines.values(), key=lambda line: line.lstrip()[0] == "#")] if lines else []

    def _to_rename(self, proposal: Proposal) -> tuple[tuple[int, str], tuple[int, str]]:
        """Return the old and the new (source, name): a subclass to its superclass, otherwise `b` to `a`."""
        a, b = (proposal.sources[0], proposal.a), (proposal.sources[1], proposal.b)
        if proposal.rival is not None:
            ambiguous, other = (a, b) if proposal.rival in self.classes[b[0]] else (b, a)
            return ambiguous, (other[0], proposal.rival)
        return (a, b) if proposal.relation == "narrower" else (b, a)


@show_status("Matching")
def match(*paths: StrPath, spelling_only: bool = False, images: StrPath | None = None) -> Matches:
    """Propose related class names for each pair of `paths`, which are datasets or class lists.

    `spelling_only` needs no model, and finds only spelling variants, plurals and the synonyms that the files list.
    `images` is as for `load`. Raise LabelsetsError for fewer than two paths, for a dataset with no classes or too many,
    or if the models cannot be loaded.
    """
    if len(paths) < 2:
        raise LabelsetsError(f"match compares the classes of two or more datasets, not {len(paths)}")
    categories = [load(path, images=images).categories for path in paths]
    term_lists = [list(map(Term.from_category, records)) for records in categories]
    for path, terms in zip(paths, term_lists, strict=True):
        if not 0 < len(terms) <= MAX_CLASSES:
            raise LabelsetsError(f"{path}: has {len(terms):,} classes, but match takes 1 to {MAX_CLASSES:,}")
    # The prompt selects the visual sense of a name.
    prompts = ([f"a photo of {term.noun_phrase}" for term in terms] for terms in term_lists)
    embeddings = None if spelling_only else list(map(embed_texts, prompts))
    proposals = []
    for i, j in combinations(range(len(paths)), 2):
        pairs = list(match_by_spelling(term_lists[i], term_lists[j]))
        if embeddings:
            pairs = match_by_meaning(term_lists[i], term_lists[j], embeddings[i] @ embeddings[j].T, pairs)
        pairs.sort(key=lambda pair: (get_args(Relation).index(pair.relation), -pair.score))
        proposals += [replace(pair, sources=(i, j)) for pair in pairs]
    classes = tuple({c["name"]: c.get("listed_as", c["name"]) for c in records} for records in categories)
    return Matches(tuple(map(Path, paths)), classes, tuple(proposals))


def _format_scalar(text: str) -> str:
    """Return a one-line YAML scalar that parses as the string `text`, which an unquoted `no` or `1` would not."""
    is_simple = re.fullmatch(r"[\w./][\w ./-]*", text) and text.isascii() and not text[0].isdigit()
    if is_simple and yaml.safe_load(text) == text:
        return text
    return yaml.safe_dump(text, default_style='"', allow_unicode=True, width=float("inf")).strip()
