"""BERT's tokenizer, and its features from transcripts in MMSA's form."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from counterprobe.arrays import Array
from counterprobe.errors import InputError
from counterprobe.evidence.data.columns import as_text
from counterprobe.evidence.data.formats import read_arrays
from counterprobe.evidence.settings import TOKENIZER
from counterprobe.models.devices import resolve_device
from counterprobe.models.hub import locate_model
from counterprobe.models.overriding import own_precision
from counterprobe.models.pretrained import load_model, load_processor
from counterprobe.runs.files import replacing, require_writable

_TEXTS_AT_ONCE = 32
# These described the rows of the features that are replaced.
_STALE = ("text_rate", "text_times", "text_spans", "made_with", "keys")


def load_tokenizer(name: str) -> Any:
    return load_processor(locate_model(name), "AutoTokenizer", padding_side="right")


def tokenizer_for(name: str) -> Any | None:
    """Without a tokenizer, a card only goes without its marked words."""
    try:
        return load_tokenizer(name)
    except InputError:
        return None


@own_precision()
@torch.no_grad()
def add_text_features(
    path: Path, out: Path, *, encoder: str = TOKENIZER, tokens: int = 50, device: str = "auto"
) -> dict[str, Array]:
    """Copy an `.npz` to `out`, with the encoder's last layer for each token of its `raw_text`.

    Returns the arrays. `text_cut` marks the transcripts that had more than `tokens` tokens.
    """
    from transformers import AutoModel

    if out.suffix.lower() != ".npz" or out.resolve() == path.resolve():
        raise InputError(f"--out must be a new file whose name ends in .npz, not {out}.")
    require_writable(out)
    arrays: dict[str, Any] = {k: a for k, a in read_arrays(path).items() if k not in _STALE}
    if "raw_text" not in arrays or arrays["raw_text"].ndim != 1 or not len(arrays["raw_text"]):
        raise InputError(f"{path} has no raw_text. Add an array with one transcript per sample.")
    source, texts = locate_model(encoder), [as_text(text) for text in arrays["raw_text"]]
    longest = source.config.get("max_position_embeddings", 512)
    if not 3 <= tokens <= longest:
        raise InputError(f"tokens must be from 3 to {longest} for {encoder}, not {tokens}.")
    encoded = load_tokenizer(encoder)(
        texts, padding="max_length", truncation=True, max_length=tokens
    )
    ids, mask = np.array(encoded["input_ids"]), np.array(encoded["attention_mask"])
    mask[[not text.strip() for text in texts]] = 0
    model, lengths = load_model(source, AutoModel).to(resolve_device(device)), mask.sum(axis=1)
    features = np.zeros((len(texts), tokens, model.config.hidden_size), np.float32)
    # In order of length, a batch holds little padding.
    order = np.argsort(lengths, kind="stable")[np.count_nonzero(lengths == 0) :]
    for start in range(0, len(order), _TEXTS_AT_ONCE):
        batch = order[start : start + _TEXTS_AT_ONCE]
        used = lengths[batch].max()
        inputs = [torch.from_numpy(array[batch, :used]).to(model.device) for array in (ids, mask)]
        states = model(input_ids=inputs[0], attention_mask=inputs[1]).last_hidden_state
        features[batch, :used] = states.cpu().numpy() * mask[batch, :used, None]
    arrays["text"], arrays["text_lengths"] = features, lengths
    arrays["text_bert"] = np.stack([ids, mask, np.zeros_like(ids)], axis=1)
    arrays["text_cut"] = np.array([bool(encoding.overflowing) for encoding in encoded.encodings])
    with replacing(out) as scratch, scratch.open("wb") as file:
        np.savez(file, **arrays)
    return arrays
