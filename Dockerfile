# Python 3.12 on Debian 12, whose own Python 3.11 hosts tflite-runtime 2.14 for the parity check.
ARG BASE=docker.io/library/python:3.12-slim-bookworm
ARG MICROMAMBA=docker.io/mambaorg/micromamba:2

# A Vulkan driver that needs no GPU, for the parity check of target=gpu and web. Debian 12's is too old for LiteRT.
FROM ${MICROMAMBA} AS lavapipe
USER root
RUN micromamba create --yes --prefix /opt/lavapipe --channel conda-forge mesa-lavapipe libvulkan-loader

FROM ${BASE} AS pythons
RUN apt-get update \
 && apt-get install --yes --no-install-recommends python3.11 tini \
 && rm -rf /var/lib/apt/lists/*

FROM pythons AS build
# Without bytecode, TensorFlow takes half a minute to import.
ENV UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1 UV_PYTHON_DOWNLOADS=never
RUN python3.12 -m pip install --no-cache-dir uv
RUN uv venv --python /usr/bin/python3.11 /opt/old-runtime \
 && uv pip install --python /opt/old-runtime tflite-runtime==2.14.0 'numpy<2'

# The dependencies first, so that a change to the source does not install them again.
WORKDIR /source
COPY pyproject.toml requirements.txt ./
RUN uv venv --python python3.12 /opt/jax2tflite \
 && uv pip install --python /opt/jax2tflite --constraints requirements.txt --requirements pyproject.toml --extra onnx
COPY . .
RUN uv pip install --python /opt/jax2tflite --no-deps .

FROM pythons
RUN useradd --uid 10001 --no-create-home --home-dir /data jax2tflite \
 && install --directory --mode 700 --owner jax2tflite --group jax2tflite /data
COPY --from=lavapipe /opt/lavapipe /opt/lavapipe
COPY --from=build /opt /opt
ENV PATH=/opt/jax2tflite/bin:$PATH \
    JAX2TFLITE_DATA_DIR=/data \
    JAX2TFLITE_LAVAPIPE=/opt/lavapipe \
    JAX2TFLITE_OLD_RUNTIME=/opt/old-runtime/bin/python
USER 10001
WORKDIR /data
VOLUME /data
EXPOSE 8000
HEALTHCHECK --start-period=60s --interval=15s \
  CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/readyz', timeout=10)"]
# tini reaps what a killed job leaves behind.
ENTRYPOINT ["tini", "--", "jax2tflite"]
CMD ["serve", "--host", "0.0.0.0"]
