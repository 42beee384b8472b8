# The worker's dependencies. `image.py` makes the worker's image by adding our code to this one, as a layer at /app.
ARG BASE_IMAGE=python:3.11-slim-bookworm
FROM ${BASE_IMAGE}

# train.compile builds its kernels with this.
RUN command -v g++ \
    || (apt-get update && apt-get install --yes --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*)

# The large libraries get layers of their own, which are pushed and pulled side by side, and retried one by one.
COPY constraints.txt /tmp/constraints.txt
ARG INSTALL="python3 -m pip install --no-cache-dir --constraint /tmp/constraints.txt"
RUN $INSTALL --no-deps nvidia-cublas nvidia-cuda-nvrtc
RUN $INSTALL --no-deps nvidia-cudnn-cu13
RUN $INSTALL --no-deps nvidia-cufft nvidia-curand nvidia-cusolver nvidia-cusparse
RUN $INSTALL --no-deps nvidia-cusparselt-cu13 nvidia-nccl-cu13 nvidia-nvshmem-cu13
RUN $INSTALL --no-deps triton
RUN $INSTALL --no-deps torch
RUN $INSTALL boto3 joblib numpy onnx onnxruntime optuna "psycopg[binary]" pydantic safetensors scipy tenacity timm torch
RUN useradd --uid 1000 --create-home worker

# Only train.compile should wait for a compiler, and botocore would ask for the role's credentials only once.
ENV PYTHONPATH=/app PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1 ORT_DISABLE_TELEMETRY=1 TORCH_DISABLE_NATIVE_JIT=1 \
    AWS_METADATA_SERVICE_NUM_ATTEMPTS=5 AWS_METADATA_SERVICE_TIMEOUT=5
USER 1000
WORKDIR /home/worker
ENTRYPOINT ["python3", "-m", "spotsweep_worker"]
