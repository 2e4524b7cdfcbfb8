"""A Hugging Face model's files, downloaded on first use."""

import re
import sys
from pathlib import Path
from typing import Any

from evalship.core.errors import CannotMeasure, UsageError, require
from evalship.wires import brief

_NEEDED = re.compile(
    r"model[^/]*\.safetensors(\.index\.json)?|chat_template\.(json|jinja)"
    r"|(tokenizer|tokenizer_config|generation_config|config)\.json"
)


def is_model(folder: Path) -> bool:
    named = all((folder / name).is_file() for name in ("config.json", "tokenizer.json"))
    return named and any(folder.glob("*.safetensors"))


def _bar(file: str) -> Any:
    """The progress bar for a file: one on a terminal for the weights, and none for the rest."""
    from tqdm import tqdm

    hidden = None if file.endswith(".safetensors") else True
    shown = {"desc": file, "leave": False, "disable": hidden}
    return lambda **options: tqdm(**options | shown)


def fetch(name: str) -> Path:
    """The folder of a model on the Hub. Once it is here, the network is not used."""
    hub = require("huggingface_hub", "local")
    try:
        found = hub.try_to_load_from_cache(name, "config.json")
        if isinstance(found, str) and is_model(Path(found).parent):
            return Path(found).parent
        listed = hub.model_info(name, timeout=30).siblings
        files = [file.rfilename for file in listed if _NEEDED.fullmatch(file.rfilename)]
        if "config.json" not in files or not any(f.endswith(".safetensors") for f in files):
            raise UsageError(f"{name} has no safetensors weights, which local models need.")
        print(f"Downloading {name} from Hugging Face. This happens once.", file=sys.stderr)
        # One by one, so that Ctrl-C has no pool of threads to wait for. The configuration
        # comes last, so that a download that was cut short is never taken for a whole one.
        for file in sorted(files, key=lambda file: file == "config.json"):
            path = hub.hf_hub_download(name, file, tqdm_class=_bar(file))
        return Path(path).parent
    except UsageError:
        raise
    except (hub.errors.RepositoryNotFoundError, hub.errors.HFValidationError) as error:
        raise UsageError(
            f'"{name}" is neither a folder nor a model that you may read on Hugging Face. '
            "Check the name; a gated model needs HF_TOKEN."
        ) from error
    except Exception as error:
        raise CannotMeasure(
            f"could not download {name} ({brief(str(error))}). Check the network, "
            "or name a folder that holds the model, as in local:./models/small."
        ) from error
