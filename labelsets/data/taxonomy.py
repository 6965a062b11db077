"""The class resolver: the only module that decides whether two names are one class.

S counts a dataset's sources, C its classes, and K a model's classes.
"""

import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from ..errors import LabelsetsError
from ..utils.messages import format_truncated_list
from ..utils.names import GENERIC_DIRECTORIES, make_unique_name, split_words

# A hyphen separates only if it links two words. In `A-`, `-5` and `below -5` it is a sign.
LINKING_HYPHEN = re.compile(r"(?<=[^\W_])(?:-|[\s_]+-[\s_]+)(?=[^\W_])")
SEPARATOR = re.compile(r"(?<=\d)([\s_]+)(?=\d)|[\s_]+")


def canonicalize_name(name: str) -> str:
    """Remove invisible differences: types and runs of whitespace, and the Unicode normalization form."""
    return " ".join(unicodedata.normalize("NFC", name).split())


def normalize_name(name: str) -> str:
    """Return a key that ignores case and word separators. Signs and the boundaries between numbers are kept."""
    words = LINKING_HYPHEN.sub(" ", canonicalize_name(name).casefold())
    return SEPARATOR.sub(lambda match: " " if match[1] else "", words) or name


def find_ambiguous_keys(names: Iterable[str]) -> set[str]:
    """Return the normalized names that several of `names` share, such as `k` for `K` and `k`."""
    counts = Counter(map(normalize_name, set(map(canonicalize_name, names))))
    return {key for key, count in counts.items() if count > 1}


class NameIndex:
    """Looks up names in a list: by exact spelling, then by normalized name if only one entry has it."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self._by_spelling = {canonicalize_name(name): index for index, name in reversed(list(enumerate(names)))}

    @cached_property
    def _by_key(self) -> dict[str, int]:
        ambiguous = find_ambiguous_keys(self.names)
        keys = ((normalize_name(name), index) for name, index in self._by_spelling.items())
        return {key: index for key, index in keys if key not in ambiguous}

    def find(self, name: str) -> int:
        """Return the index of `name`, or -1."""
        index = self._by_spelling.get(canonicalize_name(name), -1)
        return index if index >= 0 else self._by_key.get(normalize_name(name), -1)

    def match(self, names: Sequence[str]) -> np.ndarray:
        """Return the index of each of `names`, or -1. Distinct entries of `names` never get the same index."""
        indices = np.array([self._by_spelling.get(canonicalize_name(name), -1) for name in names], np.int64)
        if (indices < 0).any():
            ambiguous = find_ambiguous_keys(names)
            for position in np.flatnonzero(indices < 0).tolist():
                if (key := normalize_name(names[position])) not in ambiguous:
                    indices[position] = self._by_key.get(key, -1)
        return indices


def unify_names(name_lists: Sequence[Sequence[str]]) -> list[list[int]]:
    """Number the classes of several sources, in order of first occurrence, and return each list's numbers.

    If any source distinguishes two spellings of a name, that name is matched by exact spelling in all of them.
    """
    ambiguous = set().union(*map(find_ambiguous_keys, name_lists))
    numbers: dict[tuple[str, str], int] = {}

    def get_number(name: str) -> int:
        key = normalize_name(name)
        return numbers.setdefault((key, canonicalize_name(name) if key in ambiguous else ""), len(numbers))

    return [[get_number(name) for name in names] for names in name_lists]


def rename_categories(
    categories: Sequence[dict[str, Any]], names: Sequence[str | None]
) -> tuple[list[dict[str, Any]], list[int]]:
    """Return one category per distinct name in `names`, and each old category's new index, or -1 for None."""
    renamed: dict[str, dict[str, Any]] = {}
    for category, name in zip(categories, names, strict=True):
        if name is not None:
            merged = renamed.setdefault(canonicalize_name(name), {**category, "name": name})
            merged |= {key: value for key, value in category.items() if key not in merged}
    indices = {key: index for index, key in enumerate(renamed)}
    return [*renamed.values()], [-1 if name is None else indices[canonicalize_name(name)] for name in names]


def remap_class_mask(mask: np.ndarray, targets: np.ndarray, class_count: int, reduction: np.ufunc) -> np.ndarray:
    """Move each column of `mask` to its entry of `targets`, or drop it at -1. `reduction` combines collisions."""
    columns = np.flatnonzero(targets >= 0)
    columns = columns[np.argsort(targets[columns], kind="stable")]
    labels, starts = np.unique(targets[columns], return_index=True)
    remapped, mask = np.zeros((*mask.shape[:-1], class_count), bool), mask[..., columns]
    remapped[..., labels] = mask if len(columns) == len(labels) else reduction.reduceat(mask, starts, -1)
    return remapped


class SourceClasses(msgspec.Struct, frozen=True, omit_defaults=True):
    """One source's class names. Runs store these, to recognize other datasets from the same source."""

    name: str
    classes: tuple[str, ...]  # the source's original names
    renames: dict[str, str] = {}  # original name -> new name, from a mix file
    keywords: tuple[str, ...] = ()  # hashes of the words in its name and its directories' names

    @property
    def current_names(self) -> list[str]:
        return [self.renames.get(name, name) for name in self.classes]


def hash_keywords(name: str, image_root: Path | None, annotation_path: Path | None) -> tuple[str, ...]:
    """Return the words of a source's name and two innermost directories, hashed so that a run stores no path."""
    directories = [path.parts[1:] for path in (image_root, annotation_path and annotation_path.parent) if path]
    parts = [part for path in directories for part in [p for p in path if p.lower() not in GENERIC_DIRECTORIES][-2:]]
    name = re.sub(r"_\d+$", "", name)  # the suffix that a merge adds to a repeated name
    words = set(split_words(" ".join([name, *parts]))) - GENERIC_DIRECTORIES
    return tuple(sorted(f"{zlib.crc32(word.encode()):08x}" for word in words))


def migrate_flat_renames(name: str, classes: Sequence[str], renames: Mapping[str, str]) -> SourceClasses:
    """Assign to a source the entries of a format 1 `renames` table, which names no source, that map to `classes`."""
    available = set(classes)
    applicable = {old: new for old, new in renames.items() if new in available}
    renamed = {*applicable, *applicable.values()}
    return SourceClasses(name, (*applicable, *(c for c in classes if c not in renamed)), applicable)


@dataclass(frozen=True)
class ClassMapping:
    """A common class list for a dataset and a model: the dataset's classes, merged or split as the model's were."""

    classes: tuple[str, ...]
    from_dataset: np.ndarray  # int [S, C], index in `classes`
    to_model: np.ndarray  # int [len(classes)], index in the model's classes, or -1
    from_model: np.ndarray  # int [K], index in `classes`, or -1
    is_source_class: np.ndarray  # bool [S, C], false for a class that the source has only through a merge

    @property
    def is_identity(self) -> bool:
        """Whether every class of the dataset keeps its index."""
        return bool((self.from_dataset == np.arange(self.from_dataset.shape[1])).all())

    def get_coverage_targets(self, source: int) -> np.ndarray:
        """Return `from_dataset[source]` for remapping C⁺, with -1 for other sources' names of this source's classes.

        Those names are in C⁻ here, and would otherwise remove the merged class from C⁺.
        """
        targets, is_source_class = self.from_dataset[source], self.is_source_class[source]
        return np.where(is_source_class | ~np.isin(targets, targets[is_source_class]), targets, -1)

    def get_model_labels(self) -> np.ndarray:
        """Return the model's index, or -1, for each class of the dataset, according to the first source that has it."""
        columns = np.arange(self.from_dataset.shape[1])
        return self.to_model[self.from_dataset[self.is_source_class.argmax(axis=0), columns]]


@dataclass(frozen=True)
class Taxonomy:
    """The classes of a dataset or a model, and the names that each of its sources has for them."""

    classes: tuple[str, ...]
    sources: tuple[SourceClasses, ...] = ()

    def map_to(self, model: "Taxonomy") -> ClassMapping:
        """Resolve this dataset's classes to those of `model`, applying the renames of the matching training source.

        Raise LabelsetsError if training sources map a name to different classes and none of them is the best match.
        """
        by_name = NameIndex(model.classes).match(self.classes)
        if any(source.renames for source in model.sources):
            targets, is_source_class = self._apply_renames(model, by_name)
        else:
            targets, is_source_class = by_name[None], np.ones((1, len(by_name)), bool)

        # A class that the model lacks forms a separate group.
        groups = np.where(targets >= 0, targets, len(model.classes) + np.arange(len(by_name)))
        pairs = sorted({pair for row in groups.tolist() for pair in enumerate(row)})
        members: dict[int, list[int]] = {}
        for label, group in pairs:
            members.setdefault(group, []).append(label)
        group_counts = Counter(label for label, _ in pairs)
        names: dict[str, None] = {}
        for group, (label, *others) in members.items():
            keeps_name = group >= len(model.classes) or (not others and group_counts[label] == 1)
            names[make_unique_name(self.classes[label] if keeps_name else model.classes[group], names)] = None

        ordered = np.array([*members], np.int64)
        index_of_group = np.full(len(model.classes) + len(by_name), -1)
        index_of_group[ordered] = np.arange(len(ordered))
        shape = max(1, len(self.sources)), len(by_name)
        return ClassMapping(
            classes=tuple(names),
            from_dataset=np.broadcast_to(index_of_group[groups], shape),
            to_model=np.where(ordered < len(model.classes), ordered, -1),
            from_model=index_of_group[: len(model.classes)],
            is_source_class=np.broadcast_to(is_source_class, shape),
        )

    def _apply_renames(self, model: "Taxonomy", by_name: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the model's index, or -1, for each source and class [S, C], and which classes are each source's."""
        model_index, dataset_index = NameIndex(model.classes), NameIndex(self.classes)
        # For each class, its target in each training source that has it. The key None is the model's class list.
        options: list[dict[int | None, int]] = [{None: target} if target >= 0 else {} for target in by_name.tolist()]
        for source_index, training_source in enumerate(model.sources):
            current_names = training_source.current_names
            for label, index in enumerate(NameIndex(training_source.classes).match(self.classes).tolist()):
                if index >= 0:
                    options[label][source_index] = model_index.find(current_names[index])
        default_targets = np.array([next(iter(option.values()), -1) for option in options], np.int64)
        ambiguous_labels = [label for label, option in enumerate(options) if len(set(option.values())) > 1]

        sources = self.sources or (SourceClasses("the dataset", self.classes),)
        targets = np.tile(default_targets, (len(sources), 1))
        is_source_class = np.zeros(targets.shape, bool)
        for row, source in enumerate(sources):
            labels = [label for label in map(dataset_index.find, source.current_names) if label >= 0]
            is_source_class[row, labels] = True
            renamed_labels = set(map(dataset_index.find, source.renames.values()))
            for label in ambiguous_labels:
                if is_source_class[row, label] and not (label in renamed_labels and by_name[label] >= 0):
                    targets[row, label] = _select_target(self.classes[label], source, options[label], model)
        first_source_targets = targets[is_source_class.argmax(axis=0), np.arange(len(by_name))]
        return np.where(is_source_class, targets, first_source_targets), is_source_class


def _select_target(name: str, source: SourceClasses, targets: dict[int | None, int], model: Taxonomy) -> int:
    """Return the model's index for `name` from `targets`, in the training source that `source` matches best."""
    sources = {n: SourceClasses("the run", model.classes) if n is None else model.sources[n] for n in targets}
    overlap = {n: int((NameIndex(other.classes).match(source.classes) >= 0).sum()) for n, other in sources.items()}
    candidates = [n for n in sources if overlap[n] == max(overlap.values())]

    def filter_by_keyword(indices: list[int | None]) -> list[int | None]:
        """Return those of `indices` that have a keyword of `source` which none of the others has."""
        counts = Counter(word for n in indices for word in sources[n].keywords)
        distinctive = {word for word in source.keywords if counts[word] == 1}
        return [n for n in indices if distinctive.intersection(sources[n].keywords)]

    by_keyword = filter_by_keyword([*sources])
    identical = [n for n in sources if sources[n].keywords == source.keywords != ()]
    if candidates != [None]:
        same_classes = [n for n in candidates if len(sources[n].classes) == overlap[n] == len(source.classes)]
        for preferred in (identical, filter_by_keyword(candidates), same_classes, range(len(model.sources))):
            candidates = [n for n in candidates if n in preferred] or candidates
        if len(by_keyword) == 1 and candidates[0] not in identical:  # its path must not contradict its classes
            candidates = list(dict.fromkeys(candidates + by_keyword))
    else:
        # `source` has classes of several sources. It uses the model's names if it also has this class's new name.
        new_names = [model.classes[target] for target in set(targets.values()) - {targets[None], -1}]
        if not (NameIndex(source.classes).match(new_names) >= 0).any():
            candidates += by_keyword if len(by_keyword) == 1 else [n for n in sources if n is not None]
    if len({targets[n] for n in candidates}) == 1:
        return targets[candidates[0]]
    options = [f"'{model.classes[targets[n]]}' in {sources[n].name}" for n in candidates if targets[n] >= 0]
    raise LabelsetsError(
        f"{source.name}: its class '{name}' is ambiguous, as the run's sources map it to different classes "
        f"({format_truncated_list(options)}); load the dataset from a mix file with rename: {{{name}: NAME}}, where "
        "NAME is the run's class, even if that is the same name"
    )
