import json

from cluster.planning.traces.reader import read_trace


def jsonl(rows):
    return "".join(f"{json.dumps(row)}\n" for row in rows)


def mooncake(*rows):
    names = "timestamp", "input_length", "output_length", "hash_ids"
    return jsonl(dict(zip(names, row, strict=True)) for row in rows)


def write(tmp_path, content, name="trace"):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def read(tmp_path, content, name="trace", **options):
    return read_trace(write(tmp_path, content, name), **options)


def said(trace):
    return "\n".join(trace.notes)
