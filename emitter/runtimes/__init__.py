"""What runs a model. Each interpreter has its own process, so that a crash or a hang can be reported."""

from jax2tflite.emitter.runtimes.arm import ARM
from jax2tflite.emitter.runtimes.binding import Binding, bind
from jax2tflite.emitter.runtimes.compiled import Compiled
from jax2tflite.emitter.runtimes.interpreter import OLD_RUNTIME, Interpreter, Worker
from jax2tflite.emitter.runtimes.runtime import RunFailed, Runtime, RuntimeMissing, StatefulRuntime
