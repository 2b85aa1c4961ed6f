"""Lower precision within an error budget: float16, int8 and int4. See docs/precision.md.

    stage           verifies the float32 model, and hands it to one of the next two
    one_scheme      lowers it to one precision. `schemes` has the `Scheme` for each, which makes variants of
                    the model. `budget` and `search` find the fewest layers to keep in more bits
    needs           has the table of what each precision needs
    fastest         does that for each precision, and times the results
    judging, meter  measure a variant, or with `finished_file` a file that was written earlier
    ready_weights   holds the weights for all variants, outside memory if they are large
    measurement     defines the figure and its uncertainty
    masks, growth   read from the graph what no sample shows: which elements are no signal, and which tensors
                    can outgrow the samples
    common_rows     takes what the rows of an embedding have in common out of its blocks
    shared_weights  keeps a weight of several signatures in one form

Only `stage`, `judging`, `finished_file`, `plot` and the plain data of `evidence` are used from outside.
"""
