import keras
import pytest

from flow2onnx.readers.preset.unloaded import unloaded_weights, watching_assignments


@pytest.mark.parametrize("is_copied", [True, False])
def test_a_head_that_was_copied_before_the_loading_counts_as_unloaded(is_copied):
    ids = keras.Input([None], dtype="int32")
    embedding = keras.layers.Embedding(7, 3, name="table")
    hidden = embedding(ids) * keras.ops.ones([3])
    model = keras.Model(ids, hidden @ keras.ops.transpose(embedding.embeddings) if is_copied else hidden)
    with watching_assignments() as assigned:
        model.set_weights([weight + 1 for weight in model.get_weights()])
    assert unloaded_weights(model, assigned, is_own_preset=True) == ["table/embeddings"] * is_copied
