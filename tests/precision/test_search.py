import numpy as np
import pytest

from flow2onnx.precision.search import fewest_to_keep, rank


def test_only_runs_that_matter_are_taken_apart():
    errors, trials = dict.fromkeys(range(400), 1e-6) | {7: 0.5, 333: 0.9}, []

    def error_of(layers):
        trials.append(layers)
        return sum(errors[layer] for layer in layers)

    ranking = rank(list(errors), error_of, allowed=0.01)
    assert [layer for layer, _ in ranking[:2]] == [333, 7] and len(ranking) == 400
    assert len(trials) == 60


@pytest.mark.parametrize("seed", range(40))
def test_the_count_is_the_least_even_where_errors_do_not_add_up(seed):
    random = np.random.default_rng(seed)
    predicted = np.sort(random.lognormal(0, 3, 60))[::-1]
    true = np.cumsum(random.lognormal(0, 3, 60))[::-1]
    allowed, asked = random.uniform(0, 1) ** 4 * true[0], set()

    def error_keeping(count):
        asked.add(count)
        return true[count]

    least = next((count for count in range(55) if true[count] <= allowed), 55)
    assert fewest_to_keep(list(predicted), error_keeping, allowed, most=55) == least
    assert len(asked) <= 9
