FROM python:3.14-slim

# The CPU build of PyTorch is a small fraction of the size of the CUDA one, which is at https://pypi.org/simple.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
# With CUDA, Triton needs a C compiler when it runs.
ARG SYSTEM_PACKAGES=
RUN if [ -n "$SYSTEM_PACKAGES" ]; then \
        apt-get update && apt-get install --yes --no-install-recommends $SYSTEM_PACKAGES && rm -r /var/lib/apt/lists; \
    fi
COPY requirements-dev.lock /source/
RUN pip install --no-cache-dir --no-deps --constraint /source/requirements-dev.lock --index-url "$TORCH_INDEX" torch
COPY . /source
RUN pip install --no-cache-dir --constraint /source/requirements-dev.lock /source \
    && useradd --create-home --uid 1000 hedgerow \
    && install --directory --owner hedgerow --mode 700 /state /tokens

USER 1000
WORKDIR /home/hedgerow
ENTRYPOINT ["hedgerow"]
CMD ["serve", "--host", "0.0.0.0", "--state-dir", "/state", "--token-file", "/tokens/full"]
