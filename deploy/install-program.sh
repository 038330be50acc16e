#!/bin/sh
# install-program.sh FOLDER: puts spectune and its locked libraries in a virtual environment there.
# PYTHON names the interpreter. SPECTUNE_BACKEND and CMAKE_ARGS work as they do for `make`.
set -eu
umask 022

prefix=${1:?Name the folder to install into, such as /opt/spectune.}
checkout=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python3}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

"$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
  { echo "spectune needs Python 3.11 or newer: name one in PYTHON." >&2; exit 1; }
"$python" -m venv "$prefix"
"$prefix/bin/python" "$checkout/scripts/install_llama.py" "$checkout/requirements.lock"

pip() { "$prefix/bin/python" -m pip --quiet --disable-pip-version-check "$@"; }

# The lock also lists the test tools. From the checked downloads, pip takes only what spectune needs.
sed '/^llama-cpp-python==/,/[^\\]$/d' "$checkout/requirements.lock" >"$scratch/lock.txt"
pip download --require-hashes --no-deps -r "$scratch/lock.txt" --dest "$scratch/wheels"

# A build leaves files beside its source, and root's would be in the way in the checkout.
mkdir "$scratch/source"
(cd "$checkout" && cp -R bandit native runtime tuner pyproject.toml setup.py requirements.lock \
  LICENSE README.md "$scratch/source")
pip install --no-index --find-links "$scratch/wheels" --upgrade --upgrade-strategy eager "$scratch/source"
