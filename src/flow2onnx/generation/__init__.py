"""Text generation: from a language model's whole call to a *step*. See docs/text-generation.md.

The *whole call* takes the ids of whole texts, without padding, and gives the logits of each token. The step
takes some new tokens, a mask, their positions, and a cache with the keys and values of the earlier tokens. It
gives the logits of the new tokens, and the cache with them in it.

The step is derived from the graph, so no code here knows a family of models. That works since a transformer
computes each token by itself, with two exceptions. Attention looks at other tokens, and some tensors, such as
the angles of a rotary embedding, depend on a token's position. Only those two have to change.

    step         the optimizer's pass that makes the step
    token_flow   tells the tensors that depend on the tokens from those that depend only on their number
    by_length    computes tensors of the second kind for another length
    positions    turns them into tables, which `position_ids` index
    reach        reads from a layer's masks how far it looks back, and builds the step's mask
    last_tokens  leaves out the logits that generation never reads
    interface    the names and the shapes of the step's inputs and outputs

    decoding     runs a step through its cache, in any runtime
    check        compares that with the source
    quality      measures a lower precision through the cache
    continuation has the folder write a few tokens
    folder_check gives the verdict from these three, and from the tokenizer
    figures      what the report tells
    texts        the texts on which a lower precision is calibrated and measured
"""
