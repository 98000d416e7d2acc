"""The examples and the benchmarks run on small inputs."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import faces
import numpy as np
import pandas as pd
import pytest

EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "examples"
BENCHMARK_NAMES = sorted(path.stem for path in EXAMPLES_DIRECTORY.glob("benchmarks/*.py"))


@pytest.fixture
def run_script(tmp_path):
    """A function that runs a script of examples/ in `tmp_path` and returns its output."""

    def run_in_subprocess(name, *arguments):
        command = [sys.executable, EXAMPLES_DIRECTORY / name, *map(str, arguments)]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run_in_subprocess


@pytest.fixture
def images_path(tmp_path):
    """Two images for each of 20 subjects, with vertical or horizontal stripes by class."""
    rng = np.random.default_rng(0)
    stripes = np.tile(np.sin(np.arange(128) / 3), (128, 1))
    images = [
        128 + 40 * np.rot90(stripes, index % 2) + rng.normal(0, 20, stripes.shape)
        for index in range(40)
    ]
    subject = np.arange(40) % 20
    np.savez(tmp_path / "faces.npz", images=images, gender=subject % 2, subject=subject)
    return tmp_path / "faces.npz"


def test_quickstart_stores_an_accurate_study(run_script, tmp_path):
    test_accuracy = float(run_script("quickstart.py").split()[-1])
    assert test_accuracy > 0.98
    assert (tmp_path / "svm.db").exists()


@pytest.mark.slow
def test_dask_cluster_runs_all_trials(run_script):
    assert re.search(r"16 kernels; accuracy 0\.9[78]", run_script("dask_cluster.py"))


def test_faces_splits_exclude_held_out_subjects_from_training(images_path):
    X, _, splits = faces.load_experiment(images_path, copy_count=2)
    assert X.shape == (120, 4880)
    for train, test in splits:
        assert test.max() < 40 <= train.max()
        assert not set(train % 20) & set(test % 20)


@pytest.mark.slow
def test_faces_searches_classify_separable_images(run_script, images_path):
    rows = run_script("faces.py", images_path, "--copies", 1).splitlines()[2:]
    assert [row.split()[-2] for row in rows] == ["100"] * 5


@pytest.mark.slow
def test_kernels_prints_each_kernel_and_writes_the_figure(run_script, tmp_path, binary):
    np.savetxt(tmp_path / "rows.csv", np.column_stack(binary)[:40, -4:], delimiter=",")
    output = run_script("kernels.py", "rows.csv", "--sizes", "--repeats", 1)
    assert [output.count(f" {kernel} ") for kernel in ("poly", "rbf")] == [1, 1]
    assert (tmp_path / "haberman.html").exists()


def test_speed_benchmark_prints_time_ratios(run_script, tmp_path, binary):
    pd.DataFrame(np.column_stack(binary)[:80]).to_csv(tmp_path / "tiny.csv.gz", index=False)
    options = ["--sets", "tiny", "--searches", "nrga", "accelerated_grid", "--scaling", "pipeline"]
    assert "geometric mean" in run_script("benchmarks/speed.py", tmp_path, *options)


@pytest.mark.parametrize("name", BENCHMARK_NAMES)
def test_benchmark_imports_existing_names(name):
    importlib.import_module(name)
