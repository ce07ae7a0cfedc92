# From the repository's root: docker build -f deploy/docker/rocm.Dockerfile -t mqa-server-rocm:0.1.0 .
ARG BASE_IMAGE=rocm/pytorch:rocm7.2.4_ubuntu24.04_py3.12_pytorch_release_2.10.0
FROM ${BASE_IMAGE}

# Triton compiles its launchers, which are Python extensions, at run time.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev python3-dev \
    && rm -r /var/lib/apt/lists/*

# This keeps the image's own torch and Triton, which are built for its ROCm.
RUN --mount=target=/source cd /source \
    && python3 deploy/docker/install.py

RUN groupadd --gid 10001 mqa \
    && useradd --uid 10001 --gid mqa --home-dir /tmp --no-create-home mqa \
    && install --directory --owner mqa --group mqa /var/cache/mqa /var/lib/mqa
# A volume, so that it is writable under `docker run --read-only` too.
VOLUME /var/lib/mqa
ENV HOME=/tmp TRITON_CACHE_DIR=/var/cache/mqa/triton
ENV MQA_HOST=0.0.0.0 MQA_DEVICE=gpu MQA_STATE_DIR=/var/lib/mqa
# After a bad access, ROCm would write all the GPU memory in use to the working folder.
ENV HSA_DISABLE_COREDUMP_ON_EXCEPTION=1
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
WORKDIR /tmp

EXPOSE 50051 9464
# No core dumps. A pod cannot set this limit itself, and ROCm obeys it too.
ENTRYPOINT ["prlimit", "--core=0", "mqa-server"]
CMD ["serve"]
