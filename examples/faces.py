"""Gender from face images: Table I of "Parameter Optimization for Support Vector Machine Based
on Nested Genetic Algorithms" by Liao, Zhang, Li, Fu, Wang and Wang, with run times added.

The input is an .npz file with `images` (n x 128 x 128, greyscale), `gender` and `subject`.
Subjects are split into five folds. A fold trains on its images and their distorted copies, and is
scored on the undistorted images of the other subjects.
"""

import argparse
import time

import numpy as np
import optuna
import pandas as pd
from scipy import fft, ndimage
from sklearn.model_selection import StratifiedGroupKFold, cross_val_score
from sklearn.svm import SVC

from optuna_nrga import NRGASampler, SVMObjective

IMAGE_SIZE = 64  # Width and height in pixels, after downsampling.
GRID = {"gamma": 2.0 ** np.arange(-15, 4, 2), "C": 2.0 ** np.arange(-5, 16, 2)}


def make_gabor_filters():
    """Return the spectra of 5 frequencies, half an octave apart, at 8 angles: (40, 64, 64)."""
    u, v = np.meshgrid(fft.fftfreq(IMAGE_SIZE), fft.fftfreq(IMAGE_SIZE))
    frequencies = 0.25 * 2 ** (-np.arange(5) / 2)
    directions = np.exp(1j * np.pi * np.arange(8) / 8)
    wave_vectors = (frequencies[:, None] * directions).reshape(-1, 1, 1)
    relative_distances = np.abs((u + 1j * v - wave_vectors) / wave_vectors)
    return np.exp(-2 * np.pi**2 * relative_distances**2 / 2).astype(np.float32)


def extract_gabor_features(image, filters):
    """Return each filter's response on an 11 x 11 grid, and its mean: 40 x 122 = 4,880 values."""
    spectrum = fft.fft2((image - image.mean()).astype(np.float32))
    responses = np.abs(fft.ifft2(spectrum * filters))
    cells = responses[:, 4:59, 4:59].reshape(-1, 11, 5, 11, 5).mean(axis=(2, 4))
    features = np.sqrt(np.column_stack([cells.reshape(-1, 121), cells.mean(axis=(1, 2))])).ravel()
    return 10 * features / np.linalg.norm(features)


def distort_image(image, rng):
    """Return a copy that is slightly shifted, scaled and rotated, and mirrored half of the time."""
    rotation = rng.uniform(0.95, 1.05) * np.exp(1j * np.radians(rng.uniform(-5, 5)))
    reflection = [1, rng.choice([-1, 1])]
    matrix = np.array([[rotation.real, -rotation.imag], [rotation.imag, rotation.real]])
    matrix *= reflection
    centre = np.full(2, (IMAGE_SIZE - 1) / 2)
    offset = centre - matrix @ centre + rng.uniform(-2, 2, 2)
    return ndimage.affine_transform(image, matrix, offset, order=1, mode="nearest")


def load_experiment(path, copy_count):
    """Return X, y and the splits.

    Row `k * image_count + i` is copy k of image i, where copy 0 is the undistorted image.
    """
    data = np.load(path)
    images = data["images"].astype(float)
    gender = data["gender"]
    copy_offsets = len(gender) * np.arange(1 + copy_count)
    splitter = StratifiedGroupKFold(5, shuffle=True, random_state=0)
    splits = [
        (np.add.outer(copy_offsets, train).ravel(), test)
        for train, test in splitter.split(images, gender, data["subject"])
    ]

    zoom = IMAGE_SIZE / np.array(images.shape[1:])
    resized = [ndimage.zoom(ndimage.gaussian_filter(image, 1), zoom, order=1) for image in images]
    rng = np.random.default_rng(0)
    copies = [distort_image(image, rng) for _ in range(copy_count) for image in resized]
    filters = make_gabor_filters()
    X = np.array([extract_gabor_features(image, filters) for image in resized + copies], float)
    return X, np.tile(gender, 1 + copy_count), splits


def run_grid_search(objective):
    candidates = [{"gamma": gamma, "C": C} for gamma in GRID["gamma"] for C in GRID["C"]]
    scores = [objective.fold_scores(params).mean() for params in candidates]
    return candidates[np.argmax(scores)], max(scores)


def run_study(objective, sampler, n_trials):
    study = optuna.create_study(direction="maximize", sampler=sampler)
    study.optimize(objective, n_trials=n_trials)
    return study.best_params, study.best_value


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", help="path of the .npz file")
    parser.add_argument("--copies", type=int, default=8, help="distorted copies of each image")
    args = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    X, y, splits = load_experiment(args.images, args.copies)
    print(f"{X.shape[0]} rows of {X.shape[1]} features")

    # The published populations of 200 would take 200,000 evaluations for one generation.
    flat_sampler = NRGASampler.paper(inner_params=(), population_size=20, seed=0)
    paper_sampler = NRGASampler.paper(population_size=5, inner_population_size=5, seed=0)
    searches = {
        "Grid search (110)": run_grid_search,
        "Traditional RGA (400)": lambda objective: run_study(objective.flat, flat_sampler, 400),
        "NRGA as published (16 x 25)": lambda objective: run_study(objective, paper_sampler, 16),
        "NRGA (20 kernels)": lambda objective: run_study(objective, NRGASampler(seed=0), 20),
    }
    rows = {}
    for name, run_search in searches.items():
        start = time.perf_counter()
        params, score = run_search(SVMObjective(X, y, cv=splits, space="paper"))
        rows[name] = params | {"accuracy": 100 * score, "seconds": time.perf_counter() - start}

    start = time.perf_counter()
    score = cross_val_score(SVC(**params), X, y, cv=splits, n_jobs=-1).mean()
    seconds = time.perf_counter() - start
    rows["sklearn SVC, same parameters"] = params | {"accuracy": 100 * score, "seconds": seconds}
    print(pd.DataFrame(rows).T.to_string(float_format="{:.4g}".format))


if __name__ == "__main__":
    main()
