# Builds and tests a wheel for each system and Python; pyproject.toml has cibuildwheel's settings.
name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheels:
    runs-on: ${{ matrix.runner }}
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, macos-15-intel, windows-2022]
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"

      # Homebrew's libomp runs only on the macOS that it was built for, and conda-forge's from 11 on.
      - if: runner.os == 'macOS'
        id: libomp
        uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: libomp
          create-args: -c conda-forge llvm-openmp
          init-shell: none
      - if: runner.os == 'macOS'
        env:
          LIBOMP: ${{ steps.libomp.outputs.environment-path }}
        run: echo "FASTOPS_LIBOMP=$LIBOMP" >>"$GITHUB_ENV"

      - if: runner.os == 'Windows'
        id: msys2
        uses: msys2/setup-msys2@v2
        with:
          msystem: UCRT64
          install: mingw-w64-ucrt-x86_64-gcc
      - if: runner.os == 'Windows'
        env:
          MSYS2: ${{ steps.msys2.outputs.msys2-location }}
        run: echo "$MSYS2/ucrt64/bin" >>"$GITHUB_PATH"

      - run: pip install "cibuildwheel>=3.2" && cibuildwheel --output-dir wheelhouse
      - name: Each wheel has less than 4 MB
        run: for wheel in wheelhouse/*.whl; do [ "$(wc -c <"$wheel")" -lt 4000000 ]; done
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.runner }}
          path: wheelhouse/*.whl
