"""The few of vLLM's flags that Paceline must read before it can afford to import vLLM.

Importing vLLM takes many seconds, and Helm cannot do it at all. So this module lists every spelling
that vLLM's parser accepts for these flags, and a test compares the list with that parser.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

# vLLM's short flags have at most three letters, as in `-tp 2`, `-cc.mode=3` and `-O3`.
_FLAG = re.compile(r"--|-[a-z]{1,3}([=.]|$)|-O=?\d?$")


def is_flag(word: str) -> bool:
    """False for a value, even one that begins with a dash, as a generated API key may."""
    return bool(_FLAG.match(word))


@dataclass(frozen=True)
class VllmFlag:
    name: str
    shortest: str
    """The shortest abbreviation of `name` that is not also the start of another flag."""
    short_names: tuple[str, ...] = ()

    @property
    def attribute(self) -> str:
        """Its name among vLLM's parsed arguments."""
        return self.name.removeprefix("--").replace("-", "_")

    @property
    def spellings(self) -> list[str]:
        """All its names. In each, vLLM also takes an underscore in place of a dash."""
        lengths = range(len(self.shortest), len(self.name) + 1)
        return [*(self.name[:length] for length in lengths), *self.short_names]

    def matches(self, word: str) -> bool:
        """Whether the word is this flag, alone or as `FLAG=VALUE`."""
        return word.startswith("-") and word.partition("=")[0].replace("_", "-") in self.spellings

    def value(self, words: Sequence[str]) -> str | None:
        """The word that follows this flag's last use, which is the use that vLLM goes by."""
        for index in reversed(range(len(words))):
            if self.matches(words[index]):
                _, equals, value = words[index].partition("=")
                following = words[index + 1] if index + 1 < len(words) else ""
                return value if equals else "" if is_flag(following) else following
        return None

    def size(self, words: Sequence[str]) -> int | None:
        if (value := self.value(words)) is None:
            return None
        if not re.fullmatch(r"0*[1-9][0-9]*", value):
            raise ValueError(f"{self.name} must be a whole number above 0")
        return int(value)

    def is_on(self, words: Sequence[str], opposites: Sequence["VllmFlag"]) -> bool:
        uses = [word for word in words if any(f.matches(word) for f in (self, *opposites))]
        return bool(uses) and self.matches(uses[-1])


API_KEY = VllmFlag("--api-key", "--api-k")
DOWNLOAD_DIR = VllmFlag("--download-dir", "--do")
HF_TOKEN = VllmFlag("--hf-token", "--hf-t")
LOAD_FORMAT = VllmFlag("--load-format", "--loa")
MAX_MODEL_LEN = VllmFlag("--max-model-len", "--max-m")
REVISION = VllmFlag("--revision", "--rev")
SERVED_MODEL_NAME = VllmFlag("--served-model-name", "--ser")
TOKENIZER = VllmFlag("--tokenizer", "--tokenizer")
TOKENIZER_REVISION = VllmFlag("--tokenizer-revision", "--tokenizer-r")
ENABLE_LORA = VllmFlag("--enable-lora", "--enable-lora")
SSL_CERTFILE = VllmFlag("--ssl-certfile", "--ssl-certf")

# A rank runs on as many GPUs as the product of these sizes, which vLLM calls its world size.
RANK_SIZES = (
    VllmFlag("--tensor-parallel-size", "--te", ("-tp", "-t")),
    VllmFlag("--pipeline-parallel-size", "--pi", ("-pp",)),
    VllmFlag("--prefill-context-parallel-size", "--prefill-c", ("-pcp", "-pc")),
)
DATA_PARALLEL_SIZE = VllmFlag("--data-parallel-size", "--data-parallel-size", ("-dp",))
DATA_PARALLEL_SIZE_LOCAL = VllmFlag(
    "--data-parallel-size-local", "--data-parallel-size-", ("-dpl",)
)
NNODES = VllmFlag("--nnodes", "--nn", ("-n",))
EXPERT_PARALLEL = VllmFlag("--enable-expert-parallel", "--enable-exp", ("-ep", "-e"))
NO_EXPERT_PARALLEL = (
    VllmFlag("--no-enable-expert-parallel", "--no-enable-exp"),
    VllmFlag("--disable-expert-parallel", "--disable-exp"),
)


def split_api_keys(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Returns the keys that follow each `--api-key`, and all the other words.

    No error quotes a word, because any of them may be a key.
    """
    keys: list[str] = []
    others: list[str] = []
    index = 0
    while index < len(words):
        word, index = words[index], index + 1
        if not API_KEY.matches(word):
            if API_KEY.matches(word.partition(" ")[0]):
                raise ValueError("--api-key and its key must be separate words")
            others.append(word)
            continue
        _, equals, attached = word.partition("=")
        values = values_at(words, index)
        if not equals and not values:
            raise ValueError("--api-key needs a key. If it looks like a flag, write --api-key=KEY")
        keys += [attached, *values] if equals else values
        index += len(values)
    return keys, others


def values_at(words: Sequence[str], start: int) -> list[str]:
    """The words from `start` up to the next flag."""
    end = next((i for i in range(start, len(words)) if is_flag(words[i])), len(words))
    return list(words[start:end])
