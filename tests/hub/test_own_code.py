"""A model's own Python files stay behind, so an output's configs do not name them."""

import json

import pytest

from calibrant.hub import find_folder, write_folder
from tests.hub.folders import make

ON_THE_HUB = "nomic-ai/nomic-bert-2048--configuration.Own"


def written_config(tmp_path, config, name="config.json"):
    source = find_folder(make(tmp_path / "float", {"config.json": {}, "model.onnx": "", "own.py": "", name: config}))
    with write_folder(tmp_path / "out", source, "card"):
        pass
    assert json.loads((source.path / name).read_text()) == config
    return json.loads((tmp_path / "out" / name).read_text())


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("config.json", {"auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}),
        ("config.json", {"custom_pipelines": {"task": {"impl": "own.Pipeline", "pt": ["AutoModel"]}}}),
        ("tokenizer_config.json", {"auto_map": {"AutoTokenizer": ["own.Tokenizer", None]}}),
        ("tokenizer_config.json", {"auto_map": [None, "own.Tokenizer"]}),
        ("tokenizer_config.json", {"auto_map": [ON_THE_HUB, "own.Tokenizer"]}),
        ("tokenizer_config.json", {"auto_map": ["./float--own.Tokenizer", None]}),
        ("preprocessor_config.json", {"auto_map": {"AutoImageProcessor": {"pil": "own.Images"}}}),
        ("processor_config.json", {"auto_map": {"AutoProcessor": "own.Processor"}}),
        ("video_preprocessor_config.json", {"auto_map": {"AutoVideoProcessor": "own.Videos"}}),
        ("audio_processor_config.json", {"auto_map": {"AutoFeatureExtractor": "own.Sounds"}}),
    ],
)
def test_classes_in_the_models_own_files_are_dropped_at_any_depth(tmp_path, name, code):
    config = {"size": 8, "nested": {"size": 4} | code} | code
    assert written_config(tmp_path, config, name) == {"size": 8, "nested": {"size": 4}}


def test_classes_in_a_hub_repository_are_kept(tmp_path):
    kept = {"AutoConfig": ON_THE_HUB, "AutoTokenizer": [ON_THE_HUB, None]}
    pipelines = {"custom_pipelines": {"task": {"impl": ON_THE_HUB, "pt": ["AutoModel"]}}}
    config = {"auto_map": kept | {"AutoModel": "own.Model"}} | pipelines
    assert written_config(tmp_path, config) == {"auto_map": kept} | pipelines


def test_the_output_loads_for_a_user_who_trusts_remote_code(tmp_path):
    transformers = pytest.importorskip("transformers")
    written_config(tmp_path, {"model_type": "phi3", "auto_map": {"AutoConfig": "own.Config"}})
    config = transformers.AutoConfig.from_pretrained(tmp_path / "out", trust_remote_code=True)
    assert type(config) is transformers.Phi3Config
