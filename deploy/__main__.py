"""`python -m deploy` writes the generated files."""

from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder

from actors.config import vllm_flags, yaml_files
from deploy import dashboards, values

DEPLOY = Path(__file__).parent
CHART = DEPLOY.parent / "helm" / "paceline"


def generated() -> dict[Path, str]:
    """A chart can read no file outside its folder, so it gets copies."""
    files = {
        CHART / "values.schema.json": _json(values.schema()),
        CHART / "files" / "vllm-flags.json": _json(_flag_spellings()),
        CHART / "files" / "alerts.yaml": (DEPLOY / "prometheus" / "alerts.yaml").read_text(),
    }
    for board in (dashboards.overview().build(), dashboards.scheduler().build()):
        for folder in (DEPLOY / "grafana", CHART / "files"):
            files[folder / f"{board.uid}.json"] = _json(board)
    return files


def _flag_spellings() -> dict[str, object]:
    data = vllm_flags.DATA_PARALLEL_SIZE, vllm_flags.DATA_PARALLEL_SIZE_LOCAL
    return {
        "sizes": {f.name: f.spellings for f in (*vllm_flags.RANK_SIZES, *data, vllm_flags.NNODES)},
        "rankSizes": [flag.name for flag in vllm_flags.RANK_SIZES],
        "expertParallel": vllm_flags.EXPERT_PARALLEL.spellings,
        "noExpertParallel": [s for flag in vllm_flags.NO_EXPERT_PARALLEL for s in flag.spellings],
        "names": [spelling for flag in yaml_files.NAME_FLAGS for spelling in flag.spellings],
        "secrets": [*vllm_flags.API_KEY.spellings, *vllm_flags.HF_TOKEN.spellings],
    }


def _json(document: object) -> str:
    return JSONEncoder(indent=2, sort_keys=True).encode(document) + "\n"


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text)
