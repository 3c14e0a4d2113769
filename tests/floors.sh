#!/usr/bin/env bash
# Usage: tests/floors.sh [GROUP...]    The groups are below; by default, all of them. Torch's is several GB.
# Runs the tests that a group of packages affects, with the oldest versions that pyproject.toml allows.
# Each group gets a scratch environment on top of that of $PYTHON, by default the one from `make test`.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-$PWD/.venv/bin/python}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export PYTHONPATH=$PWD

floor() { grep -o "\"$1>=[0-9.]*" pyproject.toml | sed 's/"//; s/>=/==/' | sort -u; }

check() {  # packages, then pytest's arguments
  local pins environment=$work/$group
  pins=$(for package in $1; do floor "$package" || exit; done)
  echo "== $group:" $pins
  "$python" -m venv --without-pip "$environment"
  local site='import site; print(site.getsitepackages()[0])'
  "$python" -c "$site" >"$("$environment/bin/python" -c "$site")/base.pth"
  # With dimkrum's other requirements, so that a floor which rules one of them out fails here.
  "$python" -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' \
    >"$environment/required.txt"
  "$environment/bin/python" -m pip install --quiet --no-warn-conflicts -r "$environment/required.txt" $pins
  PATH=$environment/bin:$PATH python -m pytest -q "${@:2}"
}

file_tests=(tests/integrations/test_{*file*,model_folders,words,aggregate_command,system_errors}.py tests/stored)
server_tests=(tests/integrations/test_{layouts,metrics,runs,spotlight,suspects}.py)
[ $# -gt 0 ] || set -- core flower nvflare experiments pretrained torch
for group; do
  case $group in
    core) check "numpy typer rich filelock safetensors" "${file_tests[@]}" tests/rules tests/test_{docs,help,info}.py \
      tests/experiments/test_commands.py ;;
    flower) check flwr tests/integrations/test_flower*.py "${server_tests[@]}" -k "not nvflare" ;;
    nvflare) check nvflare tests/integrations/test_nvflare*.py "${server_tests[@]}" -k nvflare ;;
    experiments) check "pyarrow datasets matplotlib charset-normalizer" tests/experiments/test_{data,files,report}*.py ;;
    pretrained) check "transformers peft" tests/experiments/test_pretrained_models.py ;;
    torch) check torch "${file_tests[@]}" tests/{ops,rules,simulation,distributed} tests/test_{docs,info,streaming}.py ;;
    *) echo "There is no group '$group'." >&2 && exit 2 ;;
  esac
done
echo "All floors work."
