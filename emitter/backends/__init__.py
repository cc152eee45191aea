"""The two ways from a finished program to a .tflite. Neither knows anything about StableHLO."""
