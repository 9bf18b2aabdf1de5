"""The files that go with a model whatever its precision: its configs, its tokenizer and its licence.

They are taken by name, since a user's folder may also hold their data, which must not travel with the model.
"""

import json
import re
import shutil
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from calibrant.errors import CalibrantError
from calibrant.hub.folder import ModelFolder, read_config
from calibrant.hub.layouts import GENAI_CONFIG, module_files
from calibrant.support.files import starts_with_folders, stays_inside

_CONFIGS = (
    *("config.json", "generation_config.json", GENAI_CONFIG),
    *("preprocessor_config.json", "processor_config.json", "audio_processor_config.json"),
    *("video_preprocessor_config.json", "modules.json", "config_sentence_transformers.json", "sentence_*_config.json"),
)
# All that transformers' tokenizers read, and those of Mistral and of tiktoken.
_TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "normalizer.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "bpe.codes", "dict.txt", "vocab-src.json", "vocab-tgt.json"),
    *("target_vocab.json", "entity_vocab.json", "byte_maps.json", "emoji.json", "prophetnet.tokenizer"),
    *("word_pronunciation.json", "word_shape.json", "tekken.json", "tiktoken.model", "*.tiktoken"),
    *("tokenizer.model", "tokenizer.model.v[0-9]*", "spiece.model", "spm.model", "spm_char.model"),
    *(
        "sentencepiece*.model",
        "*.spm",
        "chat_template.jinja",
        "chat_template.json",
        "additional_chat_templates/*.jinja",
    ),
)
_MAY_BE_LICENCES = ("*LICEN[CS]E*", "[Ll]icen[cs]e*", "COPYING*", "NOTICE*", "[Nn]otice*", "USE_POLICY*")
PATTERNS = (*_CONFIGS, *_TOKENIZER_FILES, *_MAY_BE_LICENCES)

_PLAIN_LICENCE = re.compile(r"(model[-_]|un)?licen[cs]e|(license|licence)[-_](model|code)|copying|notice|use_policy")
_TEXT_SUFFIX = re.compile(r"\.(txt|md|rst|html|pdf)$", re.IGNORECASE)
_OTHER_SUFFIX = re.compile(r"\.[a-z]+$")  # as in LICENSE.key, and not in LICENSE.MIT or LICENSE-2.0
_LEGAL_WORDING = re.compile(rb"warrant(y|ies)|hereby\s+grant|creative\s+commons", re.IGNORECASE)
_LONGEST_LICENCE = 1 << 20

# Where transformers notes how a model was once loaded: from which files, with which code and with which credentials.
_CONFIGS_WITH_ORIGINS = (
    *("config.json", "tokenizer_config.json", "preprocessor_config.json", "processor_config.json"),
    *("audio_processor_config.json", "video_preprocessor_config.json"),
)
_PRIVATE_KEY = re.compile(r"_?name_or_path|cache_dir|(hf_|use_auth_)?token")
_KEYS_THAT_NAME_CODE = ("auto_map", "custom_pipelines")
_CLASS_ON_THE_HUB = re.compile(r"\w[\w.-]*/[\w.-]+--.+")  # owner/repository--module.Class


def companions_in(folder: Path) -> tuple[Path, ...]:
    found = {file for pattern in (*_CONFIGS, *_TOKENIZER_FILES) for file in folder.glob(pattern)}
    found.update(folder / name for name in module_files(folder))
    found.update(file for pattern in _MAY_BE_LICENCES for file in folder.glob(pattern) if is_licence(file))
    return tuple(sorted(file for file in found if file.is_file()))


def is_licence(file: Path) -> bool:
    """LICENSE-APACHE and LICENSE_PLATES.txt are named alike, so such a file must also read like a licence."""
    stem = _TEXT_SUFFIX.sub("", file.name)
    if _PLAIN_LICENCE.fullmatch(stem.lower()):
        return True
    if _OTHER_SUFFIX.search(stem) or not file.is_file() or file.stat().st_size > _LONGEST_LICENCE:
        return False
    return bool(_LEGAL_WORDING.search(file.read_bytes()))


def check_links(source: ModelFolder) -> None:
    """Refuse a model whose output would take in a file from elsewhere on this machine."""
    for file in source.companions:
        if not stays_inside(file, source.path):
            raise CalibrantError(
                f"{file} is a link to {file.resolve()}, outside the model's folder, and its content would go into the "
                "output. Put a copy in its place, or remove it."
            )


def copy_companions(source: ModelFolder, folder: Path) -> tuple[Path, ...]:
    """Copy them into `folder`, and return the copies."""
    copies = tuple(folder / file.relative_to(source.path) for file in source.companions)
    for file, copy in zip(source.companions, copies, strict=True):
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
    return copies


def tidy_configs(folder: Path) -> None:
    """Take out of an output's configs what held only for the float model on this machine."""
    for file in (folder / name for name in _CONFIGS_WITH_ORIGINS):
        config = read_config(file)
        tidied = _without_local_code(_without_origins(config))
        if json.dumps(tidied) != json.dumps(config):
            file.write_text(json.dumps(tidied, indent=2) + "\n", encoding="utf-8")


def _without_local_code(config: dict[str, Any]) -> dict[str, Any]:
    """Drop the classes that a config names in the model's own Python files, since those files are never copied.

    With `trust_remote_code=True`, transformers would fail on the missing file even where it has the class itself.
    """
    tidied = {}
    for key, value in config.items():
        if key not in _KEYS_THAT_NAME_CODE:
            tidied[key] = _without_local_code(value) if isinstance(value, dict) else value
        elif isinstance(value, dict):
            if kept := {name: entry for name, entry in value.items() if _is_on_the_hub(entry)}:
                tidied[key] = kept
        elif _is_on_the_hub(value):  # an older tokenizer's config has only the list of its classes
            tidied[key] = value
    return tidied


def _is_on_the_hub(entry: Any) -> bool:
    """Whether an entry names only classes in a Hub repository, which any folder can reach.

    An entry is one class, a tokenizer's or an image processor's class for each backend, or a pipeline with its `impl`.
    """
    if isinstance(entry, dict):
        entry = entry.get("impl") or list(entry.values())
    classes = [name for name in (entry if isinstance(entry, list) else [entry]) if name]
    return bool(classes) and all(_CLASS_ON_THE_HUB.fullmatch(str(name)) for name in classes)


def _without_origins(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_origins(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not _is_origin(key, value)
    }


def _is_origin(key: str, value: Any) -> bool:
    if not (isinstance(value, str) and value):
        return False
    if key.endswith("_file"):
        return PureWindowsPath(value).name != PurePosixPath(value).as_posix()
    is_text_of_the_model = key == "content" or key.isdigit()  # an added token, or the name of a class
    is_path = not is_text_of_the_model and starts_with_folders(value)
    return is_path or bool(_PRIVATE_KEY.fullmatch(key))
