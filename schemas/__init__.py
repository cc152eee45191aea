"""Everything that crosses a boundary: options, reports, jobs and problems."""

from importlib.metadata import version

from jax2tflite.schemas.devices import (
    Accuracy,
    Candidate,
    ChannelLoss,
    FloatWeights,
    Gpu,
    LayerLoss,
    Microcontroller,
    Npu,
    Quantization,
    Remedy,
)
from jax2tflite.schemas.inspection import Inspection, Tensor
from jax2tflite.schemas.language import Language
from jax2tflite.schemas.limits import Limits
from jax2tflite.schemas.options import PROVENANCE_ENTRY, Options, Precision
from jax2tflite.schemas.problem import (
    InvalidArtifact,
    InvalidModel,
    InvalidOption,
    InvalidSamples,
    InvalidTokenizer,
    InvalidWeights,
    LimitExceeded,
    Obstacle,
    Source,
    Unsupported,
    listed,
)
from jax2tflite.schemas.release import ModelFacts
from jax2tflite.schemas.report import (
    Cause,
    Check,
    Comparison,
    Condition,
    Costs,
    Culprit,
    Deployment,
    Element,
    Finding,
    LineCost,
    Origin,
    Report,
    Step,
    Timing,
)

VERSION = version("jax2tflite")
