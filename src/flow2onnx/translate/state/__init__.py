"""State: each variable that a call writes becomes an input NAME and an output NAME_next.

`dataflow` rewrites the source graph so that no op has an effect, with the help of `writes`. After
translation, `interface` keeps only the variables that really change and that an output depends on.
"""
