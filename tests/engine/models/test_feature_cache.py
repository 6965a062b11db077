"""The disk cache of a frozen backbone's features."""

import os
import shutil
import time
from types import SimpleNamespace

import pytest
import torch

from labelsets.engine.models.backbones.feature_cache import FeatureCache, get_cache_directory

ENTRY_BYTES = 2 * 100 + 4


def count_misses(cache, keys):
    """Request an entry for each of the integer `keys`, and check its values."""
    misses = []
    for key in keys:
        features = cache.get_or_compute(str(key), lambda key=key: misses.append(key) or torch.full((100,), key / 4))
        assert features.tolist() == [key / 4] * 100
    return len(misses)


def list_keys():
    return sorted(int(path.stem) for path in get_cache_directory().glob("[!.]*"))


def set_age(key, seconds):
    os.utime(get_cache_directory() / f"{key}.fp16", (time.time() - seconds,) * 2)


def test_entries_are_shared_between_caches():
    assert count_misses(FeatureCache(10**6), [1, 2, 1]) == 2
    assert count_misses(FeatureCache(10**6), [1, 2, 3]) == 1


def test_limit_of_zero_reads_and_stores_nothing():
    count_misses(FeatureCache(10**6), [1])
    assert count_misses(FeatureCache(0), [1, 2, 2]) == 2
    assert list_keys() == [1]


def test_dataset_above_the_limit_keeps_its_first_entries_and_recomputes_the_rest():
    cache = FeatureCache(3 * ENTRY_BYTES)
    assert [count_misses(cache, range(5)) for _ in range(3)] == [5, 2, 2]
    assert list_keys() == [0, 1, 2]


def test_least_recently_used_entries_of_earlier_runs_are_evicted():
    count_misses(FeatureCache(3 * ENTRY_BYTES), [1, 2, 3])
    for key, seconds in ((1, 300), (2, 100), (3, 200)):
        set_age(key, seconds)
    assert count_misses(FeatureCache(3 * ENTRY_BYTES), [1, 4]) == 1
    assert list_keys() == [1, 2, 4]


@pytest.mark.parametrize("corrupt", [lambda data: b"", lambda data: data[:51], lambda data: b"\1\1" + data[2:]])
def test_corrupt_entry_is_recomputed_and_replaced(corrupt):
    count_misses(FeatureCache(10**6), [1])
    path = get_cache_directory() / "1.fp16"
    path.write_bytes(corrupt(path.read_bytes()))
    assert count_misses(FeatureCache(10**6), [1, 1]) == 1


def test_temporary_file_of_a_killed_process_is_never_read_and_is_evicted():
    get_cache_directory().mkdir(parents=True)
    (path := get_cache_directory() / ".partial-99-1.fp16").write_bytes(bytes(ENTRY_BYTES))
    os.utime(path, (0, 0))
    assert count_misses(FeatureCache(ENTRY_BYTES), [1, 1]) == 1
    assert not path.exists()


def test_unwritable_directory_is_not_an_error(tmp_path):
    (tmp_path / "cache").write_text("a file")
    assert count_misses(FeatureCache(10**6), [1, 1]) == 2


def test_nearly_full_disk_is_left_alone(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10**9))
    assert count_misses(FeatureCache(10**6), [1, 1]) == 2
