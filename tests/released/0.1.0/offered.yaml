flags:
  serve:
    [--config, --model, --replicas, --gateways, --host, --port, --gap-ms, --ttft-ms,
     --chunk-size, --api-key, --ray-address, --steady-decode, --no-steady-decode,
     --token-major-mrope, --no-token-major-mrope, --verbose]
  status:
    [--url, --api-key, --watch, --json, --profile]
  simulate:
    [--fleet, --policy, --rate, --capacity, --gap-ms, --ttft-ms, --first, --time-unit, --seed,
     --json, --plot]
live:
  metrics:
    [paceline_requests_total, paceline_refusals_total, paceline_failovers_total,
     paceline_open_streams, paceline_first_token_seconds, paceline_gap_seconds,
     paceline_queue_wait_seconds, paceline_queued_requests, paceline_queued_tokens,
     paceline_replicas, paceline_replica_memory_bytes, paceline_replica_chunk_size_tokens,
     paceline_replica_grant_tokens, paceline_replica_running_requests,
     paceline_replica_backlog_tokens, paceline_replica_blocks, paceline_replica_free_blocks,
     paceline_replica_reserved_blocks, paceline_replica_step_error_ratio,
     paceline_replica_gap_target_seconds, paceline_replica_missing_gap,
     paceline_prefill_tokens_total, paceline_granted_tokens_total,
     paceline_prefix_hit_tokens_total, paceline_encoder_tokens_total, paceline_chunks_total,
     paceline_preemptions_total, paceline_steady_decode_hits_total,
     paceline_steady_decode_fallbacks_total]
  admission:
    [pid, queued, queued_tokens, jitter_ms, gap_ms, ttft_ms]
  gateway:
    [id, pid, node]
  replica:
    [id, group, pid, engine_pid, node, state, device, memory_bytes, chunk_size, prefill_budget,
     running, backlog_tokens, block_size, total_blocks, free_blocks, reserved_blocks,
     max_sequences, gap_ms, missing_gap, step_time, step_error, warnings]
  step_time:
    [base_ms, prefill_token_ms, decode_ms, context_token_ms, pair_ms, encoder_token_ms]
benchmarks:
  [goodput, placement, admission, steady-decode, token-path, cpu-step, mrope, long-prompt, soak,
   head-to-head]
make:
  [setup, serve, test, check, lint, tools, generate, requirements]
