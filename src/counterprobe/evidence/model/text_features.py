"""BERT's tokenizer, and its features from transcripts in MMSA's form."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from counterprobe.arrays import Array
from counterprobe.errors import InputError
from counterprobe.evidence.data.formats import read_arrays
from counterprobe.evidence.data.labels import as_text
from counterprobe.evidence.settings import TOKENIZER
from counterprobe.models.devices import resolve_device
from counterprobe.models.hub import locate_model
from counterprobe.models.overriding import own_precision
from counterprobe.models.pretrained import load_model, load_processor
from counterprobe.runs.files import replacing, require_writable

_TEXTS_AT_ONCE = 32


def load_tokenizer(name: str) -> Any:
    return load_processor(locate_model(name), "AutoTokenizer", padding_side="right")


def tokenizer_for(name: str) -> Any | None:
    """Without a tokenizer, a card only goes without its marked words."""
    try:
        return load_tokenizer(name)
    except InputError:
        return None


@own_precision()
def encode_text(
    texts: Sequence[str], *, encoder: str = TOKENIZER, tokens: int = 50, device: str = "auto"
) -> dict[str, Array]:
    """The encoder's last layer for each transcript, one row per token.

    Returns the arrays `text` (N × `tokens` × D), `text_lengths` and `text_bert`, and `text_cut`,
    which marks the transcripts that had more than `tokens` tokens. An empty one has length 0.
    """
    from transformers import AutoModel

    source, place = locate_model(encoder), resolve_device(device)
    longest = source.config.get("max_position_embeddings", 512)
    if not 3 <= tokens <= longest:
        raise InputError(f"tokens must be from 3 to {longest} for {encoder}, not {tokens}.")
    tokenizer = load_tokenizer(encoder)
    model = load_model(source, AutoModel).to(place)

    texts = [str(text) for text in texts]
    encoded = tokenizer(texts, padding="max_length", truncation=True, max_length=tokens)
    ids, mask = np.array(encoded["input_ids"]), np.array(encoded["attention_mask"])
    mask[[not text.strip() for text in texts]] = 0
    lengths = mask.sum(axis=1)
    features = np.zeros((len(texts), tokens, model.config.hidden_size), np.float32)
    # In order of length, a batch holds little padding.
    order = np.argsort(lengths, kind="stable")[np.count_nonzero(lengths == 0) :]
    for start in range(0, len(order), _TEXTS_AT_ONCE):
        batch = order[start : start + _TEXTS_AT_ONCE]
        used = lengths[batch].max()
        inputs = [torch.from_numpy(array[batch, :used]).to(place) for array in (ids, mask)]
        with torch.inference_mode():
            states = model(input_ids=inputs[0], attention_mask=inputs[1]).last_hidden_state
        features[batch, :used] = states.cpu().numpy() * mask[batch, :used, None]
    return {
        "text": features,
        "text_lengths": lengths,
        "text_bert": np.stack([ids, mask, np.zeros_like(ids)], axis=1),
        "text_cut": np.array([bool(encoding.overflowing) for encoding in encoded.encodings]),
    }


def add_text_features(path: Path, out: Path, **options: Any) -> dict[str, Array]:
    """Copy an `.npz` to `out`, with `text` made from its `raw_text`."""
    if out.suffix.lower() != ".npz" or out.resolve() == path.resolve():
        raise InputError(f"--out must be a new file whose name ends in .npz, not {out}.")
    require_writable(out)
    arrays = read_arrays(path)
    if "raw_text" not in arrays or arrays["raw_text"].ndim != 1 or not len(arrays["raw_text"]):
        raise InputError(f"{path} has no raw_text. Add an array with one transcript per sample.")
    made = encode_text([as_text(text) for text in arrays["raw_text"]], **options)
    # These described the rows of the features that are now replaced.
    stale = ("text_rate", "text_times", "text_spans", "made_with", "keys")
    kept: dict[str, Any] = {key: array for key, array in arrays.items() if key not in stale}
    kept |= made
    with replacing(out) as scratch, scratch.open("wb") as file:
        np.savez(file, **kept)
    return made
