"""The layers of Keras 2 and 3, as those write them, become the nodes that they are."""

import keras
import pytest
import tf_keras

from oracle import Fixed, Row, noise

ROWS_OF_8 = Fixed(noise(2, 5, 8), [None, None, 8])
IMAGE = Fixed(noise(2, 4, 6, 8), [None, None, None, 8])
VOLUME = Fixed(noise(2, 3, 4, 5, 2), [None, 3, 4, 5, 2])
NO_STATISTICS = {"ReduceMean": 0, "ReduceSum": 0, "Sqrt": 0}

LAYERS = {
    "layer norm": (lambda k: k.LayerNormalization(), ROWS_OF_8, 17, {"LayerNormalization": 1, "Reshape": 0}),
    "layer norm with a tiny epsilon": (
        lambda k: k.LayerNormalization(epsilon=1e-12),
        ROWS_OF_8,
        17,
        NO_STATISTICS,
    ),
    "layer norm of images": (lambda k: k.LayerNormalization(center=False), IMAGE, 17, NO_STATISTICS),
    "layer norm over two axes": (lambda k: k.LayerNormalization([3, 4]), VOLUME, 17, NO_STATISTICS),
    "group norm": (
        lambda k: k.GroupNormalization(2),
        Fixed(IMAGE.array),
        21,
        {"GroupNormalization": 1, "Mul": 0},
    ),
    "instance norm": (lambda k: k.GroupNormalization(-1), IMAGE, 11, NO_STATISTICS),
    "gelu": (lambda k: k.Activation("gelu"), ROWS_OF_8, 20, {"Gelu": 1, "Mul": 0}),
    "upsampling": (lambda k: k.UpSampling2D((2, 3)), IMAGE, 11, {"Resize": 1, "Tile": 0}),
    "upsampling of volumes": (lambda k: k.UpSampling3D(), VOLUME, 11, {"Resize": 1, "Split": 0}),
}


@pytest.mark.parametrize("library", [tf_keras, keras], ids=["keras2", "keras3"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_one_node(name, library, opsets):
    build, x, min_opset, counts = LAYERS[name]
    layer = build(library.layers)
    layer.build(tuple(x.shape))
    layer.set_weights([noise(*weight.shape, seed=seed) for seed, weight in enumerate(layer.weights)])
    row = Row(name, layer, x, min_opset=min_opset, counts=counts)
    for is_dynamic in (False, True):
        row.check(opsets, is_dynamic)
