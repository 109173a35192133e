"""`helm test`: asks each model and adapter for one answer, and fails if any gives none."""

import json
import os
import sys
import urllib.error
import urllib.request

# A model serves at least one of these.
QUESTIONS = {
    "/v1/completions": {"prompt": "One, two,", "max_tokens": 8},
    "/v1/embeddings": {"input": "One, two"},
    "/v1/rerank": {"query": "One", "documents": ["Two"]},
    "/classify": {"input": "One"},
}


def call(path, body=None):
    headers = {"Content-Type": "application/json"}
    if key := os.environ.get("PACELINE_API_KEY_0", "").strip():
        headers["Authorization"] = f"Bearer {key}"
    data = json.dumps(body).encode() if body else None
    request = urllib.request.Request(os.environ["PACELINE_URL"] + path, data, headers)
    with urllib.request.urlopen(request, timeout=300) as response:
        return json.load(response)


def ask(model):
    refusals = []
    for path, question in QUESTIONS.items():
        try:
            reply = call(path, {"model": model, **question})
        except urllib.error.HTTPError as error:
            refusals.append(f"{path}: {error.code} {error.read().decode()}")
        else:
            return f"{model} answers on {path}, with {reply['usage']['total_tokens']} tokens."
    sys.exit("\n".join([f"{model} does not answer.", *refusals]))


for card in call("/v1/models")["data"]:
    print(ask(card["id"]))
