# From the repository's root: docker build -f deploy/docker/cuda.Dockerfile -t mqa-server-cuda:0.1.0 .
ARG BASE_IMAGE=pytorch/pytorch:2.11.0-cuda12.8-cudnn9-runtime
FROM ${BASE_IMAGE}

# Triton compiles its launchers, which are Python extensions, at run time.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev python3-dev \
    && rm -r /var/lib/apt/lists/*

# The image keeps torch in the system's Python, which pip guards.
RUN --mount=target=/source cd /source \
    && PIP_BREAK_SYSTEM_PACKAGES=1 python3 deploy/docker/install.py

RUN groupadd --gid 10001 mqa \
    && useradd --uid 10001 --gid mqa --home-dir /tmp --no-create-home mqa \
    && install --directory --owner mqa --group mqa /var/cache/mqa /var/lib/mqa
# A volume, so that it is writable under `docker run --read-only` too.
VOLUME /var/lib/mqa
ENV HOME=/tmp TRITON_CACHE_DIR=/var/cache/mqa/triton
ENV MQA_HOST=0.0.0.0 MQA_DEVICE=gpu MQA_STATE_DIR=/var/lib/mqa
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
WORKDIR /tmp

EXPOSE 50051 9464
# No core dumps. A pod cannot set this limit itself.
ENTRYPOINT ["prlimit", "--core=0", "mqa-server"]
CMD ["serve"]
