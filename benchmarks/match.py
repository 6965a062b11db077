"""Score `match` against UniDet's matching of COCO, Objects365 and Open Images classes.

python benchmarks/match.py coco_objects365_openimages_matches.csv [--lists DIRECTORY] [--half tuning] [--verbose]

The class names come from the table's three columns, or from coco.txt, objects365.txt and open-images.txt in DIRECTORY.
Names that are not in the table are then candidates too, but are not scored. A hash of each row's key assigns it to a
half. Tune rules on `tuning`, and read only the totals of `held-out`.
"""

import argparse
import csv
import tempfile
import time
import zlib
from itertools import combinations
from pathlib import Path

from labelsets.data.taxonomy import normalize_name
from labelsets.match import Matches, match
from labelsets.match.terms import MIN_RENAME_SCORE

type ClassKey = tuple[int, str]  # a source index and a normalized name

COLUMNS = {"coco": "coco_boxable_name", "objects365": "obj365_boxable_name", "open-images": "OID_name"}
EXCLUDED_KEYS = {"mouse", "computer_mouse", "snowplow", "bathroom_cabinet"}  # rows with an incorrect Open Images name


def print_metrics(matches: Matches, rows: list[dict[str, str]], half: str, verbose: bool) -> None:
    names_by_source = [{normalize_name(name) for name in classes.values()} for classes in matches.classes]
    groups = [set(enumerate(normalize_name(row[column]) for column in COLUMNS.values())) for row in rows]
    groups = [{(source, name) for source, name in group if name in names_by_source[source]} for group in groups]
    row_halves = ["held-out" if zlib.crc32(row["key"].encode()) % 2 else "tuning" for row in rows]
    half_by_class = {key: row_half for group, row_half in zip(groups, row_halves, strict=True) for key in group}

    def is_scored(a: ClassKey, b: ClassKey) -> bool:
        return a in half_by_class and b in half_by_class and half in ("all", half_by_class[a])

    expected = {pair for group in groups for pair in combinations(sorted(group), 2) if is_scored(*pair)}
    proposed = {}
    for proposal, record in zip(matches.proposals, matches.to_json(), strict=True):
        pair = (proposal.sources[0], normalize_name(record["a"])), (proposal.sources[1], normalize_name(record["b"]))
        if is_scored(*pair):
            proposed[pair] = proposal
    equivalent = {pair for pair, proposal in proposed.items() if proposal.is_equivalence}
    confident = {pair for pair in equivalent if proposed[pair].score >= MIN_RENAME_SCORE}
    differently_spelled = {(a, b) for a, b in expected | equivalent if a[1] != b[1]}
    print(half)
    for title, positives, population in (
        ("precision of same and synonym", expected, equivalent),
        ("  of those that a mix file applies", expected, confident),
        ("  of the differently spelled ones", expected, equivalent & differently_spelled),
        ("differently spelled pairs proposed", proposed.keys(), expected & differently_spelled),
        ("  as same or synonym", equivalent, expected & differently_spelled),
    ):
        hit_count = len(positives & population)
        print(f"  {title:36} {hit_count / len(population):.3f} ({hit_count} of {len(population)})")
    if verbose:
        false_positives, false_negatives = sorted(equivalent - expected), sorted(expected - proposed.keys())
        print("  false positives:", "; ".join(f"{a[1]}={b[1]} {proposed[a, b].score}" for a, b in false_positives))
        print("  false negatives:", "; ".join(f"{a[1]}={b[1]}" for a, b in false_negatives))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path)
    parser.add_argument("--lists", type=Path)
    parser.add_argument("--half", choices=["tuning", "held-out", "all"])
    parser.add_argument("--verbose", action="store_true")
    args = parser.parse_args()
    with args.table.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    with tempfile.TemporaryDirectory() as directory:
        for name, column in COLUMNS.items():
            Path(directory, f"{name}.txt").write_text("\n".join(sorted({row[column] for row in rows} - {""})), "utf-8")
        start = time.perf_counter()
        matches = match(*(Path(args.lists or directory, f"{name}.txt") for name in COLUMNS))
    print(f"{len(matches.proposals)} proposals in {time.perf_counter() - start:.1f} s")
    rows = [row for row in rows if row["key"] not in EXCLUDED_KEYS]
    for half in [args.half] if args.half else ["tuning", "held-out", "all"]:
        print_metrics(matches, rows, half, args.verbose)


if __name__ == "__main__":
    main()
