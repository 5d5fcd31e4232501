"""Loading transformers' models and what prepares their input."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from counterprobe.models.hub import ModelSource, loading_model, require_all_weights

# Weights that checkpoints often lack, and that nothing here runs.
_UNUSED = ("masked_spec_embed", "contact_head")


def load_model(source: ModelSource, kind: Any, *, whole: bool = False) -> Any:
    """In float32 and evaluation mode. `whole` is for a classifier, which does run its pooler."""
    # Slow to import, and most studies load no such model.
    from counterprobe.models.loading import lean_loading

    with loading_model(source.name), lean_loading():
        model, loaded = kind.from_pretrained(
            source.name, output_loading_info=True, dtype=torch.float32, **source.pinned
        )
    unused = _UNUSED if whole else ("pooler", *_UNUSED)
    missing = loaded["missing_keys"]
    require_all_weights(source.name, (k for k in missing if not any(u in k for u in unused)))
    if any("pooler" in key for key in missing):
        model.pooler = None
    return model.eval()


def load_processor(source: ModelSource, kind: str, **options: Any) -> Any:
    """`kind` names the class, such as `AutoTokenizer`."""
    import transformers

    with loading_model(source.name), quietly():
        return getattr(transformers, kind).from_pretrained(source.name, **options, **source.pinned)


@contextmanager
def quietly() -> Iterator[None]:
    """transformers warns of its own defaults, and of lengths that we check ourselves."""
    from transformers.utils import logging

    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)


def most_tokens(source: ModelSource, tokenizer: Any) -> int:
    """RoBERTa and its relatives never use their first two positions."""
    config = source.config
    positions = config.get("max_position_embeddings") or config.get("n_positions") or 0
    if positions % 8 == 2:
        positions -= 2
    # A tokenizer that states no limit has an astronomical one.
    limits = [limit for limit in (positions, tokenizer.model_max_length) if 0 < limit < 1 << 24]
    return min(limits, default=512)
