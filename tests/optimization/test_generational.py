import numpy as np

from optuna_nrga.optimization import GenerationalOperators, Population


def make_population(points, losses):
    population = Population()
    for point, loss in zip(points, losses, strict=True):
        population.report_loss(population.add_member(np.array([point])), loss)
    return population


def make_operators(population_size, crossover_prob=1.0):
    return GenerationalOperators(population_size, crossover_prob, 0.0, np.array([False]))


def test_member_keeps_best_loss_and_prefers_feasible():
    population = make_population([0.1, 0.2], [(1, -9), None])
    for loss in ((0, 1), None, (0, 4)):
        population.report_loss(0, loss)
    assert population.losses == [(0, 1), None]


def test_generational_siblings_are_crossover_end_points():
    population = make_population([0.4, 0.6], [(0, -1.0), (0, -1.0)])
    sibling_pairs = {
        tuple(
            round(make_operators(2).make_child(population, index, False, [seed])[0], 9)
            for index in (2, 3)
        )
        for seed in range(50)
    }
    assert sibling_pairs == {(0.3, 0.7), (0.4, 0.4), (0.6, 0.6)}


def test_generational_selection_is_proportional_to_raw_fitness():
    population = make_population([0.4, 0.6], [(0, -0.75), (0, -0.25)])
    copies = [
        make_operators(2, 0.0).make_child(population, 2, False, [seed])[0] for seed in range(1000)
    ]
    assert 700 < copies.count(0.4) < 800
