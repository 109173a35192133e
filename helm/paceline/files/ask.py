"""`helm test`: asks the model for a few tokens, and fails if it gets none."""

import json
import os
import urllib.request


def call(path, body=None):
    headers = {"Content-Type": "application/json"}
    if key := os.environ.get("PACELINE_API_KEY_0", "").strip():
        headers["Authorization"] = f"Bearer {key}"
    data = json.dumps(body).encode() if body else None
    request = urllib.request.Request(os.environ["PACELINE_URL"] + path, data, headers)
    with urllib.request.urlopen(request, timeout=120) as response:
        return json.load(response)


model = call("/v1/models")["data"][0]["id"]
reply = call("/v1/completions", {"model": model, "prompt": "One, two,", "max_tokens": 8})
assert reply["usage"]["completion_tokens"] > 0, reply
print(f"{model} answers: {reply['choices'][0]['text']!r}")
