# Every NAME.jaxexport here becomes NAME.tflite, checked against JAX on NAME.samples.npz if there is one.
# With JAX2TFLITE_SERVER set a service does the work, and otherwise this machine.

JAX2TFLITE ?= jax2tflite
OPTIONS ?=

all: $(patsubst %.jaxexport,%.tflite,$(wildcard *.jaxexport))

.SECONDEXPANSION:
%.tflite: %.jaxexport $$(wildcard $$*.samples.npz)
	$(JAX2TFLITE) convert $< $(addprefix --samples ,$(filter %.npz,$^)) -o $@ --report $*.report.json $(OPTIONS)

.PHONY: all
