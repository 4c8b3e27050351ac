# The image of a cluster's nodes. See docs/kubernetes.md.
ARG BASE=python:3.11-slim-bookworm
FROM ${BASE}

# The compiler stays: DeepSpeed and torch.compile build code at run time. A cluster brings host keys of its own.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        build-essential ca-certificates git iproute2 openssh-client openssh-server pdsh procps \
    && rm -rf /var/lib/apt/lists/* /etc/ssh/ssh_host_*

RUN python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:${PATH} LANG=C.UTF-8

# Keep torch among them: Halay uses its Gloo between nodes.
ARG PACKAGES=torch
RUN pip install --no-cache-dir jupyterlab ${PACKAGES}

COPY . /tmp/halay
RUN pip install --no-cache-dir /tmp/halay && rm -rf /tmp/halay
