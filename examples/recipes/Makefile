# Every NAME.jaxexport here becomes NAME.tflite, with the weights and the samples that are beside it.
# With JAX2TFLITE_SERVER set a service does the work, and otherwise this machine.

JAX2TFLITE ?= jax2tflite
OPTIONS ?=
# A model's own, or else whatever checkpoint this folder holds: jax2tflite picks it, or refuses if that is in doubt.
WEIGHTS ?= $(if $(call option,weights),,$(or $(call own_weights,$*),$(if $(other_checkpoints),.)))
SAMPLES ?= $(or $(wildcard $*.samples.[nN][pP][yzYZ] $*.samples.txt),$(wildcard samples.np[yz]))

names := $(basename $(wildcard *.jaxexport))
all: $(names:=.tflite)

formats := safetensors SAFETENSORS msgpack MSGPACK npz NPZ zip ZIP *.index.json
own_weights = $(wildcard $1.weights $(addprefix $1.weights.,$(formats)) $1.safetensors $1.msgpack)
checkpoints := $(shell find -L . -maxdepth 4 ! -path '*/.*' \( -name _METADATA -o ! -path './*/*' \) | \
  grep -iE '\.(safetensors|msgpack|npz|pth?|ckpt|eqx|h5)$$|(weights|params|model|checkpoint|ckpt)\.(zip|pkl|bin)$$|/(_METADATA|checkpoint_[0-9]+)$$' | \
  grep -viE '(samples|inputs)\.npz$$')
placed = $(SAMPLES) $(subst =, ,$(OPTIONS)) $(foreach x,$(names),$(if $(call own_weights,$x),$x.weights% $(call own_weights,$x)))
other_checkpoints = $(filter-out $(placed) $(addprefix ./,$(placed)),$(checkpoints))

files = $(strip $*.jaxexport $(addprefix --weights ,$(WEIGHTS)) $(addprefix --samples ,$(SAMPLES)))
command = $(JAX2TFLITE) convert $(files) -o $*.tflite --report $*.report.json $(OPTIONS)

# A model is out of date if its command or the files that it reads have changed. .NAME.made records both.
made = $(dir $*).$(notdir $*).made
quoted = '$(subst ','\'',$1)'
option = $(patsubst --$1=%,%,$(filter --$1=%,$(subst --$1 ,--$1=,$(strip $(OPTIONS)))))
inputs = $(wildcard $*.jaxexport $*.weights-* $(patsubst .,$(checkpoints:/_METADATA=) tokenizer*.json *.jinja,$(WEIGHTS) $(SAMPLES) \
  $(foreach x,weights samples tokenizer quantize-recipe,$(call option,$x))))
find_inputs = find -L $(foreach x,$(inputs),$(call quoted,$x)) -type f
record = { printf '%s\n' $(call quoted,$(command)) $(call quoted,$(JAX2TFLITE_BACKEND)); $(find_inputs) -exec ls -lLn {} + | sort; }
changed = $(shell $(record) | cmp -s - $(made) && $(find_inputs) -newer $(made) || echo yes)

.SECONDEXPANSION:
%.tflite: %.jaxexport $$(if $$(changed),FORCE)
	@rm -f $(made); $(record) > $(made).new
	$(command)
	@mv $(made).new $(made)

FORCE:
.PHONY: all FORCE
