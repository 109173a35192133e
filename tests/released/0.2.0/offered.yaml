flags:
  serve:
    [--config, --model, --replicas, --gateways, --host, --port, --gap-ms, --ttft-ms, --chunk-size,
     --api-key, --request-log, --ray-address, --name, --steady-decode, --no-steady-decode,
     --token-major-mrope, --no-token-major-mrope, --check, --verbose]
  status:
    [--url, --api-key, --watch, --json, --profile]
  batch:
    [--output, -o, --url, --api-key, --concurrency]
  simulate:
    [--model, --tensor-parallel-size, --fleet, --policy, --rate, --capacity, --size, --gap-ms,
     --ttft-ms, --config, --mean-gap, --first, --time-unit, --hash-block, --seed, --json, --plot]
# The metrics and the fields of /cluster that this release added are not listed.
live: {}
benchmarks:
  [goodput, pace, placement, classes, beside-batch, adapters, embeddings, models, admission,
   steady-decode, token-path, cpu-step, mrope, long-prompt, neighbours, soak, head-to-head]
make:
  [setup, serve, test, check, lint, tools, generate, requirements]
