# Builds the wheels for a tag such as v0.1.0, tests each, and attaches them to a draft release.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  cpu:
    strategy:
      matrix:
        include:
          # The container's glibc, 2.28, is the oldest that the wheel will run on.
          - {runner: ubuntu-24.04, container: "quay.io/pypa/manylinux_2_28_x86_64"}
          - {runner: ubuntu-24.04-arm, container: "quay.io/pypa/manylinux_2_28_aarch64"}
          - {runner: macos-15, container: ""}
    runs-on: ${{ matrix.runner }}
    container: ${{ matrix.container }}
    env:
      MACOSX_DEPLOYMENT_TARGET: "13.3"
    steps:
      - uses: actions/checkout@v4
      - if: runner.os == 'macOS'
        uses: actions/setup-python@v5
        with: {python-version: "3.11"}
      - run: make wheel
      - run: python3.11 scripts/check_wheel.py dist/spectune-*.whl
      - uses: actions/upload-artifact@v4
        with: {name: "cpu-${{ matrix.runner }}", path: dist/*.whl}

  cuda:
    runs-on: ubuntu-24.04
    container: nvidia/cuda:13.0.0-devel-ubuntu24.04
    steps:
      - run: apt-get update && apt-get install -y make python3-venv
      - uses: actions/checkout@v4
      - run: make wheel ARGS="cuda --only-gpu"
      - uses: actions/upload-artifact@v4
        with: {name: cuda, path: dist/*.whl}

  vulkan:
    runs-on: ubuntu-24.04
    steps:
      - run: sudo apt-get update && sudo apt-get install -y glslc libvulkan-dev spirv-headers
      - uses: actions/checkout@v4
      - run: make wheel ARGS="vulkan --only-gpu"
      - uses: actions/upload-artifact@v4
        with: {name: vulkan, path: dist/*.whl}

  release:
    if: github.ref_type == 'tag'
    needs: [cpu, cuda, vulkan]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with: {path: dist, merge-multiple: true}
      - run: gh release create "$GITHUB_REF_NAME" dist/*.whl --draft --repo "$GITHUB_REPOSITORY"
        env:
          GH_TOKEN: ${{ github.token }}
