# Runs the benchmarks: see docs/guides/benchmarks.md.
#   docker build -t gpugraph .
#   mkdir results && docker run --rm --gpus all --user "$(id -u)" -v "$PWD/results:/results" gpugraph

# Any Debian or Ubuntu whose python3 is 3.10 to 3.13. CUDA's libraries come with CuPy.
ARG BASE=debian:bookworm-slim

FROM ${BASE} AS python
# The versions of these packages are the base's.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates libgomp1 python3 \
    && rm -rf /var/lib/apt/lists/*

FROM python AS build
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ make python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*
ENV PIP_NO_CACHE_DIR=1
WORKDIR /source
COPY Makefile .
RUN make VENV=/opt/venv bench-peers
COPY . .
# PyTorch must use the same major release of CUDA as CuPy, or none.
ARG TORCH="torch==2.10.*"
RUN /opt/venv/bin/pip install ".[bench,cuda12]" "${TORCH}"

FROM python
COPY --from=build /opt/venv /opt/venv
RUN useradd --uid 1000 --non-unique bench && install -d -o bench /results
WORKDIR /app
COPY pyproject.toml .
COPY tests tests
COPY examples examples
COPY bench bench
# Everything that a run writes goes to /tmp or /results, so that any user can run it.
ENV PATH=/opt/venv/bin:$PATH \
    HOME=/tmp \
    USER=bench \
    PADDLE3_PYTHON=/opt/venv/paddle/bin/python \
    GPUGRAPH_PPOCR=/opt/venv/ppocr
USER 1000
ENTRYPOINT ["pytest", "bench", "-p", "no:cacheprovider", "--benchmark-quiet", \
    "--benchmark-storage=/tmp/benchmarks", "--benchmark-json=/results/times.json", \
    "--results=/results"]
