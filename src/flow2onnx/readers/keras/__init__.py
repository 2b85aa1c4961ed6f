"""The reader of Keras files.

A Keras file holds no graph. It holds a *config*, which lists the layers with their settings and connections
as JSON, and the weights in HDF5. Only the code of Keras knows what a layer computes. So Keras itself builds
the model, which is then traced to a TensorFlow graph like any model in memory (`readers/in_memory.py`). A
config can make Keras run any code, so it is checked first.

`reader.py` runs the modules in this order:

    containers             reads the config from the file, and checks the weights
    user_code              collects the custom layers and functions that the user's plug-ins define
    hub_classes            adds KerasHub's classes to them, if the file names any
    config, connections    check the config, and let Keras load the model
    hub_models             traces a model of KerasHub, and collects its tokenizer's files
"""
