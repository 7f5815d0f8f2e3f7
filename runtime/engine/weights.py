"""Load a model's weights as they were saved, by us or by other tools, or say in one line what is wrong with them."""

import atexit
import logging
import os
import shutil
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from runtime.errors import UserError


def load_weights(loader: Any, name: str, **options: Any) -> Any:
    """`loader.from_pretrained`, from safetensors alone. transformers would fill missing weights with random numbers."""
    import transformers

    transformers.utils.logging.disable_progress_bar()
    logging.getLogger("transformers.modeling_utils").addFilter(_is_no_load_report)
    options |= {"use_safetensors": True, "output_loading_info": True, "ignore_mismatched_sizes": True}
    try:
        model, found = loader.from_pretrained(name, **options)
    except ImportError as error:  # as a quantised model does
        raise UserError(f"{name}: its weights need another package. {error}") from error
    except (OSError, SafetensorError, ValueError) as error:
        raise UserError(f"{name}: can't load its weights, which must be safetensors, not .bin. {error}") from error
    if missing := sorted(found["missing_keys"]):
        raise UserError(f"{name}: its files lack {len(missing)} weights, such as {missing[0]}; fetch it again")
    for key, saved, wanted in sorted(found["mismatched_keys"]):
        raise UserError(
            f"{name}: its weight {key} has the shape {list(saved)}, where its config.json needs {list(wanted)}. "
            "If a sharded trainer saved it, gather the whole weights and save them again"
        )
    return model


def _is_no_load_report(record: logging.LogRecord) -> bool:
    """transformers would print a table of the faults that we name in a line."""
    return "LOAD REPORT" not in record.getMessage()


def without_adapter(folder: str) -> str:
    """Links to the other files of a folder that holds a model and an adapter. Loaders would read the adapter's too."""
    bare = tempfile.mkdtemp(prefix="base-of-adapter-")
    atexit.register(shutil.rmtree, bare, ignore_errors=True)
    for path in Path(folder).resolve().iterdir():
        if not path.name.startswith("adapter_"):
            Path(bare, path.name).symlink_to(path)
    return bare


def saved_names(model: Any) -> dict[str, str]:
    """The name that each weight had in the model's files, where transformers only renamed it."""
    from transformers.core_model_loading import revert_weight_conversion

    blanks = {name: torch.empty_like(tensor, device="meta") for name, tensor in model.state_dict().items()}
    names = {tensor: name for name, tensor in blanks.items()}
    return {names[each]: saved for saved, each in revert_weight_conversion(model, blanks).items() if each in names}


def load_merged(loader: Any, base: str, adapters: list[str], dtype: torch.dtype, **options: Any) -> Any:
    """`base` with peft's `adapters` merged into it in turn, in fp32."""
    import peft

    model = load_weights(loader, base, dtype=torch.float32, **options)
    head, embeddings = model.get_output_embeddings(), model.get_input_embeddings()
    if is_tied := head.weight is embeddings.weight:  # or an adapter of one would change both
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
    for adapter in adapters:
        if not os.path.isfile(os.path.join(adapter, "adapter_model.safetensors")):
            raise UserError(f"{adapter} has no adapter_model.safetensors; an adapter must be saved as that, not .bin")
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                warnings.filterwarnings("error", "Found missing adapter keys")  # peft would leave them at zero
                model = peft.PeftModel.from_pretrained(model, adapter).merge_and_unload()
        except (AttributeError, KeyError, RuntimeError, SafetensorError, UserWarning, ValueError) as error:
            raise UserError(f"{adapter}: can't merge it into {base}: {' '.join(str(error).split())[:300]}") from error
    head, embeddings = model.get_output_embeddings(), model.get_input_embeddings()
    if is_tied and head.weight.equal(embeddings.weight):
        head.weight = embeddings.weight
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = True  # peft unset it
    for parameter in model.parameters():  # `model.to` would round the rotary tables too
        parameter.data = parameter.data.to(dtype)
    model.name_or_path = os.path.abspath(adapters[-1])  # what a further adapter names as its base
    return model
