"""A module of Flax NNX converts, and the variables that it writes become state. Flax itself is the oracle."""

import functools
from contextlib import ExitStack

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from flax import nnx

import flow2onnx
import jax_oracle  # noqa: F401 (it has JAX compile faster)
from converting import converted
from flow2onnx.errors import ModelError, UnsupportedError
from flow2onnx.readers.stablehlo.reader import read_jax_function
from flow2onnx.verify.models.reference import describe_source
from flow2onnx.verify.models.unrounded import start_unrounded
from graphs import assert_same, checked_session
from oracle import noise

ROWS = jax.ShapeDtypeStruct((None, 3), np.float32)
BATCHES = list(noise(3, 2, 3))


class Total(nnx.Module):
    """Adds up its inputs in `total`. No result depends on `calls`, and `weight` is never written."""

    def __init__(self):
        self.weight = nnx.Param(jnp.float32([1, 2, 3]))
        self.total = nnx.Variable(jnp.ones(3))
        self.calls = nnx.Variable(0)

    def __call__(self, x, scale=1):
        self.calls.set_value(self.calls.get_value() + 1)
        self.total[...] += x.sum(0) * scale
        return x * self.weight[...] + self.total[...]

    def twice(self, x):
        return self(self(x))

    @nnx.jit
    def jitted(self, x):
        return self(x)


class Custom(nnx.Module):
    """A module with these attributes, whose call is `function(self, x)`."""

    def __init__(self, function, **attributes):
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def __call__(self, x):
        return self.function(self, x)


def compiled(module):
    """Return the module's call as one program, which takes less time than one for each op."""
    return functools.partial(nnx.jit(lambda model, x: model(x)), module)


def arrays_of(module):
    leaves = jax.tree.leaves(nnx.state(module))
    is_key = lambda x: jax.dtypes.issubdtype(jnp.result_type(x), jax.dtypes.prng_key)
    return [np.array(jax.random.key_data(x) if is_key(x) else x) for x in leaves]


def states_after_comparing(module, batches=BATCHES, signature=(ROWS,), function=None, oracle=None):
    """Compare the file with Flax over several calls, and return the names of its states.

    The module is called only after the conversion, which must have left it as it was.
    """
    function = function or module
    before = arrays_of(module)
    session = checked_session(converted(read_jax_function(function, signature)))
    assert_same(arrays_of(module), before, 0)
    (name,) = (each.name for each in session.get_inputs())
    names = [each.name.removesuffix("_next") for each in session.get_outputs()[1:]]
    state = {}
    for x in batches:
        y, *after = session.run(None, {name: x, **state})
        state = dict(zip(names, after))
        assert_same([y], [np.asarray((oracle or function)(x))], 1e-5)
    return names


WAYS_TO_PASS = {
    "module": lambda module: module,
    "method": lambda module: module.twice,
    "jitted_method": lambda module: module.jitted,
    "partial_of_module": lambda module: functools.partial(module, scale=2),
    "keyword": lambda module: functools.partial(lambda x, model: -model(x), model=module),
    "remat": lambda module: functools.partial(nnx.remat(lambda model, x: model(x)), module),
    "cond": lambda module: functools.partial(
        lambda model, x: nnx.cond(x.sum() > 1, lambda m, x: m(x), lambda m, x: -x, model, x), module
    ),
    "while": lambda module: functools.partial(
        lambda model, x: nnx.while_loop(
            lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1], c[1](c[2])), (0, model, x)
        )[2],
        module,
    ),
}


@pytest.mark.parametrize("way", WAYS_TO_PASS)
def test_only_a_written_variable_that_matters_is_state(way):
    module = Total()
    assert states_after_comparing(module, function=WAYS_TO_PASS[way](module)) == ["total"]


def test_a_jitted_module_and_a_module_in_the_signature():
    module = Total()
    assert states_after_comparing(module, function=nnx.jit(module), oracle=module) == ["total"]
    step = nnx.jit(lambda model, x: model(x))
    assert states_after_comparing(module, BATCHES, [module, ROWS], step, oracle=module) == ["total"]


def test_a_decode_cache():
    weights = lambda _, shape, dtype: jnp.asarray(noise(*shape))
    attention = nnx.MultiHeadAttention(2, 4, decode=True, kernel_init=weights, rngs=nnx.Rngs(0))
    attention.init_cache((2, 3, 4))
    module, tokens = nnx.Sequential(attention), list(noise(3, 2, 1, 4))
    with pytest.raises(ModelError, match="the batch size of init_cache"):
        read_jax_function(module, [jax.ShapeDtypeStruct((None, 1, 4), np.float32)])
    names = states_after_comparing(module, tokens, tokens[:1], oracle=compiled(module))
    assert names == [f"layers/0/{name}" for name in ("cache_index", "cached_key", "cached_value")]


def test_batch_statistics_are_state_only_if_an_output_reads_them():
    norm = nnx.BatchNorm(3, momentum=0.5, rngs=nnx.Rngs(0))
    both = lambda norm, x: norm(x) + norm(x, use_running_average=True)
    assert states_after_comparing(norm, BATCHES[:2], function=functools.partial(both, norm)) == [
        "mean",
        "var",
    ]
    assert states_after_comparing(norm, BATCHES[:2]) == []


def test_random_streams_draw_the_numbers_of_flax():
    dropout, ones = nnx.Dropout(0.5, rngs=nnx.Rngs(0)), [np.ones((4, 3), np.float32)] * 3
    assert states_after_comparing(dropout, ones) == ["rngs/count"]

    def draw(self, x):
        self.key[...], key = jax.random.split(self.key[...])
        return x + jax.random.uniform(key, (3,))

    assert states_after_comparing(Custom(draw, key=nnx.Variable(jax.random.key(1))), ones) == ["key"]


def test_weights_that_a_scan_passes_through_stay_weights():
    layers = nnx.vmap(lambda _: Total())(jnp.arange(2))
    scan = nnx.scan(
        lambda layer, x: nnx.jit(Total.__call__)(layer, x), in_axes=(0, nnx.Carry), out_axes=nnx.Carry
    )
    assert states_after_comparing(layers, function=functools.partial(scan, layers)) == ["total"]


def test_variables_that_swap_their_values_are_both_state():
    def swap(self, x):
        self.a[...], self.b[...] = self.b[...], self.a[...]
        return x * self.a[...]

    module = Custom(nnx.jit(swap), a=nnx.Variable(jnp.ones(3)), b=nnx.Variable(jnp.zeros(3)))
    assert states_after_comparing(module) == ["a", "b"]


@pytest.mark.parametrize("kind", ["ref", "hijax"])
def test_variables_that_are_references(kind):
    module, twin = Total(), Total()
    module.total = nnx.Variable(jnp.ones(3), **{kind: True})
    assert states_after_comparing(twin, function=module, oracle=twin) == ["total"]
    assert module.total[...].tolist() == [1, 1, 1]


def test_plain_arrays_as_attributes():
    def count(self, x):
        self.count += 1  # in place
        self.last = self.last + x.sum(0)
        return (x * self.count + self.last)[:, self.mask]

    module = Custom(count, count=np.ones(3, np.float32), last=jnp.ones(3), mask=np.array([True, False, True]))
    assert states_after_comparing(module) == ["count", "last"]


def test_a_cache_that_grows_from_nothing():
    def attend(self, x):
        self.keys.set_value(jnp.concatenate([self.keys[...], x]))
        self.values.set_value(jnp.concatenate([self.values[...], -x]))
        return x @ self.keys[...].T @ self.values[...]

    module = Custom(attend, keys=nnx.Cache(jnp.zeros((0, 3))), values=nnx.Cache(jnp.zeros((0, 3))))
    assert states_after_comparing(module) == ["keys", "values"]


@pytest.mark.filterwarnings("ignore:.*sow")
def test_what_sow_records_is_no_state():
    module = Custom(lambda self, x: self.sow(nnx.Intermediate, "seen", x) and -x)
    assert states_after_comparing(module) == []
    assert states_after_comparing(module) == []  # now with the records of those calls
    assert len(module.seen.get_value()) == 2 * len(BATCHES)


REFUSED = {
    "from int32\\[\\] to float32\\[\\]": lambda self, x: self.number.set_value(x.sum()),
    "from float32\\[1, 3\\] to float32\\[batch, 3\\]": lambda self, x: self.row.set_value(self.row[...] + x),
    "creates the variable 'new'": lambda self, x: setattr(self, "new", nnx.Cache(x)),
    "no variable": lambda self, x: setattr(self, "steps", self.steps + 1),
    "keep that value in an nnx.Variable": lambda self, x: self.log.append(1),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_a_file_cannot_remember_is_refused(reason):
    variables = {"number": nnx.Variable(0), "row": nnx.Variable(jnp.ones((1, 3)))}
    module = Custom(lambda self, x: REFUSED[reason](self, x) or x, steps=0, log=[], **variables)
    with pytest.raises(UnsupportedError, match=reason):
        read_jax_function(module, [ROWS])
    assert (module.steps, module.log, hasattr(module, "new")) == (0, [], False)


def test_a_function_that_closes_over_a_module_may_only_read_it():
    module = Total()
    for function in (lambda x: module(x), lambda x: module.jitted(x)):
        with pytest.raises(ModelError, match=r"closes over.*functools.partial\(function, module\)"):
            read_jax_function(function, [ROWS])
    assert states_after_comparing(module, function=lambda x: x * module.weight[...]) == []


def test_state_is_renamed_and_verified_over_several_calls(tmp_path):
    path = tmp_path / "total.onnx"
    report = flow2onnx.export(Total().twice, path, input_signature=[BATCHES[0]], rename_inputs={"total": "h"})
    assert report.verification.status == "verified"
    assert [each.name for each in onnx.load(path).graph.output] == ["output_0", "h_next"]


def test_a_state_in_bfloat16_has_a_reference_in_float32():
    def add(self, x):
        self.total[...] += x.astype(jnp.bfloat16) * x.astype(jnp.bfloat16)
        return self.total[...]

    x = np.full(3, 0.5, np.float32)
    source = read_jax_function(Custom(add, total=nnx.Cache(jnp.full(3, 256, jnp.bfloat16))), [x])
    with ExitStack() as stack:
        outputs = start_unrounded(describe_source(source), source, stack).run({"x": x})
    assert outputs["total_next"].tolist() == [256.75] * 3  # after three calls; bfloat16 stays at 256
