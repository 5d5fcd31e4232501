"""A checkpoint for llama.cpp, with set weights: it says Yes if the image is more red than green."""

import gguf
import numpy as np

WIDTH, SIDE, PATCH = 64, 32, 16
# What the decoder's first dimensions hold.
REDNESS, ONE, ANSWERED = range(3)
SPECIAL = ["<unk>", "<s>", "</s>", "<fake_token_around_image>", "<global-img>"]
TOKENS = [*SPECIAL, "Yes", "No", "\n\n", *(f"<0x{byte:02X}>" for byte in range(256))]


def write_checkpoint(folder):
    """The decoder's file and the image encoder's."""
    return _decoder(folder / "tiny.gguf"), _encoder(folder / "mmproj-tiny.gguf")


def _decoder(path):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(2048)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(TOKENS)
    kinds = gguf.TokenType
    writer.add_token_types(
        [kinds.UNKNOWN] + [kinds.CONTROL] * 4 + [kinds.NORMAL] * 3 + [kinds.BYTE] * 256
    )
    writer.add_chat_template("{% for m in messages %}{{ m.content }}\n{% endfor %}A:")
    yes, no, end = map(TOKENS.index, ("Yes", "No", "</s>"))
    embedding, head = np.zeros((2, len(TOKENS), WIDTH))
    embedding[:, ONE], embedding[[yes, no], ANSWERED] = 1, 9
    head[[yes, no], ONE], head[[yes, no], REDNESS], head[end, ANSWERED] = 1, (1, -1), 3
    # With no queries or keys, attention is a mean over the prompt.
    copies = np.diag(np.arange(WIDTH) == REDNESS)
    tensors = {"token_embd": embedding, "output": head, "output_norm": np.ones(WIDTH)}
    tensors |= {f"blk.0.{name}_norm": np.ones(WIDTH) for name in ("attn", "ffn")}
    tensors |= {f"blk.0.attn_{name}": copies for name in ("v", "output")}
    empty = ("attn_q", "attn_k", "ffn_gate", "ffn_up", "ffn_down")
    tensors |= {f"blk.0.{name}": np.zeros((WIDTH, WIDTH)) for name in empty}
    return _finish(writer, {f"{name}.weight": own for name, own in tensors.items()}, path)


def _encoder(path):
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type("idefics3")
    writer.add_vision_image_size(SIDE)
    writer.add_vision_preproc_image_size(SIDE)
    writer.add_vision_patch_size(PATCH)
    writer.add_vision_embedding_length(WIDTH)
    writer.add_vision_feed_forward_length(WIDTH)
    writer.add_vision_projection_dim(WIDTH)
    writer.add_vision_block_count(1)
    writer.add_vision_head_count(1)
    writer.add_vision_attention_layernorm_eps(1e-6)
    writer.add_vision_projector_scale_factor(2)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    writer.add_vision_use_gelu(True)
    patches = np.zeros((WIDTH, 3, PATCH, PATCH))
    patches[REDNESS, :2] = np.array([1, -1])[:, None, None] / PATCH**2
    tensors = {
        "v.patch_embd.weight": patches,
        "v.patch_embd.bias": np.arange(WIDTH) == ONE,
        "v.position_embd.weight": np.zeros(((SIDE // PATCH) ** 2, WIDTH)),
        "mm.model.fc.weight": np.tile(np.eye(WIDTH), 4) / 4,
    }
    for name in ("ln1", "ln2", "attn_q", "attn_k", "attn_v", "attn_out", "ffn_up", "ffn_down"):
        tensors[f"v.blk.0.{name}.weight"] = np.zeros(WIDTH if "ln" in name else (WIDTH, WIDTH))
        tensors[f"v.blk.0.{name}.bias"] = np.zeros(WIDTH)
    return _finish(writer, tensors, path)


def _finish(writer, tensors, path):
    for name, values in tensors.items():
        writer.add_tensor(name, np.asarray(values, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
