# The worker. Only the last layer holds our code, so a change to it pushes a few hundred kilobytes.
ARG BASE_IMAGE=python:3.11-slim-bookworm
FROM ${BASE_IMAGE}

# train.compile builds its kernels with this.
RUN command -v g++ \
    || (apt-get update && apt-get install --yes --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*)

COPY constraints.txt /tmp/constraints.txt
RUN python3 -m pip install --no-cache-dir --constraint /tmp/constraints.txt \
        boto3 joblib numpy onnx onnxruntime optuna "psycopg[binary]" pydantic safetensors scipy tenacity timm torch \
    && useradd --uid 1000 --create-home worker

# Only train.compile should wait for a compiler, and botocore would ask for the role's credentials only once.
ENV PYTHONPATH=/app PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1 ORT_DISABLE_TELEMETRY=1 TORCH_DISABLE_NATIVE_JIT=1 \
    AWS_METADATA_SERVICE_NUM_ATTEMPTS=5 AWS_METADATA_SERVICE_TIMEOUT=5
USER 1000
WORKDIR /home/worker
ENTRYPOINT ["python3", "-m", "spotsweep_worker"]
COPY app /app
