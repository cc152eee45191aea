"""What a release needs to know of finished .tflite files. Nothing here reads an artifact.

operations  what the pipeline calls
subject     one model: what its file declares, and its runs in the interpreter
inputs      the samples to run it on
changes     the comparison of two models, for `compare` and for the gate
gate        the budgets
"""
