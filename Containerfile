# llama.cpp is compiled for the CPU that builds the image. For other machines, pass for example
# --build-arg CMAKE_ARGS="-DGGML_NATIVE=OFF -DGGML_AVX2=ON -DGGML_FMA=ON -DGGML_F16C=ON".
FROM python:3.11-slim-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends build-essential
ARG CMAKE_ARGS=""
WORKDIR /source
# The slow step comes first and needs two files, so that a change of code does not repeat it.
COPY requirements.lock ./
COPY scripts/install_llama.py scripts/
RUN python3 -m venv /opt/spectune && /opt/spectune/bin/python scripts/install_llama.py requirements.lock
COPY . .
RUN deploy/install-program.sh /opt/spectune

FROM python:3.11-slim-bookworm
RUN apt-get update && apt-get install -y --no-install-recommends libgomp1 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --no-create-home --home-dir /var/cache/spectune spectune \
    && install -d -o spectune /var/lib/spectune /var/cache/spectune
COPY --from=build /opt/spectune /opt/spectune
ENV PATH=/opt/spectune/bin:$PATH \
    SPECTUNE_HOST=0.0.0.0 \
    SPECTUNE_STATE_DIR=/var/lib/spectune \
    SPECTUNE_CACHE_DIR=/var/cache/spectune
USER 10001
VOLUME ["/var/lib/spectune", "/var/cache/spectune"]
EXPOSE 9931
# The first start may download and convert models.
HEALTHCHECK --start-period=30m \
    CMD ["python", "-c", "import httpx; httpx.get('http://127.0.0.1:9931/health', trust_env=False).raise_for_status()"]
ENTRYPOINT ["spectune"]
CMD ["serve"]
