"""Reading a model into the source graph of `source.py`: one package per format, listed in `formats.py`.

It imports `files`, `options` and `errors`. Only Keras and models in memory need TensorFlow.
"""
