import os
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest

from labelsets.report import features


def test_neighbors_equal_those_of_an_exhaustive_search(monkeypatch):
    monkeypatch.setattr(features, "MAX_DISTANCES", 500)
    points = np.random.default_rng(0).normal(size=(60, 5))
    queries, neighbors = features.find_neighbors(points)
    ranked = np.linalg.norm(points[:, None] - points, axis=2).argsort(axis=1)
    assert (neighbors == ranked[queries, 1:5]).all()
    assert features.compute_random_match_rate(np.arange(60) % 3) == pytest.approx(19 / 59)


def test_features_are_projected_by_pca_without_umap(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "umap", None)
    rows, coordinates, method = features.project_features(np.outer(np.arange(30), [1.0, 2.0, 3.0]))
    assert (method, abs(np.corrcoef(rows, coordinates[:, 0])[0, 1])) == ("PCA", pytest.approx(1))
    assert "'report' extra" in caplog.text


@pytest.mark.skipif(not find_spec("umap"), reason="the report extra is not installed")
def test_umap_separates_two_clusters():
    code = """
import numpy as np
from labelsets.report.features import project_features
cluster = np.arange(20) % 2
rows, coordinates, method = project_features(np.random.default_rng(0).normal(size=(20, 8)) + 20 * cluster[:, None])
nearest = np.linalg.norm(coordinates[:, None] - coordinates, axis=2).argsort(axis=1)[:, 1]
assert method == "UMAP" and (cluster[rows] == cluster[rows[nearest]]).all()
"""
    # Twenty points take seconds without JIT compilation, which would take most of a minute.
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"NUMBA_DISABLE_JIT": "1"}, check=True)
