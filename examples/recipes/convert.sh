#!/bin/sh
# convert.sh ARTIFACT MODEL [QUERY] [--weights FILE]... [--samples FILE]... [--baseline FILE]
# Converts with nothing installed but curl, 7.76 or later. MODEL is replaced only by a whole model that passed.
# For NAME.jaxexport, the defaults are NAME.weights.* and NAME.samples.* beside it, or else weights.* and samples.*.
# `--weights none` sends none.
set -eu

fail() {
  printf 'convert.sh: %s\n' "$1" >&2
  exit 1
}

# Adds a file to the form. The form is a configuration for curl, and both levels have their own quoting.
send() {
  [ -f "$2" ] || fail "$2 is not a file. Send a folder of weights as a zip."
  [ ! "$2" -ef "$model" ] || fail "$model is one of the inputs. Name another file to write."
  form=$(printf '%s\nform = "%s=@\\"%s\\""' "$form" "$1" "$(printf %s "$2" | sed 's/[\\"]/\\\\\\&/g')")
  sent="$sent $1"
}

has() {
  case $sent in *"$1"*) ;; *) return 1 ;; esac
}

[ $# -ge 2 ] || fail 'Usage: convert.sh ARTIFACT MODEL [QUERY] [--weights FILE]... [--samples FILE]... [--baseline FILE]'
artifact=$1 model=$2 folder=$(dirname -- "$1") query='' form='' sent=''
shift 2
[ ! -L "$model" ] || model=$(readlink -f -- "$model")
[ ! -d "$model" ] || fail "$model is a folder. Name the file to write."
send artifact "$artifact"
while [ $# -gt 0 ]; do
  case $1 in
    --weights | --samples | --baseline)
      [ $# -ge 2 ] || fail "$1 takes a file."
      if [ "$2" = none ]; then sent="$sent $1"; else send "${1#--}" "$2"; fi
      shift
      ;;
    *=* | '') query=${query:+$query&}$1 ;;
    *) fail "$1 is neither a query nor a flag. Put --weights, --samples or --baseline before a file." ;;
  esac
  shift
done

# send_found PART SUFFIXES FILE... sends those of the files that exist, unless the part has some already.
send_found() {
  part=$1 suffixes=$2
  shift 2
  has "$part" || for file; do
    if [ -d "$file" ] || { [ -e "$file" ] && printf %s "$file" | grep -qiE "\.($suffixes)\$"; }; then send "$part" "$file"; fi
  done
}
name=${artifact%.*} formats='safetensors|msgpack|npz|zip'
send_found weights "$formats" "$name.weights" "$name".weights[.-]* "$name.safetensors" "$name.msgpack"
send_found weights "$formats" "$folder"/weights.*
send_found samples 'npz|npy' "$name".samples.*
send_found samples 'npz|npy' "$folder"/samples.*

# Without its checkpoint a model would pass, with its weights as inputs.
if ! has weights; then
  found=$( (cd -- "$folder" && find -L . -maxdepth 4 ! -path '*/.*' \( -name _METADATA -o ! -path './*/*' \)) |
    grep -iE '\.(safetensors|msgpack|npz|pth?|ckpt|eqx|h5)$|(weights|params|model|checkpoint|ckpt)\.(zip|pkl|bin)$|/(_METADATA|checkpoint_[0-9]+)$' |
    grep -viE '(samples|inputs)\.npz$' | while IFS= read -r file; do
      file=${file#./}
      # It is neither sent as samples, nor named after another artifact.
      case $form in (*[/\"]"$file"\\*) continue ;; esac
      [ -e "$folder/${file%%.*}.jaxexport" ] && [ ! "$folder/${file%%.*}.jaxexport" -ef "$artifact" ] || printf ' %s' "$file"
    done)
  [ -z "$found" ] || fail "These files beside $artifact may be its weights:$found. Give --weights FILE, or --weights none."
fi

partial=$model.partial.$$
trap 'rm -f -- "$partial"' EXIT
trap 'exit 1' HUP INT TERM

# The token goes through a pipe, to keep it out of the process list.
token=$(printf %s "${JAX2TFLITE_TOKEN:-}" | sed 's/[\\"]/\\&/g')
if printf 'header = "Authorization: Bearer %s"%s\n' "$token" "$form" | curl --silent --show-error --fail-with-body \
  --globoff --header 'Accept: text/plain, */*' --config - --retry 8 --retry-connrefused --output "$partial" "$JAX2TFLITE_SERVER/v1/convert?$query"; then
  [ ! -e "$model" ] || chmod "$(stat -c %a -- "$model" 2>/dev/null || stat -f %Lp -- "$model")" "$partial"
  mv -f -- "$partial" "$model"
else
  [ $? -ne 22 ] || fail "$(head -n 40 -- "$partial")" # An HTTP error, whose body names the cause.
  exit 1
fi
