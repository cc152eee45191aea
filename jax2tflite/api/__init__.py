"""The Python API. It turns objects into the files of a task, and the task's results back into objects.

operations    `convert`, `verify`, `inspect` and `compare`
keywords      the options, typed as keyword arguments
sources       functions, modules and artifacts, as artifacts
tracing       the export of a function or a module
statics       the arguments that are fixed when a function is traced
trees         pytrees, as a model's flat inputs and outputs
data          samples and weights, as files
snapshot      the Python state that a callable can reach
lifting       the arrays that a callable changes, as its arguments and results
statefulness  refuses a callable that keeps any other state
keras_models  a Keras model's input specs and names
causal_lms    a KerasHub language model, as a step function
tokenizers    a KerasHub tokenizer or a published one, as files
tasks         one task, in a child process or on a server
model         a converted model, to call and to save
report        a report or a comparison, to show
"""

from jax2tflite.api.model import Model
from jax2tflite.api.operations import compare, convert, inspect, verify
from jax2tflite.api.report import Comparison, GateError, ParityError, Report
from jax2tflite.schemas.problem import Refusal

__all__ = [
    "Comparison",
    "GateError",
    "Model",
    "ParityError",
    "Refusal",
    "Report",
    "compare",
    "convert",
    "inspect",
    "verify",
]
