"""A TensorFlow session, as in TF Serving, as a runtime of the parity check."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from jax2tflite.emitter.frontend.entry import Entry
from jax2tflite.emitter.ir import Array
from jax2tflite.emitter.parity.session import Session
from jax2tflite.emitter.runtimes import RunFailed


class InTensorFlow:
    """Runs in this process: a child of a confined job may not read its own /proc/self, and TensorFlow then aborts."""

    name, description = "tensorflow", f"TensorFlow {tf.__version__}"
    is_decisive, keeps_infinity, most_samples = True, True, None

    def __init__(self, parity: Session, graph: Any = None, signatures: Mapping[str, Any] = {}) -> None:
        """Takes a GraphDef and its SignatureDefs by name, or starts with an empty graph."""
        self.session, self.signatures = tf.compat.v1.Session(graph=tf.Graph()), signatures
        self._seconds = parity.limits.run_seconds
        parity.callback(self.session.close)
        if graph is not None:
            with self.session.graph.as_default():
                tf.import_graph_def(graph, name="")

    def run(self, entry: Entry, inputs: Mapping[str, Array]) -> dict[str, Array]:
        signature = self.signatures[entry.name]
        feeds = {signature.inputs[name].name: x for name, x in inputs.items()}
        fetches = {name: x.name for name, x in signature.outputs.items()}
        options = tf.compat.v1.RunOptions(timeout_in_ms=int(1000 * self._seconds))
        try:
            return {name: np.asarray(x) for name, x in self.session.run(fetches, feeds, options).items()}
        except tf.errors.DeadlineExceededError:
            raise RunFailed.hang(self._seconds) from None
        except tf.errors.OpError as error:
            cause = error.__context__ if isinstance(error.__context__, tf.errors.OpError) else error
            raise RunFailed.error(cause.message) from None
