"""The user's files.

roles        classifies a file as an artifact, samples or weights
folders      expands a path to the files that it stands for
project      reads a jax2tflite.toml
tasks        builds a task from those files
file_types   says what a file is that was sent as an artifact and is not one
arrays       reads and writes samples of arrays
texts        reads samples of text
checkpoints  reads weights
tokenizer    reads a Hugging Face tokenizer
names        reads the names of classes, and a vocabulary
digests      hashes files
archives     zips a folder
scratch      temporary folders
outputs      writes results atomically to the user's paths

`arrays`, `checkpoints` and `tokenizer` load large libraries, so the server does not import them.
"""
