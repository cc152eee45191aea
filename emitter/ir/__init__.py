"""The intermediate representation: values and their ops, the analyses, and the rewrite engine."""

from jax2tflite.emitter.ir import builder as b, dims, dtypes, ops, ranges
from jax2tflite.emitter.ir.analysis import Analysis
from jax2tflite.emitter.ir.builder import apply, constant
from jax2tflite.emitter.ir.dims import Dim, Shape
from jax2tflite.emitter.ir.dtypes import BOOL, F32, I32, I64, DType
from jax2tflite.emitter.ir.evaluation import evaluate
from jax2tflite.emitter.ir.facts import Facts
from jax2tflite.emitter.ir.program import Program, substitute, translate
from jax2tflite.emitter.ir.rewrite import Rules, Uses, fusion, rule
from jax2tflite.emitter.ir.simplify import workspace
from jax2tflite.emitter.ir.value import SMALL, Array, KeepsNan, Operand, Value, Values, reachable, walk, with_origin
