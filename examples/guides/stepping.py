"""Calls a step function's .tflite with each cache in one buffer, so that no call copies it."""

import numpy as np
from ai_edge_litert.compiled_model import CompiledModel, HardwareAccelerator, Options


class Stepper:
    """For signatures that take `tokens` [1, t] and `positions` [t], and give `logits` for the last token.

    An input and an output of one name share a buffer. So do an output and a later call's input.
    """

    def __init__(self, path):
        self.model = CompiledModel.from_file(str(path), options=Options(HardwareAccelerator.CPU))
        self.kept, self.position = {}, 0

    def call(self, signature, **arrays):
        """Runs a signature, and returns its output buffers by name."""
        model, inputs = self.model, {}
        for name, details in model.get_input_tensor_details(signature).items():
            if name in arrays:
                if tuple(details["shape"]) != arrays[name].shape:
                    model.resize_input_tensor_by_name(signature, name, arrays[name].shape)
                inputs[name] = model.create_input_buffer_by_name(signature, name)
                inputs[name].write(arrays[name])
            elif name not in self.kept:
                self.kept[name] = model.create_input_buffer_by_name(signature, name)
                self.kept[name].write(np.zeros(details["shape"], details["dtype"]))
        names = model.get_signature_list()[signature]
        for name in set(names["outputs"]) - set(self.kept):
            self.kept[name] = model.create_output_buffer_by_name(signature, name)
        outputs = {name: self.kept[name] for name in names["outputs"]}
        model.run_by_name(signature, {name: inputs.get(name) or self.kept[name] for name in names["inputs"]}, outputs)
        return outputs

    def read(self, signature, tokens):
        """Adds the tokens to what the cache holds, and returns the logits of the next."""
        positions = np.arange(self.position, self.position + len(tokens), dtype=np.int32)
        logits = self.call(signature, tokens=np.int32([tokens]), positions=positions)["logits"]
        self.position += len(tokens)
        return logits.read(logits.get_tensor_details()["shape"][-1], np.float32)

    def generate(self, prompt, most, stop=None, signature="serving_default"):
        """The likeliest tokens after the prompt. They stay in the cache, so another call goes on from them."""
        tokens, logits = [], self.read(signature, prompt)
        while len(tokens) < most and stop not in tokens[-1:]:
            tokens.append(int(logits.argmax()))
            logits = self.read(signature, tokens[-1:])
        return tokens
