# From the top of the repository: docker build -f deploy/Dockerfile -t IMAGE .

# vLLM's own image has the CUDA toolchain that its kernels need when they compile at start-up.
FROM vllm/vllm-openai:v0.35.0

WORKDIR /opt/paceline
# The pins first, so that a change to the code rebuilds only the last layers.
COPY pyproject.toml requirements.txt ./
RUN uv pip install --system --no-cache --compile-bytecode -r pyproject.toml -c requirements.txt

COPY README.md LICENSE ./
COPY scheduler scheduler
COPY actors actors
COPY cluster cluster
RUN uv pip install --system --no-cache --compile-bytecode --no-deps . \
    && useradd --uid 10001 --user-group --create-home paceline

# A number, so that Kubernetes can tell that it is not root.
USER 10001
ENV HOME=/home/paceline VLLM_NO_USAGE_STATS=1
WORKDIR /home/paceline
EXPOSE 8000
ENTRYPOINT []
CMD ["paceline", "serve", "--host", "0.0.0.0"]
