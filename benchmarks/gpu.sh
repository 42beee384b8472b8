#!/usr/bin/env bash
# On a machine with a GPU: graph against eager, resume, and the benchmark's GPU rows.
set -euo pipefail
cd "$(dirname "$0")/.."
python -m pytest -q tests/pipeline/test_run.py -k 'gpu or cuda'
python benchmarks/steps.py cuda
python benchmarks/speed.py gpu-cnn
