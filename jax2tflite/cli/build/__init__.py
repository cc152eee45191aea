"""`jax2tflite build`: makes each variant of a project file that is out of date, and writes one summary.

plans   a variant's task and outputs on this machine
state   what the last build made, and from what
runner  the command itself
"""
