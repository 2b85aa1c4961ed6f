"""The ops of `tf.image`: resizing, sampling, colours and boxes."""
