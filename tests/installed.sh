#!/usr/bin/env bash
# Install the wheel, and then the git URL, outside the checkout with only the required dependencies, and run the README.
# The arguments go to pip: the version of torch, and the pins.
set -euo pipefail
checkout=$PWD
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

.venv/bin/pip wheel --quiet --no-deps --wheel-dir "$scratch" .
.venv/bin/python -m venv --without-pip "$scratch/venv"
install() { "$checkout/.venv/bin/pip" --python "$scratch/venv/bin/python" install --quiet --no-compile "$@"; }
install "$@"

for package in "$scratch"/tensorkeep-*.whl "git+file://$checkout"; do
    install --force-reinstall --no-deps "$package"
    install "$@" "$package"
    work=$(mktemp -d -p "$scratch")
    PYTHONPATH=tests .venv/bin/python - > "$work/readme.py" <<'PYTHON'
from test_docs import PRELUDE, ROOT, blocks_of

print(PRELUDE, *blocks_of((ROOT / "README.md").read_text()).values(), sep="\n")
PYTHON
    (cd "$work" && "$scratch/venv/bin/python" readme.py && "$scratch/venv/bin/tensorkeep" verify runs/gpt2)
done
