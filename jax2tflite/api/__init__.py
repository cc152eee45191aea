"""The Python API. It turns objects into the files of a task, and the task's results back into objects.

operations    `convert`, `verify` and `inspect`
keywords      the options, typed as keyword arguments
sources       functions, modules and artifacts, as artifacts
tracing       the export of a function or a module
trees         pytrees, as a model's flat inputs and outputs
data          samples and weights, as files
snapshot      the Python state that a callable can reach
statefulness  refuses a callable that keeps state
tasks         one task, in a child process or on a server
model         a converted model, to call and to save
report        a report, to show
"""

from jax2tflite.api.model import Model
from jax2tflite.api.operations import convert, inspect, verify
from jax2tflite.api.report import ParityError, Report
from jax2tflite.schemas.problem import Refusal

__all__ = ["Model", "ParityError", "Refusal", "Report", "convert", "inspect", "verify"]
