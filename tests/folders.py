"""A user's own project folder, whose files have the names of modules that Paceline imports."""

NAMESAKES = [
    *("scheduler.py", "actors.py", "cluster/__init__.py"),
    *("random.py", "signal.py", "vllm.py", "numpy.py"),
]


def fill_with_namesakes(folder):
    """Importing any of them fails, and leaves a file named `imported-*` in the folder."""
    for name in NAMESAKES:
        (folder / name).parent.mkdir(exist_ok=True)
        mark = str(folder / f"imported-{name.partition('/')[0]}")
        (folder / name).write_text(f"open({mark!r}, 'w').close()\nraise SystemExit({name!r})\n")
    return folder
