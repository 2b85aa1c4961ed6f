import numpy as np
import pytest

from flow2onnx.precision.search import fewest_to_keep, rank


@pytest.mark.parametrize(("count", "expected_trials"), [(100, 30), (400, 38)])
def test_only_runs_that_matter_are_taken_apart(count, expected_trials):
    errors, trials = dict.fromkeys(range(count), 1e-6) | {7: 0.5, 93: 0.9}, []

    def error_of(layers):
        trials.append(layers)
        return sum(errors[layer] for layer in layers)

    ranking = rank(list(errors), error_of, allowed=0.01)
    assert [layer for layer, _ in ranking[:2]] == [93, 7] and len(ranking) == count
    assert len(trials) == expected_trials


def test_the_layers_that_are_not_measured_alone_use_at_most_half_of_the_budget():
    errors = np.random.default_rng(0).lognormal(0, 3, 500)
    allowed = errors.sum() / 10
    ranking = rank(range(500), lambda layers: errors[layers].sum(), allowed)
    shared = [layer for layer, error in ranking if error != errors[layer]]
    assert len(shared) > 300 and errors[shared].sum() <= allowed / 2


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
