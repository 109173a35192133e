FATAL, HANGING = 666, 667
KEYS = {"alice": "alice-s3cret", "bob": "bob-s3cret", "carol": "carol-s3cret"}
CONFIG = {
    "replicas": 4,
    "gateways": 2,
    "api_keys": [
        {"key": KEYS["alice"], "best_priority": -5, "name": "alice", "admin": True},
        {"env": "BOB_KEY"},
        {"key": KEYS["carol"], "tenant": "carol", "tokens_per_minute": 3000},
    ],
    "classes": {"agent": {"gap_ms": 400, "ttft_ms": 9000}},
    "limits": {"queued_tokens": 1_000_000, "body_bytes": 2_000_000},
    "timeouts": {"stall_s": 8},
}
