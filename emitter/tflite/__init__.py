"""The file format: its kernels, and reading and writing a model."""

from jax2tflite.emitter.tflite.kernels import kernel_for
from jax2tflite.emitter.tflite.model_file import ModelFile
from jax2tflite.emitter.tflite.stored_model import StoredModel
from jax2tflite.emitter.tflite.tensors import (
    as_real,
    as_stored,
    is_quantized,
    is_resizable,
    scale_of,
    shape_of,
    size_of,
    sizes_of,
    text_of,
    type_code,
    type_of,
)
from jax2tflite.emitter.tflite.uses import Misfits, Operator, elements, new_operator, operators
