"""The study's captioner, made of a SigLIP encoder, a new two-layer MLP and a language model, and its training."""

import gc
from pathlib import Path
from typing import Any

import torch
import transformers

from grpo import fsdp_plugin
from runtime.cluster import Cluster
from runtime.cluster.loader import Schedule
from runtime.cluster.policy import Policy
from runtime.data.images import load_picture
from runtime.engine.models import ModelSpec, Prompt, is_plain_text, read_config
from runtime.engine.weights import load_weights
from runtime.errors import UserError
from runtime.files import replacing
from studies.length.corpus import Corpus
from studies.length.generation import PROMPT
from studies.length.settings import Settings
from studies.supervised import Pairs, finetune, tidy_if_finished

PROJECTOR = "multi_modal_projector"

_IMAGE = "<image>"
# A base model has no chat format worth keeping: the image, the prompt, a line break, and then the caption.
_TEMPLATE = (
    "{% for part in messages[-1].content %}{{ '" + _IMAGE + "' if part.type == 'image' else part.text }}{% endfor %}"
    "{{ '\\n' }}"
)


def check_parts(vision: str, language: str) -> None:
    """It loads no weights."""
    if (kind := read_config(vision).model_type) not in ("siglip", "siglip_vision_model"):
        raise UserError(f"--vision {vision} is of the type {kind}; name a SigLIP model of a fixed resolution")
    config = read_config(language)
    if not is_plain_text(config):
        raise UserError(f"--language {language} won't do; name a causal text model with full attention")
    with torch.device("meta"):
        if not hasattr(transformers.AutoModel.from_config(config), "embed_tokens"):
            raise UserError(f"--language {language} doesn't fit transformers' LLaVA; name a model like Qwen2 or Llama")
    _processors(vision, language)


def assemble(folder: Path, vision: str, language: str, seed: int) -> None:
    """Write a LLaVA model whose projector alone is random. Every patch of the last layer becomes a token."""
    whole = read_config(vision)
    encoder = getattr(whole, "vision_config", whole)
    encoder.vision_use_head = False  # it pools the patches, which the projector needs singly
    tower = _pretrained(transformers.SiglipVisionModel, vision, config=encoder)
    decoder = _pretrained(transformers.AutoModelForCausalLM, language)
    image_processor, tokenizer = _processors(vision, language)
    tokenizer.add_tokens([_IMAGE], special_tokens=True)
    torch.manual_seed(seed)
    if len(tokenizer) > decoder.config.vocab_size:
        decoder.resize_token_embeddings(len(tokenizer), mean_resizing=False)  # the new row is never read

    config = transformers.LlavaConfig(
        vision_config=tower.config,
        text_config=decoder.config,
        image_token_index=tokenizer.convert_tokens_to_ids(_IMAGE),
        image_seq_length=(tower.config.image_size // tower.config.patch_size) ** 2,
        vision_feature_layer=-1,
        vision_feature_select_strategy="full",  # SigLIP has no class token to drop
        tie_word_embeddings=decoder.config.tie_word_embeddings,
    )
    with torch.device("meta"):
        model = transformers.LlavaForConditionalGeneration(config)
    model.model.vision_tower, model.model.language_model, model.lm_head = tower, decoder.base_model, decoder.lm_head
    setattr(model.model, PROJECTOR, type(getattr(model.model, PROJECTOR))(config))
    model.generation_config = transformers.GenerationConfig(eos_token_id=tokenizer.eos_token_id)
    processor = transformers.LlavaProcessor(
        image_processor,
        tokenizer,
        patch_size=tower.config.patch_size,
        vision_feature_select_strategy="full",
        chat_template=_TEMPLATE,
    )
    with replacing(folder) as scratch:
        model.save_pretrained(scratch)
        processor.save_pretrained(scratch)


def _processors(vision: str, language: str) -> tuple[Any, Any]:
    try:
        image_processor = transformers.AutoImageProcessor.from_pretrained(vision, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UserError(f"--vision {vision}: can't load its image processor. {error}") from error
    return image_processor, ModelSpec(language, 0).tokenizer


def _pretrained(loader: Any, name: str, **options: Any) -> Any:
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # or it lists every weight of SigLIP's text tower as unused
    try:
        return load_weights(loader, name, dtype=torch.float32, **options)
    finally:
        transformers.logging.set_verbosity(verbosity)


def train_stage(
    s: Settings,
    cluster: Cluster,
    start: Path,
    corpus: Corpus,
    source: str,
    out: Path,
    seed: int,
    epochs: int = 1,
    **frozen: Any,
) -> None:
    """From the model in `start` to `out`/final, unless that is there. Every source meets the images in one order.

    `frozen` are `Policy`'s ways to freeze a part.
    """
    if cluster.on_main(lambda: tidy_if_finished(out)):
        return
    cluster.print(f"Training {out}")
    spec, schedule = ModelSpec(str(start)), Schedule(len(corpus.images), s.batch_size, seed)

    def batch(step: int) -> Pairs:
        return [
            (Prompt(PROMPT, load_picture(corpus.images[i], spec.max_pixels)), corpus.captions[source][i])
            for i in schedule.batch(step)[cluster.rank :: cluster.size]
        ]

    dtype = torch.bfloat16 if cluster.device.type == "cuda" else torch.float32
    policy = Policy(spec, cluster, dtype, fsdp_plugin(cluster, dtype, s.activation_checkpointing), **frozen)
    finetune(policy, batch, epochs * schedule.steps_per_epoch, s.lr, out, s.save_every, s.micro_batch_tokens)
    del policy  # the next stage, or a judge, needs the memory
    cluster.accelerator.free_memory()
    gc.collect()  # only now that accelerate has let go of the model
    torch.cuda.empty_cache()
