"""Tiny random checkpoints of each family, in the real classes and on-disk formats."""

import json
import shutil
from importlib import resources

import torch
import transformers as t
from safetensors.torch import save_file

SENTENCEPIECE = resources.files("mistral_common") / "data" / "tokenizer.model.v1"
GEMMA_WINDOW = 24

DECODER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    # Large enough that attention is uneven and positions matter.
    "initializer_range": 0.2,
}
TOWER = {
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 1,
}
_CORPUS = [
    "Is there a cat, dog, square or left lung in the image?\nCan you see this? Yes yes No no",
    "Please output 'yes' or 'no'(no extra output). Write a general description of the image.",
    "user assistant User Assistant: Yes\nYes\nNo\nyes\nno",
]
_QWEN_ANSWER = "<|im_end|>\n<|im_start|>assistant\n"
_CONTENT = (
    "{% for part in messages[0]['content'] %}{% if part['type'] == 'image' %}IMAGE"
    "{% else %}{{ part['text'] }}{% endif %}{% endfor %}"
)


def chat_template(before, image, after):
    before, image, after = (f"{{{{ {text!r} }}}}" for text in (before, image, after))
    return before + _CONTENT.replace("IMAGE", image) + after


def byte_level_tokenizer(*special):
    """Qwen's own tokenizer class, which joins `?` with a newline, on a small vocabulary."""
    from tokenizers.pre_tokenizers import ByteLevel

    tokenizer = t.Qwen2Tokenizer().train_new_from_iterator(
        [_CORPUS * 3], 420, initial_alphabet=ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.add_tokens(list(special), special_tokens=True)
    return tokenizer


def sentencepiece_folder(folder):
    """Mistral's real vocabulary, as LLaVA-Med ships it: no tokenizer.json."""
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(SENTENCEPIECE, folder / "tokenizer.model")
    config = {"tokenizer_class": "LlamaTokenizer", "legacy": True, "add_bos_token": True}
    config |= {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<unk>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def _save(folder, config, processor):
    model = t.AutoModelForImageTextToText.from_config(config)
    for name, weight in model.named_parameters():
        # Gemma's projector starts at zero, which would hide every image.
        if "mm_input_projection" in name:
            torch.nn.init.normal_(weight, std=0.2)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)


def smolvlm(folder):
    tokenizer = byte_level_tokenizer("<|im_start|>", "<global-img>")
    processor = t.Idefics3Processor(
        t.Idefics3ImageProcessor(size={"longest_edge": 96}, max_image_size={"longest_edge": 48}),
        tokenizer,
        image_seq_len=36,
        chat_template=chat_template(
            "<|im_start|>User:", "<image>", "<end_of_utterance>\nAssistant:"
        ),
    )
    config = t.Idefics3Config(
        vision_config=TOWER | {"image_size": 48, "patch_size": 4},
        text_config=DECODER | {"model_type": "llama", "vocab_size": len(tokenizer)},
        scale_factor=2,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=0,
    )
    _save(folder, config, processor)


def smolvlm2(folder):
    tokenizer = byte_level_tokenizer(
        "<|im_start|>", "<global-img>", "<fake_token_around_image>", "<image>", "<end_of_utterance>"
    )
    processor = t.SmolVLMProcessor(
        t.SmolVLMImageProcessor(size={"longest_edge": 96}, max_image_size={"longest_edge": 48}),
        tokenizer,
        t.SmolVLMVideoProcessor(size={"longest_edge": 96}, max_image_size={"longest_edge": 48}),
        image_seq_len=36,
        chat_template=chat_template(
            "<|im_start|>User:", "<image>", "<end_of_utterance>\nAssistant:"
        ),
    )
    config = t.SmolVLMConfig(
        vision_config=TOWER | {"image_size": 48, "patch_size": 4},
        text_config=DECODER | {"model_type": "llama", "vocab_size": len(tokenizer)},
        scale_factor=2,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=0,
    )
    _save(folder, config, processor)


def internvl(folder, **text):
    marks = {
        "start_image": "<img>",
        "end_image": "</img>",
        "context_image": "<IMG_CONTEXT>",
        "video": "<video>",
    }
    tokenizer = _with_marks(byte_level_tokenizer("<|im_start|>", "<|im_end|>"), folder, marks)
    processor = t.InternVLProcessor(
        t.GotOcr2ImageProcessor(size={"height": 48, "width": 48}, max_patches=6),
        tokenizer,
        t.InternVLVideoProcessor(size={"height": 48, "width": 48}),
        image_seq_length=36,
        chat_template=chat_template("<|im_start|>user\n", "<IMG_CONTEXT>\n", _QWEN_ANSWER),
    )
    config = t.InternVLConfig(
        vision_config=TOWER | {"image_size": 48, "patch_size": 4},
        text_config=DECODER | {"model_type": "qwen2", "vocab_size": len(tokenizer)} | text,
        image_token_id=tokenizer.context_image_token_id,
        image_seq_length=36,
    )
    _save(folder, config, processor)


def gpt_oss(folder):
    """InternVL3.5's largest decoder, in which each head has a sink for its attention."""
    windows = {"sliding_window": GEMMA_WINDOW}
    windows["layer_types"] = ["sliding_attention", "full_attention", "sliding_attention"]
    internvl(folder, model_type="gpt_oss", num_local_experts=2, num_experts_per_tok=1, **windows)


def _with_marks(tokenizer, folder, marks):
    tokenizer.save_pretrained(folder / "vocabulary")
    named = {f"{name}_token": mark for name, mark in marks.items()}
    return type(tokenizer).from_pretrained(folder / "vocabulary", extra_special_tokens=named)


def _qwen(folder, config_class, processor_class, video_class, patch, vision, rope, **text):
    marks = {n: f"<|{n}|>" for n in ("vision_start", "vision_end", "image_pad", "video_pad")}
    tokenizer = byte_level_tokenizer("<|im_start|>", "<|im_end|>", *marks.values())
    ids = {name: tokenizer.convert_tokens_to_ids(mark) for name, mark in marks.items()}
    cell = (2 * patch) ** 2
    size = {"shortest_edge": 4 * cell, "longest_edge": 60 * cell}
    processor = processor_class(
        t.Qwen2VLImageProcessor(patch_size=patch, size=size),
        tokenizer,
        video_class(patch_size=patch, size=size),
        chat_template=chat_template(
            "<|im_start|>user\n",
            "<|vision_start|><|image_pad|><|vision_end|>",
            _QWEN_ANSWER,
        ),
    )
    tower = {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    rope |= {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    config = config_class(
        vision_config=tower | {"out_hidden_size": 32, "patch_size": patch} | vision,
        text_config=DECODER | {"vocab_size": len(tokenizer), "rope_parameters": rope} | text,
        image_token_id=ids["image_pad"],
        video_token_id=ids["video_pad"],
        vision_start_token_id=ids["vision_start"],
        vision_end_token_id=ids["vision_end"],
    )
    _save(folder, config, processor)


def qwen25(folder):
    classes = t.Qwen2_5_VLConfig, t.Qwen2_5_VLProcessor, t.Qwen2VLVideoProcessor
    _qwen(folder, *classes, 14, {"fullatt_block_indexes": [1]}, {})


def qwen3(folder):
    classes = t.Qwen3VLConfig, t.Qwen3VLProcessor, t.Qwen3VLVideoProcessor
    vision = {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16}
    _qwen(folder, *classes, 16, vision, {"mrope_interleaved": True})


def qwen3_moe(folder):
    classes = t.Qwen3VLMoeConfig, t.Qwen3VLProcessor, t.Qwen3VLVideoProcessor
    vision = {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16}
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    _qwen(folder, *classes, 16, vision, {"mrope_interleaved": True}, **experts)


def qwen35(folder):
    classes = t.Qwen3_5Config, t.Qwen3VLProcessor, t.Qwen3VLVideoProcessor
    linear = {f"linear_{part}_head_dim": 8 for part in ("key", "value")}
    linear |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    linear |= {"layer_types": ["linear_attention", "full_attention"] * 2, "num_hidden_layers": 4}
    rope = {"mrope_interleaved": True, "partial_rotary_factor": 1.0}
    _qwen(folder, *classes, 16, {"num_position_embeddings": 16}, rope, **linear)


def gemma4(folder):
    """With all that one or another of its sizes has: inputs per layer, shared keys, two ways."""
    marks = {"boi": "<|image>", "eoi": "<image|>", "image": "<|image|>"}
    sounds = {"boa": "<|audio>", "eoa": "<audio|>", "audio": "<|audio|>"}
    tokenizer = _with_marks(byte_level_tokenizer("<|turn>", "<turn|>"), folder, marks | sounds)
    processor = t.Gemma4Processor(
        t.Gemma4AudioFeatureExtractor(),
        t.Gemma4ImageProcessor(patch_size=4, max_soft_tokens=70, pooling_kernel_size=2),
        tokenizer,
        t.Gemma4VideoProcessor(),
        chat_template=chat_template("<|turn>user\n", "<|image|>", "<turn|>\n<|turn>model\n"),
    )
    text = {
        "vocab_size": len(tokenizer),
        "vocab_size_per_layer_input": len(tokenizer),
        "hidden_size_per_layer_input": 12,
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "sliding_window": GEMMA_WINDOW,
        "global_head_dim": 16,
        "use_bidirectional_attention": "vision",
        "final_logit_softcapping": 3.0,
    }
    tower = {"num_key_value_heads": 1, "patch_size": 4, "pooling_kernel_size": 2}
    config = t.Gemma4Config(
        vision_config=TOWER | tower | {"position_embedding_size": 64},
        text_config=DECODER | text,
        **{f"{n}_token_id": tokenizer.convert_tokens_to_ids(m) for n, m in marks.items()},
    )
    _save(folder, config, processor)


def paligemma(folder, **text):
    tokenizer = byte_level_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<bos>"})
    images = t.SiglipImageProcessor(size={"height": 48, "width": 48}, image_seq_length=36)
    processor = t.PaliGemmaProcessor(images, tokenizer)
    config = t.PaliGemmaConfig(
        vision_config=TOWER | {"image_size": 48, "patch_size": 8, "vision_use_head": False},
        text_config=DECODER | {"model_type": "gemma", "vocab_size": len(tokenizer)} | text,
        image_token_index=processor.image_token_id,
        projection_dim=32,
        hidden_size=32,
    )
    _save(folder, config, processor)


def paligemma2(folder):
    """Gemma 2 caps its attention scores and its logits, and has a sliding window."""
    caps = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}
    paligemma(
        folder, model_type="gemma2", query_pre_attn_scalar=4, sliding_window=GEMMA_WINDOW, **caps
    )


def mistral3(folder):
    """A model with no family of its own. Its template writes the date, and no space to answer."""
    tokenizer = byte_level_tokenizer("[INST]", "[/INST]", "[IMG]", "[IMG_BREAK]", "[IMG_END]")
    template = chat_template("[INST]", "[IMG]", "[/INST]")
    answer = "{% if messages[1] %}{{ messages[1]['content'][0]['text'] }}{% endif %}"
    processor = t.PixtralProcessor(
        t.PixtralImageProcessor(size={"longest_edge": 48}, patch_size=4),
        tokenizer,
        patch_size=4,
        spatial_merge_size=2,
        chat_template="Today is {{ strftime_now('%Y-%m-%d') }}." + template + answer,
    )
    config = t.Mistral3Config(
        vision_config=TOWER | {"model_type": "pixtral", "image_size": 48, "patch_size": 4},
        text_config=DECODER | {"model_type": "mistral", "vocab_size": len(tokenizer)},
        image_token_index=processor.image_token_id,
    )
    _save(folder, config, processor)


def medgemma(folder):
    marks = {"boi": "<start_of_image>", "eoi": "<end_of_image>", "image": "<image_soft_token>"}
    tokenizer = t.LlamaTokenizer.from_pretrained(
        sentencepiece_folder(folder / "vocabulary"),
        extra_special_tokens={f"{name}_token": mark for name, mark in marks.items()},
        legacy=False,
    )
    tokenizer.add_tokens(["<start_of_turn>", "<end_of_turn>"], special_tokens=True)
    processor = t.Gemma3Processor(
        t.Gemma3ImageProcessor(size={"height": 48, "width": 48}),
        tokenizer,
        image_seq_length=36,
        chat_template=chat_template(
            "<s><start_of_turn>user\n", marks["boi"], "<end_of_turn>\n<start_of_turn>model\n"
        ),
    )
    windows = {
        "sliding_window": GEMMA_WINDOW,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    }
    config = t.Gemma3Config(
        vision_config=TOWER | {"image_size": 48, "patch_size": 4},
        text_config=DECODER | windows | {"vocab_size": len(tokenizer), "query_pre_attn_scalar": 5},
        mm_tokens_per_image=36,
        **{f"{n}_token_index": tokenizer.convert_tokens_to_ids(m) for n, m in marks.items()},
    )
    _save(folder, config, processor)


def _clip():
    return t.CLIPVisionConfig(**TOWER, image_size=56, patch_size=7, hidden_act="quick_gelu")


def _clip_sizes():
    return {"size": {"shortest_edge": 56}, "crop_size": {"height": 56, "width": 56}}


def _llava_parts(folder):
    tokenizer = t.LlamaTokenizer.from_pretrained(sentencepiece_folder(folder / "vocabulary"))
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    processor = {
        "tokenizer": tokenizer,
        "patch_size": 7,
        "vision_feature_select_strategy": "default",
        "num_additional_image_tokens": 1,
        "chat_template": chat_template("USER: ", "<image>\n", " ASSISTANT:"),
    }
    config = {
        "vision_config": _clip(),
        "text_config": t.LlamaConfig(**DECODER, vocab_size=len(tokenizer)),
        "image_token_index": tokenizer.convert_tokens_to_ids("<image>"),
    }
    return config, processor


def llava(folder):
    config, processor = _llava_parts(folder)
    images = t.CLIPImageProcessor(**_clip_sizes())
    _save(folder, t.LlavaConfig(**config), t.LlavaProcessor(images, **processor))


def llava_next(folder):
    config, processor = _llava_parts(folder)
    tiles = {"image_grid_pinpoints": [[56, 112], [112, 56], [112, 112]]}
    images = t.LlavaNextImageProcessor(**_clip_sizes(), **tiles)
    _save(folder, t.LlavaNextConfig(**config, **tiles), t.LlavaNextProcessor(images, **processor))


def llava_onevision(folder):
    """As in the real one, patches do not fill a tile, and many tiles' tokens are scaled down."""
    tokenizer = byte_level_tokenizer("<|im_start|>", "<|im_end|>", "<image>", "<video>")
    tiles = {"image_grid_pinpoints": [[58, 116], [116, 58], [174, 116]]}
    same = {"vision_aspect_ratio": "anyres_max_3", "vision_feature_select_strategy": "full"}
    processor = t.LlavaOnevisionProcessor(
        t.LlavaOnevisionImageProcessor(size={"height": 58, "width": 58}, **tiles),
        tokenizer,
        t.LlavaOnevisionVideoProcessor(size={"height": 58, "width": 58}),
        num_image_tokens=49,
        chat_template=chat_template("<|im_start|>user ", "<image>\n", _QWEN_ANSWER),
        **same,
    )
    tower = {"model_type": "siglip_vision_model", "image_size": 58, "patch_size": 8}
    config = t.LlavaOnevisionConfig(
        vision_config=TOWER | tower | {"vision_use_head": False},
        text_config=DECODER | {"model_type": "qwen2", "vocab_size": len(tokenizer)},
        image_token_index=processor.image_token_id,
        video_token_index=processor.video_token_id,
        **tiles,
        **same,
    )
    _save(folder, config, processor)


def original_parts(kind, vocabulary):
    """A language model, a CLIP tower and a projector, as LLaVA's own code holds them."""
    torch.manual_seed(0)
    config = t.AutoConfig.for_model(kind, **DECODER, vocab_size=vocabulary, rope_theta=50.0)
    linear = torch.nn.Linear
    projector = torch.nn.Sequential(linear(64, 32), torch.nn.GELU(), linear(32, 32))
    return t.AutoModelForCausalLM.from_config(config), t.CLIPVisionModel(_clip()), projector


def _original(folder, kind, vocabulary):
    language, tower, projector = original_parts(kind, vocabulary)
    weights = dict(language.state_dict())
    for name, value in tower.state_dict().items():
        name = name.removeprefix("vision_model.")
        weights[f"model.vision_tower.vision_tower.vision_model.{name}"] = value
    weights |= {f"model.mm_projector.{n}": v for n, v in projector.state_dict().items()}
    names = sorted(weights)
    for shard in (0, 1):
        path = folder / f"model-0000{shard + 1}-of-00002.safetensors"
        save_file({name: weights[name] for name in names[shard::2]}, path)
    config = DECODER | {
        "model_type": f"llava_{kind}",
        "vocab_size": vocabulary,
        "rope_theta": 50.0,
        "sliding_window": None,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
        "image_aspect_ratio": "pad",
        "mm_hidden_size": 64,
        "mm_projector_type": "mlp2x_gelu",
        "mm_vision_select_layer": -2,
        "mm_vision_tower": "openai/clip-vit-large-patch14-336",
    }
    (folder / "config.json").write_text(json.dumps(config))


def llava_med(folder):
    _original(sentencepiece_folder(folder), "mistral", 32_000)


def huatuo(folder):
    tokenizer = byte_level_tokenizer()
    tokenizer.save_pretrained(folder)
    _original(folder, "qwen2", len(tokenizer))


FAMILIES = {f.__name__: f for f in (smolvlm, qwen25, qwen3, medgemma, llava, llava_med, huatuo)}
NEWER_FAMILIES = {
    f.__name__: f
    for f in (smolvlm2, internvl, qwen3_moe, qwen35, gemma4, paligemma, llava_next, llava_onevision)
}
BUILDERS = FAMILIES | NEWER_FAMILIES | {f.__name__: f for f in (mistral3, paligemma2, gpt_oss)}
