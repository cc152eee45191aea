#!/bin/sh
# convert.sh ARTIFACT MODEL [QUERY]
# Converts with nothing installed but curl, 7.76 or later. MODEL is replaced only by a whole model that passed.
set -eu
partial=$2.partial
trap 'rm -f "$partial"' EXIT

# The token goes through a pipe, to keep it out of the process list.
if printf 'Authorization: Bearer %s' "${JAX2TFLITE_TOKEN:-}" | curl --silent --show-error --fail-with-body --header @- \
  --retry 8 --retry-connrefused --data-binary "@$1" --output "$partial" "$JAX2TFLITE_SERVER/v1/convert?${3:-}"; then
  mv "$partial" "$2"
else
  [ $? -ne 22 ] || cat "$partial" >&2 # An HTTP error, whose body names the cause.
  exit 1
fi
