"""The sweep over KerasHub's models. `__main__.py` is its command.

`catalog.py` lists the classes. For each, `trial.py` builds a tiny model by `recipes/` and `weights.py`,
converts it, and compares the file with it on the inputs of `feeds.py`. `table.py` sums up the results.
"""
