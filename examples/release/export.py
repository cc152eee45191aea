"""Exports DistilBERT's sentiment classifier, with its published weights and some samples, into this folder.

python export.py [NAME or FOLDER]
"""

import json
import shutil
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file
from tokenizers import BertWordPieceTokenizer

LENGTH = 32
OPINIONS = ["a delight", "a waste of two hours", "moving and very funny", "dull, loud and far too long"]
SUBJECTS = ["The film is", "I found her new book", "Critics call the play", "Honestly, last night was"]

name = sys.argv[1] if sys.argv[1:] else "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
files = ["config.json", "vocab.txt", "model.safetensors"]
folder = Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=files))
config = json.loads((folder / "config.json").read_text())


def classify(params, input_ids, attention_mask):
    def dense(name, x):
        return x @ params[f"{name}.weight"].T + params[f"{name}.bias"]

    def normed(name, x):
        return jax.nn.standardize(x, epsilon=1e-12) * params[f"{name}.weight"] + params[f"{name}.bias"]

    words, places = (params[f"distilbert.embeddings.{each}_embeddings.weight"] for each in ("word", "position"))
    x = normed("distilbert.embeddings.LayerNorm", words[input_ids] + places[:LENGTH])
    for i in range(config["n_layers"]):
        layer, heads = f"distilbert.transformer.layer.{i}", (*x.shape[:2], config["n_heads"], -1)
        q, k, v = (dense(f"{layer}.attention.{each}_lin", x).reshape(heads) for each in "qkv")
        mixed = jax.nn.dot_product_attention(q, k, v, mask=attention_mask[:, None, None, :] > 0).reshape(x.shape)
        x = normed(f"{layer}.sa_layer_norm", x + dense(f"{layer}.attention.out_lin", mixed))
        hidden = jax.nn.gelu(dense(f"{layer}.ffn.lin1", x), approximate=False)
        x = normed(f"{layer}.output_layer_norm", x + dense(f"{layer}.ffn.lin2", hidden))
    return {"logits": dense("classifier", jax.nn.relu(dense("pre_classifier", x[:, 0])))}


# The artifact takes the weights as an argument, so that retraining changes only the checkpoint.
shutil.copyfile(folder / "model.safetensors", "weights.safetensors")
tokens = jax.ShapeDtypeStruct((1, LENGTH), jnp.int32)
exported = jax.export.export(jax.jit(classify))(load_file("weights.safetensors"), tokens, tokens)
Path("sentiment.jaxexport").write_bytes(exported.serialize())

# Each row is one sample, and the arrays are in the order of the inputs.
tokenizer = BertWordPieceTokenizer(str(folder / "vocab.txt"))
tokenizer.enable_padding(length=LENGTH)
rows = tokenizer.encode_batch([f"{subject} {opinion}." for subject in SUBJECTS for opinion in OPINIONS])
np.savez("samples.npz", np.int32([row.ids for row in rows]), np.int32([row.attention_mask for row in rows]))
