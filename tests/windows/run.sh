#!/usr/bin/env bash
# Run the core tests with Python for Windows, under wine. Arguments go to pytest, in place of the usual selection.
set -euo pipefail
cd "$(dirname "$0")/../.."

need() {
    if ! command -v "$1" > /dev/null; then
        echo "The Windows tests need $1, which is not on PATH. $2" >&2
        exit 1
    fi
}
need wine "On Debian or Ubuntu, run: apt-get install --no-install-recommends wine wine64"
need micromamba "It installs Python for Windows."

home=$PWD/.tools/windows
export WINEPREFIX=$home/wine WINEARCH=win64 WINEDEBUG=-all
# No prompts for Mono, Gecko or the debugger. Wine's own C runtime lacks functions that NumPy and torch call.
export WINEDLLOVERRIDES='mscoree,mshtml,winedbg.exe=;ucrtbase=n,b'
# Torch's OpenMP asks about processors in a way that wine does not answer.
export KMP_AFFINITY=disabled

set_up() {
    rm -rf "$home"
    mkdir -p "$home"
    CONDA_OVERRIDE_WIN=10 micromamba create --quiet --yes --prefix "$home/python" --platform win-64 \
        --override-channels -c conda-forge python=3.11
    # micromamba puts pip in `lib`, which wine would take for Python's own `Lib`.
    rm -rf "$home/python/lib"
    # pip would choose dependencies for Linux, so the list names them all.
    .venv/bin/pip install --quiet --no-deps --no-compile --target "$home/packages" --platform win_amd64 \
        --python-version 3.11 --only-binary=:all: --requirement tests/windows/requirements.txt
    wine wineboot --init
    wine winecfg -v win10
    cp tests/windows/requirements.txt "$home/installed.txt"
}
cmp --silent tests/windows/requirements.txt "$home/installed.txt" || set_up

on_drive() { winepath --windows "$1"; }
export WINEPATH="$(on_drive "$home/python");$(on_drive "$home/python/Library/bin")"
export PYTHONPATH="$(on_drive src);$(on_drive tests);$(on_drive "$home/packages")"
# Python under wine can use a pipe for its output, but not every terminal or file.
wine "$home/python/python.exe" -m pytest -p windows.selection -m 'not slow' "$@" < /dev/null 2>&1 | cat
