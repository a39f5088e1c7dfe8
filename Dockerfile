# The image for the Kubernetes examples in docs/guides/clusters.md. It has never been built.
#   docker build --tag YOUR_IMAGE .
# The cuda extra brings CUDA's libraries, and the node brings the driver. For a CPU alone, add
# --build-arg EXTRAS=cloud.
FROM python:3.11-slim

ARG EXTRAS=cloud,cuda
COPY . /source
RUN pip install --no-cache-dir --constraint /source/constraints.txt "/source[${EXTRAS}]"

RUN useradd --create-home --uid 1000 launcher && install --directory --owner launcher /work
USER 1000
WORKDIR /work
ENTRYPOINT ["launcher"]
