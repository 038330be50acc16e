#!/usr/bin/env bash
# Builds llama.cpp for Vulkan, and runs the tests of correctness on Mesa's software device.
# That device has its own memory and returns before it has finished, as a GPU does. It is slow, and
# says nothing of speed. Any arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

driver=$(compgen -G "/usr/share/vulkan/icd.d/lvp_icd*.json" | head -n 1) || {
  echo "Mesa's software device is missing. On Debian: mesa-vulkan-drivers and libvulkan-dev." >&2
  exit 1
}

# Debian 12's headers are too old. The later shaderc there fails to optimise one of the shaders.
if [ -z "${VULKAN_SDK-}" ] && command -v micromamba >/dev/null; then
  export VULKAN_SDK=${XDG_CACHE_HOME:-$HOME/.cache}/spectune/vulkan-sdk
  [ -x "$VULKAN_SDK/bin/glslc" ] || micromamba create --yes --quiet --prefix "$VULKAN_SDK" \
    --channel conda-forge shaderc=2025.4 libvulkan-headers spirv-headers
fi
SPECTUNE_BACKEND=vulkan make VENV=.venv-vulkan install

# ggml passes over a device that calls itself a CPU, unless it is named.
export VK_ICD_FILENAMES=$driver GGML_VK_VISIBLE_DEVICES=0
.venv-vulkan/bin/spectune doctor -ngl all
exec .venv-vulkan/bin/pytest -m device "$@"
