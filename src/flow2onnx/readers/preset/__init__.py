"""The reader of presets: the folders that KerasHub loads a model from.

A preset is either KerasHub's *own*, as `save_to_preset` writes it, or *foreign*: a folder of Hugging Face's
transformers or of timm, whose weights KerasHub copies into its own model of that architecture. Either way
KerasHub builds the model, which is then traced like any of its models (`readers/keras/hub_models.py`).

`reader.py` runs the modules in this order:

    download     fetches the folder that `hf://OWNER/NAME` stands for
    folder       reads the configs, and checks the files of weights
    plain_json   lets KerasHub read configs in any of JSON's encodings
    loading      lets KerasHub build the task, or else the backbone
    unloaded     finds the weights that did not come from the files
"""
