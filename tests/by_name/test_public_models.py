"""`init NAME` and `make`, with no edit, give a graph that computes what the model's own library does."""

from importlib.util import find_spec

import pytest

from enginebuild import spec
from tests.project import REPO

pytestmark = pytest.mark.slow

SST2 = "distilbert-base-uncased-finetuned-sst-2-english"
SQUAD = "distilbert-base-cased-distilled-squad"
CASES = [
    # the repository, the name that it gets, its function in pipelines.py, and a further library that it needs
    ("sentence-transformers/all-MiniLM-L6-v2", "all-minilm-l6-v2", "embeddings", "sentence_transformers"),
    ("cross-encoder/ms-marco-MiniLM-L6-v2", "ms-marco-minilm-l6-v2", "reranker", None),
    (f"distilbert/{SST2}", SST2, "sentiment", None),
    (f"distilbert/{SQUAD}", SQUAD, "answers", None),
    ("microsoft/resnet-50", "resnet-50", "picture", None),
    ("timm/resnet18.a1_in1k", "resnet18-a1_in1k", "timm_picture", "timm"),
    ("facebook/wav2vec2-base-960h", "wav2vec2-base-960h", "speech", None),
    ("Xenova/all-MiniLM-L6-v2", "all-minilm-l6-v2", "onnx_file", None),
    ("distilbert/distilgpt2", "distilgpt2", "generated", None),
    ("google-t5/t5-small", "t5-small", "generated", None),
    ("openai/whisper-tiny", "whisper-tiny", "transcribed", None),
]


@pytest.mark.parametrize(("repo", "name", "check", "library"), CASES, ids=[case[0] for case in CASES])
def test_it_matches_its_own_library(project, repo, name, check, library):
    if library and not find_spec(library):
        pytest.skip(f"{library} is not installed")
    project.run("init", repo)
    models = spec.load(project / "engines.yaml").models
    assert {f"engine:{each}:fp16:default" for each in models} <= project.make().built
    print(project.python(f"from tests.by_name import pipelines; pipelines.{check}({repo!r}, {name!r})"))
    assert not project.make(env={"HF_HUB_OFFLINE": "1"}).built

    example = spec.load(REPO / "examples/generating/engines.yaml").models
    assert all(example[each] == model for each, model in models.items() if each in example)
