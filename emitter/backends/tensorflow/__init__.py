"""The tf back end, with all that works around the TFLite converter. `workarounds` alone does not load TensorFlow."""
