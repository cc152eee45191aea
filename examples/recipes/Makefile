# Builds the models of the jax2tflite.toml beside this file. jax2tflite itself skips those that are up to date.
# With JAX2TFLITE_SERVER set a service does the work, and otherwise this machine.
JAX2TFLITE ?= jax2tflite

models:
	$(JAX2TFLITE) build $(OPTIONS)

.PHONY: models
