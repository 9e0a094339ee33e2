# An image that can run any stage. From the repository's root:
#   docker build -f infra/Dockerfile -t threatscope .
#   docker run --gpus all --ipc host --user "$(id -u)" -v "$PWD:/project" threatscope dvc repro
# PyPI's torch carries its own CUDA libraries, so the host needs only the driver.
FROM python:3.11-slim

RUN apt-get update \
    && apt-get install -y --no-install-recommends git libgl1 libglib2.0-0 \
    && rm -rf /var/lib/apt/lists/*

COPY . /source
RUN pip install --no-cache-dir --constraint /source/constraints.txt /source && rm -rf /source

ENV HOME=/tmp USER=threatscope DVC_SITE_CACHE_DIR=/tmp/dvc DO_NOT_TRACK=1 MLFLOW_DISABLE_TELEMETRY=true
WORKDIR /project
CMD ["threatscope", "--help"]
