"""Downloads from the Hugging Face hub, into its usual cache."""

import logging
import re
from pathlib import Path

from litert_lm.errors import ModelFormatError, ModelNotFoundError
from litert_lm.loading import files, safetensors

_log = logging.getLogger(__name__)
_CHECKPOINT_METADATA = (
    "config.json", "generation_config.json", "tokenizer_config.json", "special_tokens_map.json",
    "added_tokens.json", "chat_template.jinja", "chat_template.json", "preprocessor_config.json",
    "processor_config.json", "modules.json", "sentence_bert_config.json", "config_sentence_transformers.json",
)  # fmt: skip
_SENTENCE_MODULE = re.compile(r"\d+_\w+/(config\.json|model\.safetensors)")
_TIMEOUT_SECONDS = 10


def download(repository: str, file: str | None) -> Path:
    """The file, or the repository's folder, brought up to date. If the hub gives no answer, the cached copy."""
    import huggingface_hub

    try:
        return _update(repository, file)
    except (ModelNotFoundError, ModelFormatError):
        raise
    except Exception as error:  # the HTTP client's errors share no base class across the hub's releases
        try:
            folder = Path(huggingface_hub.snapshot_download(repository, local_files_only=True, allow_patterns=[]))
            path = folder / (file or files.choose_model_file((path.name for path in folder.iterdir()), "") or "")
            path.stat()
        except (OSError, ValueError):
            raise ModelNotFoundError(_explain(repository, error)) from error
        _log.info("Using the cached copy of %s, because the hub failed: %s", repository, error)
        return path


def _update(repository: str, file: str | None) -> Path:
    import huggingface_hub

    listing = huggingface_hub.model_info(repository, timeout=_TIMEOUT_SECONDS)
    names = [sibling.rfilename for sibling in listing.siblings or ()]
    if file and file not in names:
        others = ", ".join(name for name in names if name.endswith(files.SUFFIXES)) or "no model file"
        raise ModelNotFoundError(f"{repository} has no {file}; it has {others}.")
    file = file or files.choose_model_file(names, repository)

    def fetch(name: str) -> Path:
        cached = huggingface_hub.try_to_load_from_cache(repository, name, revision=listing.sha)
        return Path(cached if isinstance(cached, str) else huggingface_hub.hf_hub_download(repository, name))

    if file:
        first, *_ = map(fetch, files.parts_of(file))
        return first
    # Weights come last, so that a cached copy that has them is whole.
    tokenizer = "tokenizer.json" if "tokenizer.json" in names else "tokenizer.model"
    for name in (*_CHECKPOINT_METADATA, tokenizer, *filter(_SENTENCE_MODULE.fullmatch, names)):
        if name in names:
            fetch(name)
    if safetensors.SINGLE in names:
        return fetch(safetensors.SINGLE).parent
    index = fetch(safetensors.INDEX)
    for name in safetensors.shard_names(index):
        fetch(name)
    return index.parent


def _explain(repository: str, error: Exception) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return f"{repository} is gated; accept its terms on its Hugging Face page, then run `hf auth login`."
    if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403, 404):
        return (
            f"{repository} is neither a local path nor a hub model that you may read; "
            "check the spelling, or run `hf auth login` if it is private."
        )
    cause = str(error).strip().partition("\n")[0]
    return f"{repository} is not a local path, is not cached, and could not be downloaded ({cause}); try again online."
