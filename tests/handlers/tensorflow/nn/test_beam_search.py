import numpy as np
import tensorflow as tf

from oracle import Row, noise, table


def search(width, paths=1, merges=False):
    return lambda logits, lengths: tf.raw_ops.CTCBeamSearchDecoder(
        inputs=logits, sequence_length=lengths, beam_width=width, top_paths=paths, merge_repeated=merges
    )


# So many rows hold every kind of step, such as a prefix that leaves the beam before it is grown.
MANY = [noise(12, 40, 4) * 2, np.arange(40, dtype=np.int32) % 11 + 2]
ROWS = [
    Row("narrow", search(3, 3), *MANY, more=[[noise(9, 30, 12), [9] * 30]]),
    Row("merged", search(5, 2, merges=True), *MANY),
    Row("greedy", search(1), *MANY, more=[[noise(3, 2, 2), [0, 3]]]),
    Row("wider_than_the_prefixes", search(100, 2), noise(6, 2, 3) * 3, [6, 1]),
]
test_rows = table(ROWS)
