"""The ops of the graph: each one's operands, attributes, type rule and, where it can be folded, meaning in NumPy.

Here every op takes any type and rank, and NaN propagates. The passes narrow that to what TFLite's kernels do.
A docstring's "requires" marks a precondition, which the caller must guarantee.
"""

from jax2tflite.emitter.ir.ops.control import *
from jax2tflite.emitter.ir.ops.elementwise import *
from jax2tflite.emitter.ir.ops.layers import *
from jax2tflite.emitter.ir.ops.leaves import *
from jax2tflite.emitter.ir.ops.movement import *
from jax2tflite.emitter.ir.ops.reduction import *
