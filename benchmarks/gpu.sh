#!/usr/bin/env bash
# On a machine with a GPU: every GPU test, then the benchmark's GPU rows. Peer F takes about half of the time.
set -euo pipefail
cd "$(dirname "$0")/.."
python -c 'import torch; print(torch.cuda.get_device_name(), "with torch", torch.__version__)'
python -m pytest -q -n 4 -m gpu tests/pipeline
python benchmarks/speed.py gpu-muon gpu-resnet gpu-cnn
