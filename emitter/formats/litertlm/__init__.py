"""`format=litertlm`: from one step function to a chat model that LiteRT-LM runs.

`contract` finds the function's parts, `entries` derives the runtime's signatures, and `storage` lays out their cache.
`bundle` packs the model with its `tokenizer`. The quantizer learns from `text`, and `check` holds the model to the
`reference` on it.
"""
