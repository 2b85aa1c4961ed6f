import numpy as np
import pytest

from flow2onnx.precision.search import fewest_to_keep, rank


@pytest.mark.parametrize(("count", "expected_trials"), [(100, 23), (400, 36)])
def test_only_runs_that_matter_are_taken_apart(count, expected_trials):
    errors, trials = dict.fromkeys(range(count), 1e-6) | {7: 0.5, 93: 0.9}, []

    def error_of(layers):
        trials.append(layers)
        return sum(errors[layer] for layer in layers)

    ranking = rank([list(errors)], error_of, allowed=0.01, most_trials=1000)
    assert [layer for layer, _ in ranking[:2]] == [93, 7] and len(ranking) == count
    assert len(trials) == expected_trials


def test_the_layers_that_are_not_measured_alone_use_at_most_half_of_the_budget():
    errors = np.random.default_rng(0).lognormal(0, 3, 500)
    allowed = errors.sum() / 10
    ranking = rank([range(500)], lambda layers: errors[layers].sum(), allowed, most_trials=1000)
    shared = [layer for layer, error in ranking if error != errors[layer]]
    assert len(shared) > 300 and errors[shared].sum() <= allowed / 2


@pytest.mark.parametrize("blocks", [30, 300])
def test_the_trials_do_not_grow_with_a_large_model(blocks):
    errors, trials = np.tile([1.0, 1, 9, 1, 1, 1, 3], blocks), []
    errors[13] = 10 * blocks

    def error_of(layers):
        trials.append(layers)
        return errors[layers].sum()

    kinds = [range(role, len(errors), 7) for role in range(7)]
    order = [layer for layer, _ in rank(kinds, error_of, allowed=1, most_trials=48)]
    assert len(trials) <= 52 and sorted(order) == list(range(len(errors)))
    assert 13 in order[:5] and set(kinds[2]) <= set(order[: blocks + 5])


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
    assert len(asked) <= 11


def test_a_near_miss_is_not_followed_by_a_far_count():
    asked = set()

    def error_keeping(count):
        asked.add(count)
        return 379.9 if count >= 24 else 380.1

    assert fewest_to_keep([1] * 400, error_keeping, allowed=380, most=399) == 24
    assert max(asked) < 30
