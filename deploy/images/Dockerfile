# From the repository's root: docker build -f deploy/images/Dockerfile --target TARGET .
# The targets are gateway, triton and triton-gpu.
ARG PYTHON_IMAGE=python:3.12-slim-bookworm
ARG TRITON_IMAGE=nvcr.io/nvidia/tritonserver:26.12-py3

FROM ${PYTHON_IMAGE} AS wheel
WORKDIR /source
COPY . .
RUN pip install --no-cache-dir --constraint requirements.lock hatchling \
 && pip wheel --no-cache-dir --no-deps --no-build-isolation --wheel-dir /built . \
 && python deploy/images/requirements.py gateway >/built/gateway.txt \
 && python deploy/images/requirements.py triton >/built/triton.txt \
 && python deploy/images/requirements.py triton-gpu >/built/triton-gpu.txt \
 && cp requirements.lock /built/gateway.lock \
 && grep -v '^numpy==' requirements.lock >/built/triton.lock

FROM ${TRITON_IMAGE} AS triton
# The Python backend embeds the image's own Python, so the steps are installed there, beside the
# image's own NumPy: the locked one has no build past Python 3.12. The checks fail the build, where
# a missing backend or library would otherwise fail the first promotion.
RUN --mount=from=wheel,source=/built,target=/built \
    python3 -m pip install --no-cache-dir --break-system-packages \
      --constraint /built/triton.lock --requirement /built/triton.txt \
 && python3 -m pip install --no-cache-dir --break-system-packages --no-deps /built/*.whl \
 && python3 -c "import aida_release.bayesian.differential, aida_release.triton.ensembles" \
 && python3 -c "from aida_release.steps import forecast, prepare, score" \
 && test -f /opt/tritonserver/backends/python/libtriton_python.so \
 && test -f /opt/tritonserver/backends/onnxruntime/libtriton_onnxruntime.so \
 && test -f /opt/tritonserver/backends/openvino/libtriton_openvino.so \
 && install -d -o 1000 -g 1000 /models
COPY --chmod=755 deploy/images/start-triton /usr/local/bin/
# NVIDIA's image asks for every GPU of its node, whether or not the scheduler gave it one.
ENV AIDA_MODEL_REPOSITORY=/models HOME=/tmp NVIDIA_VISIBLE_DEVICES=void
USER 1000:1000
EXPOSE 8001 8002
ENTRYPOINT ["start-triton"]

FROM triton AS triton-gpu
USER root
# PyTorch compiles fused kernels when a release loads, which needs a C compiler and Python.h.
RUN --mount=from=wheel,source=/built,target=/built \
    apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev python3-dev \
 && rm -rf /var/lib/apt/lists/* \
 && python3 -m pip install --no-cache-dir --break-system-packages \
      --constraint /built/triton.lock --requirement /built/triton-gpu.txt \
 && python3 -c "import torch, aida_release.longformer.step; assert torch.version.cuda"
USER 1000:1000
# With AIDA_DEVICE=cpu, ONNX Runtime uses the GPU. AIDA_DEVICE=gpu selects batched PyTorch serving.
ENV AIDA_DEVICE=cpu TRITON_REQUIRE_GPU=1 TORCHINDUCTOR_CACHE_DIR=/tmp/kernels
# Otherwise a GPU multiplies fp32 with a 10-bit mantissa, which is not what was calibrated.
ENV NVIDIA_TF32_OVERRIDE=0 NVIDIA_DRIVER_CAPABILITIES=compute,utility

FROM ${PYTHON_IMAGE} AS gateway
RUN --mount=from=wheel,source=/built,target=/built \
    pip install --no-cache-dir --constraint /built/gateway.lock --requirement /built/gateway.txt \
 && pip install --no-cache-dir --no-deps /built/*.whl \
 && python -c "from aida_cli.commands import releases, serve, servers; import aida_cli.commands.history.feeds" \
 && useradd --uid 1000 --user-group --home-dir /tmp --no-create-home aida \
 && install -d -o 1000 -g 1000 /models
ENV AIDA_MODEL_REPOSITORY=/models OPENBLAS_NUM_THREADS=1 PYTHONUNBUFFERED=1
USER 1000:1000
EXPOSE 50051 8443
ENTRYPOINT ["aida"]
CMD ["--help"]
