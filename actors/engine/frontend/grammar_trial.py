"""A program that compiles one grammar, and is ended by SIGPROF if that takes too much CPU time.

Its vocabulary is made up, so that it needs no model, and a grammar's verdict is the same for all.
"""

import json
import os
import random
import signal
import string
import sys

VOCABULARY = 32_000

if __name__ == "__main__":
    os.nice(10)
    kind, text, limit_s = json.load(sys.stdin)
    import xgrammar

    chance, letters = random.Random(0), string.ascii_lowercase
    words = {
        chance.choice(("", " ")) + "".join(chance.choices(letters, k=chance.randint(2, 9)))
        for _ in range(VOCABULARY)
    }
    tokens = xgrammar.TokenizerInfo([*string.printable, *sorted(words)])
    compiler = xgrammar.GrammarCompiler(tokens, max_threads=1)
    signal.setitimer(signal.ITIMER_PROF, limit_s)
    try:
        if kind == "json":
            compiler.compile_json_schema(text)
        elif kind == "regex":
            compiler.compile_regex(text)
        elif kind == "grammar":
            (compiler.compile_grammar if "::=" in text else compiler.compile_lark)(text)
        elif "structures" in (tag := json.loads(text)):
            for structure in tag["structures"]:
                compiler.compile_json_schema(json.dumps(structure["schema"]))
        else:
            compiler.compile_structural_tag(text)
    finally:
        # Python's own exit takes most of a second with torch loaded, which the timer would count.
        os._exit(0)
