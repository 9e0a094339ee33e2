# One image for workers, the MLflow and Prefect servers, and `threatscope serve`. From the repository's root:
#   docker build -f infra/Dockerfile -t threatscope .
# PyPI's torch carries its own CUDA libraries, so the host needs only the driver.
FROM python:3.11-slim

RUN apt-get update \
    && apt-get install -y --no-install-recommends git openssh-client \
    && rm -rf /var/lib/apt/lists/*

COPY . /source
# A GPU worker refuses stages from a machine with other library versions. With the pins, every build has the same.
RUN pip install --no-cache-dir --constraint /source/constraints.txt '/source[aws]' && rm -rf /source

# Importing threatscope turns telemetry off, but the MLflow and Prefect servers never import it.
ENV DO_NOT_TRACK=1 MLFLOW_DISABLE_TELEMETRY=true MLFLOW_MODEL_CATALOG_URI="" \
    PREFECT_SERVER_ANALYTICS_ENABLED=false PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT=false

RUN useradd --create-home --uid 1000 threatscope
USER threatscope
WORKDIR /home/threatscope
CMD ["threatscope", "--help"]
