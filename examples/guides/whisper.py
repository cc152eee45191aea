"""Whisper's encoder and decoder as two signatures of one .tflite, which transcribes English. Run it in an empty folder.

python whisper.py SPEECH.wav        16-bit, mono, at 16 kHz, and up to 30 seconds
"""

import json
import subprocess
import sys
import wave
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file
from stepping import Stepper
from tokenizers import Tokenizer

SAMPLES, CONTEXT = 30 * 16_000, 128
files = ["*config.json", "tokenizer.json", "model.safetensors"]
folder = Path(snapshot_download("openai/whisper-tiny", allow_patterns=files))
config, params = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
HEADS, LAYERS = config["decoder_attention_heads"], config["decoder_layers"]


def log_mel(sound):
    """[80, 3000], with Slaney's filters: linear up to 1 kHz, and logarithmic from there."""
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(sound, 200, "reflect"), 400)[::160][:-1]
    power = np.abs(np.fft.rfft(frames * np.hanning(401)[:-1])) ** 2
    mels = np.linspace(0, 15 + 27 * np.log(8) / np.log(6.4), config["num_mel_bins"] + 2)[:, None]
    edges, hertz = np.where(mels < 15, mels * 200 / 3, 1000 * 6.4 ** ((mels - 15) / 27)), np.linspace(0, 8000, 201)
    low, middle, high = edges[:-2], edges[1:-1], edges[2:]
    filters = np.minimum((hertz - low) / (middle - low), (high - hertz) / (high - middle)).clip(0) * 2 / (high - low)
    levels = np.log10((filters @ power.T).clip(1e-10))
    return np.float32(levels.clip(levels.max() - 8) + 4) / 4


def dense(params, name, x):
    return x @ params[f"{name}.weight"].T + params.get(f"{name}.bias", 0)


def normed(params, name, x):
    return jax.nn.standardize(x, epsilon=1e-5) * params[f"{name}.weight"] + params[f"{name}.bias"]


def heads(params, name, x):
    return dense(params, name, x).reshape(x.shape[0], HEADS, -1).swapaxes(0, 1)


def attended(params, name, x, keys, values, visible=True):
    scores = heads(params, f"{name}.q_proj", x) @ keys.mT / keys.shape[-1] ** 0.5
    mixed = jax.nn.softmax(jnp.where(visible, scores, -1e30)) @ values
    return dense(params, f"{name}.out_proj", mixed.swapaxes(0, 1).reshape(x.shape))


def fed_forward(params, layer, x):
    hidden = dense(params, f"{layer}.fc1", normed(params, f"{layer}.final_layer_norm", x))
    return dense(params, f"{layer}.fc2", jax.nn.gelu(hidden, approximate=False))


def encode(params, mel):
    """The keys and values that each layer of the decoder attends to."""
    x = mel[None]
    for name, stride in (("model.encoder.conv1", 1), ("model.encoder.conv2", 2)):
        x = jax.lax.conv_general_dilated(x, params[f"{name}.weight"], [stride], [(1, 1)])
        x = jax.nn.gelu(x + params[f"{name}.bias"][:, None], approximate=False)
    x = x[0].T + params["model.encoder.embed_positions.weight"]
    for layer in (f"model.encoder.layers.{i}" for i in range(config["encoder_layers"])):
        h = normed(params, f"{layer}.self_attn_layer_norm", x)
        x += attended(params, f"{layer}.self_attn", h, *(heads(params, f"{layer}.self_attn.{p}_proj", h) for p in "kv"))
        x += fed_forward(params, layer, x)
    x = normed(params, "model.encoder.layer_norm", x)
    projections = {f"{p}{i}": f"model.decoder.layers.{i}.encoder_attn.{p}_proj" for p in "kv" for i in range(LAYERS)}
    return {"audio": {key: heads(params, name, x) for key, name in projections.items()}}


def decode(params, tokens, positions, cache, audio):
    table, cache = params["model.decoder.embed_tokens.weight"], dict(cache)
    x = table[tokens[0]] + params["model.decoder.embed_positions.weight"][positions]
    visible = jnp.arange(CONTEXT) <= positions[:, None]
    for i in range(LAYERS):
        layer = f"model.decoder.layers.{i}"
        h = normed(params, f"{layer}.self_attn_layer_norm", x)
        for p in "kv":
            rows = heads(params, f"{layer}.self_attn.{p}_proj", h)
            cache[f"{p}{i}"] = jax.lax.dynamic_update_slice(cache[f"{p}{i}"], rows, (0, positions[0], 0))
        x += attended(params, f"{layer}.self_attn", h, cache[f"k{i}"], cache[f"v{i}"], visible)
        h = normed(params, f"{layer}.encoder_attn_layer_norm", x)
        x += attended(params, f"{layer}.encoder_attn", h, audio[f"k{i}"], audio[f"v{i}"])
        x += fed_forward(params, layer, x)
    return {"logits": normed(params, "model.decoder.layer_norm", x[-1:]) @ table.T, "cache": cache}


# 1. Export both. The encoder's results have the names of the decoder's inputs, so they can share buffers.
with wave.open(sys.argv[1]) as file:
    if file.getparams()[:3] != (1, 2, 16_000):
        sys.exit("The sound must be 16-bit, mono, at 16 kHz.")
    sound = np.frombuffer(file.readframes(SAMPLES), "<i2") / 32768
mel = log_mel(np.pad(sound, (0, SAMPLES - len(sound))))
(t,), spec = jax.export.symbolic_shape("t", constraints=[f"t <= {CONTEXT}"]), jax.ShapeDtypeStruct
audio = jax.eval_shape(encode, params, mel)["audio"]
cache = dict.fromkeys(audio, spec((HEADS, CONTEXT, config["d_model"] // HEADS), np.float32))
for function, specs in ((encode, [mel]), (decode, [spec((1, t), np.int32), spec((t,), np.int32), cache, audio])):
    Path(f"{function.__name__}.jaxexport").write_bytes(jax.export.export(jax.jit(function))(params, *specs).serialize())

# 2. Convert them together. Each file gives a signature its name.
command = ["jax2tflite", "convert", "encode.jaxexport", "decode.jaxexport", "--weights", folder, "--backend", "direct"]
subprocess.run([*command, "-o", "whisper.tflite"], check=True)

# 3. Encode once, and generate.
tokenizer, model = Tokenizer.from_file(str(folder / "tokenizer.json")), Stepper("whisper.tflite")
prompt = [tokenizer.token_to_id(f"<|{x}|>") for x in ("startoftranscript", "en", "transcribe", "notimestamps")]
model.call("encode", mel=mel)
tokens = model.generate(prompt, CONTEXT - len(prompt), stop=config["eos_token_id"], signature="decode")
print("text:", tokenizer.decode(tokens).strip())
