"""The ops of `tf.nn`: convolutions, pools, normalization, activations and losses."""
