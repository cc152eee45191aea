"""From a published model's name to a conversation in LiteRT-LM. It needs the extra `keras-hub`.

KERAS_BACKEND=jax python chat_preset.py [hf://ORG/NAME]
"""

import sys

import keras_hub
import litert_lm

import jax2tflite

name = sys.argv[1] if sys.argv[1:] else "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
model = keras_hub.models.CausalLM.from_preset(name, dtype="bfloat16")
bundle = jax2tflite.convert(model, format="litertlm", tokenizer=name, quantize="int8_weights")
bundle.save("chat.litertlm")
print(bundle.report.summary, *bundle.report.notes, sep="\n")
with litert_lm.Engine("chat.litertlm") as engine, engine.create_conversation(max_output_tokens=32) as talk:
    print("answer:", talk.send_message("What is the capital of France?")["content"][0]["text"])
