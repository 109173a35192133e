# From the top of the repository: docker build -f deploy/Dockerfile -t IMAGE .

# vLLM's own image has the CUDA toolchain that its kernels need when they compile at start-up.
FROM vllm/vllm-openai:v0.35.0

WORKDIR /opt/paceline
# The base has a CUDA stack and an NCCL of its own, so each of its packages stays as it is. Our pins
# apply to the rest, except OpenTelemetry's, whose parts must match those that the base has.
COPY pyproject.toml requirements.txt ./
RUN uv pip list --system --python python3 --format freeze > base.txt \
    && { sed 's/==.*/==/; s/^/^/' base.txt; echo '^opentelemetry-'; } \
        | grep --invert-match --file - requirements.txt > added.txt \
    && uv pip install --system --python python3 --no-cache --compile-bytecode \
        -r pyproject.toml -c base.txt -c added.txt

COPY README.md LICENSE ./
COPY scheduler scheduler
COPY actors actors
COPY cluster cluster
# KubeRay's job that cleans up Redis runs `python`, which the base lacks.
RUN uv pip install --system --python python3 --no-cache --compile-bytecode --no-deps . \
    && ln --symbolic --force python3 "$(dirname "$(command -v python3)")/python"

RUN useradd --uid 10001 --user-group --create-home paceline
# A number, so that Kubernetes can tell that it is not root.
USER 10001
ENV HOME=/home/paceline VLLM_NO_USAGE_STATS=1
WORKDIR /home/paceline
EXPOSE 8000
ENTRYPOINT []
CMD ["paceline", "serve", "--host", "0.0.0.0"]
