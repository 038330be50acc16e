#!/usr/bin/env bash
# Builds llama.cpp for Vulkan, and runs the tests of correctness on Mesa's software device.
# That device has its own memory and returns before it has finished, as a GPU does. It is slow, and
# says nothing of speed. Any arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

command -v micromamba >/dev/null || {
  echo "This needs micromamba, which brings the shader compiler and the device." >&2
  exit 1
}
tools=${XDG_CACHE_HOME:-$HOME/.cache}/spectune
install() {
  local prefix=$tools/$1
  shift
  [ -d "$prefix" ] || micromamba create --yes --quiet --prefix "$prefix" --channel conda-forge "$@"
}
# Debian 12's headers are too old, and its device crashes. A later shaderc fails on one shader.
install vulkan-sdk shaderc=2025.4 libvulkan-headers libvulkan-loader spirv-headers
install lavapipe "mesa-lavapipe>=26"

VULKAN_SDK=$tools/vulkan-sdk SPECTUNE_BACKEND=vulkan make VENV=.venv-vulkan install

VK_ICD_FILENAMES=$(compgen -G "$tools/lavapipe/share/vulkan/icd.d/*.json")
export VK_ICD_FILENAMES
# The machine may have no Vulkan loader of its own.
export LD_LIBRARY_PATH=$tools/vulkan-sdk/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
# ggml passes over a device that calls itself a CPU, unless it is named.
export GGML_VK_VISIBLE_DEVICES=0
# ggml's products come out wrong on this device's emulated cooperative matrices.
export GGML_VK_DISABLE_COOPMAT=1
# Sums in half precision move a logit by up to 0.05, which parts the drafts that some tests compare.
export GGML_VK_DISABLE_F16=1
.venv-vulkan/bin/spectune doctor -ngl all
exec .venv-vulkan/bin/pytest -m "device and not heavy" "$@"
