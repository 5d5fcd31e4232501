import json
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import peft
import pytest
import sentencepiece
import torch
import transformers
from PIL import Image, ImageDraw
from safetensors.torch import load_file, save_file

from counterprobe import InputError
from counterprobe.grounding import check_model
from counterprobe.grounding.data.unusable import Unusable
from counterprobe.grounding.method.answers import Expected
from counterprobe.grounding.method.regions import Grid
from counterprobe.grounding.model import vision_language
from counterprobe.grounding.model.answering import Speller
from counterprobe.grounding.model.checks import _without_attention
from counterprobe.grounding.model.engine.fast import FastEngine
from counterprobe.grounding.model.engine.passes import Pass
from counterprobe.grounding.model.engine.plain import PlainEngine
from counterprobe.grounding.model.families.llava import Llava
from counterprobe.grounding.model.families.qwen import Qwen3
from counterprobe.grounding.model.families.square import SmolVLM
from counterprobe.grounding.model.vision_language import VisionLanguageModel, open_model
from counterprobe.grounding.settings import ModelSettings
from counterprobe.models.hub import locate_model
from tests.grounding.scenes import picture
from tests.grounding.tiny_models import (
    BUILDERS,
    FAMILIES,
    NEWER_FAMILIES,
    SENTENCEPIECE,
    original_parts,
)


def outcomes(folder, **options):
    return {check.name: check.outcome for check in check_model(folder, device="cpu", **options)}


def ask(model, size=(200, 120), question="Is there a cat?"):
    return model.prompt(picture(size), question, "")


def logits(folder, **options):
    source = locate_model(folder, options.get("base_model"))
    model = VisionLanguageModel(source, ModelSettings(device="cpu", **options))
    return PlainEngine(model).read([Pass(ask(model), states=True)])[0].logits


@pytest.mark.parametrize(
    ("family", "options"),
    [*((family, {"tiling": True}) for family in FAMILIES), ("llava", {"pad_square": True})],
)
def test_check_passes(tiny, family, options):
    assert list(outcomes(tiny(family), **options).values()) == ["passed"] * 6


def test_an_unknown_family_passes_what_words_need(tiny):
    assert list(outcomes(tiny("mistral3")).values()) == ["passed"] * 5 + ["skipped"]


def test_check_catches_a_wrong_geometry(tiny, monkeypatch):
    monkeypatch.setattr(Llava, "grid", lambda _, size, *__: Grid.stretched(8, 8, size))
    assert outcomes(tiny("llava"))["a painted patch changes the expected tokens"] == "failed"


def test_check_catches_image_features_that_escape_the_mask(tiny, monkeypatch):
    monkeypatch.setattr(Qwen3, "later_features", lambda *_: [])
    monkeypatch.setattr(Qwen3, "later_arguments", lambda *_: {})
    found = outcomes(tiny("qwen3"))
    assert found["masking every image token hides the image"] == "failed"
    assert found["fast equals plain"] == "failed"


@pytest.mark.parametrize("family", ["smolvlm", "llava_med"])
def test_a_model_spread_over_devices_passes(tiny, family):
    assert set(outcomes(tiny(family), device_map="auto").values()) == {"passed"}


@pytest.mark.parametrize("family", ["smolvlm", "llava_med"])
def test_missing_weights_are_an_error(tiny, tmp_path, family):
    folder = shutil.copytree(tiny(family), tmp_path / "model")
    for path in folder.glob("*.safetensors"):
        kept = {n: w for n, w in load_file(path).items() if "layers.1.mlp.up_proj" not in n}
        save_file(kept, path.with_suffix(".new"), {"format": "pt"})
        path.with_suffix(".new").replace(path)
    with pytest.raises(InputError, match=r"lacks 1 of the model's weights.*up_proj"):
        check_model(folder)


def test_a_llava_saved_before_processors_counted_image_tokens(tiny, tmp_path):
    folder = shutil.copytree(tiny("llava"), tmp_path / "model")
    config = json.loads((folder / "processor_config.json").read_text())
    for key in ("patch_size", "vision_feature_select_strategy", "num_additional_image_tokens"):
        del config[key]
    (folder / "processor_config.json").write_text(json.dumps(config))
    np.testing.assert_array_equal(logits(folder), logits(tiny("llava")))


def test_gemma_gets_one_bos(load):
    model = load("medgemma")
    assert ask(model).inputs["input_ids"][0].tolist().count(model.tokenizer.bos_token_id) == 1


def test_max_pixels_bounds_qwens_grid(load):
    grid = ask(load("qwen25", max_pixels=12 * 28 * 28), (400, 300)).grid
    assert (grid.rows, grid.columns) == (3, 4)


@pytest.mark.parametrize("family", sorted(BUILDERS.keys() - {"llava_med", "huatuo"}))
def test_the_model_sees_an_image_as_its_own_processor_shows_it(load, family):
    model, image = load(family, tiling=True), picture((300, 130))
    prompt = model.prompt(image, "Is there a cat?", "")
    own = model.family.processor(text=[prompt.text.removesuffix("\n")], images=[[image]])
    np.testing.assert_array_equal(prompt.inputs["pixel_values"], own["pixel_values"])
    assert (prompt.grid is None) == (family == "mistral3")
    fewer = len(ask(load(family, tiling=False), image.size).image_tokens) < len(prompt.image_tokens)
    assert fewer == (family in ("smolvlm", "smolvlm2", "internvl", "gpt_oss"))


@pytest.mark.parametrize(("own", "tokens"), [({"do_image_splitting": False}, 1), ({}, 5)])
def test_a_users_processor_tiles_as_it_was_told_to(tiny, own, tokens):
    network = loaded(tiny("smolvlm"))[0]
    processor = transformers.AutoProcessor.from_pretrained(tiny("smolvlm"), **own)
    with open_model(network, ModelSettings(tiling=True), processor) as model:
        assert len(ask(model).image_tokens) == 36 * tokens and ask(model).grid.rows == 6


def test_a_cpu_uses_float32_whatever_the_checkpoint_says(load):
    assert load("llava_med").network.dtype == torch.float32


def test_llava_med_equals_its_parts_put_together_by_hand(tiny):
    """The oracle shares no code with the loader: SentencePiece itself, and three torch modules."""
    language, tower, projector = original_parts("mistral", 32_000)
    pieces = sentencepiece.SentencePieceProcessor(str(SENTENCEPIECE))
    before, after = [1, *pieces.encode("[INST] ")], pieces.encode("\nIs there a cat? [/INST]")
    square = Image.new("RGB", (200, 200), (122, 116, 104))
    square.paste(picture((200, 120)), (0, 40))
    sizes = {"size": {"shortest_edge": 56}, "crop_size": {"height": 56, "width": 56}}
    pixels = transformers.CLIPImageProcessor(**sizes)(square, return_tensors="pt").pixel_values
    embed = language.get_input_embeddings()
    with torch.no_grad():
        image = projector(tower(pixels, output_hidden_states=True).hidden_states[-2][0, 1:])
        whole = torch.cat([embed(torch.tensor(before)), image, embed(torch.tensor(after))])
        expected = language(inputs_embeds=whole[None]).logits[0, -1]
    np.testing.assert_allclose(logits(tiny("llava_med")), expected, atol=1e-4)


def test_huatuos_prompt_has_no_bos_and_no_marks(load):
    model = load("huatuo")
    prompt = ask(model, question="<s>Is there a cat<image>?</s>")
    ids = np.delete(prompt.inputs["input_ids"][0].numpy(), prompt.image_tokens)
    assert model.tokenizer.decode(ids) == "<|user|>\n\nIs there a cat?\n<|assistant|>\n"


@pytest.mark.parametrize("kind", ["projector", "lora"])
def test_an_adapter_over_its_base_equals_the_merged_checkpoint(tiny, tmp_path, kind):
    whole = shutil.copytree(tiny("huatuo"), tmp_path / "whole")
    weights = {n: w.clone() for p in whole.glob("*.safetensors") for n, w in load_file(p).items()}
    base, adapter, clip = (shutil.copytree(whole, tmp_path / name) for name in "bac")
    for path in tmp_path.glob("[bac]/*.safetensors"):
        path.unlink()
    prefix = "model.vision_tower.vision_tower."
    tower = {n.removeprefix(prefix): weights.pop(n) for n in list(weights) if prefix in n}
    torch.save(tower, clip / "pytorch_model.bin")
    (clip / "config.json").write_text("{}")
    config = json.loads((whole / "config.json").read_text()) | {"mm_vision_tower": str(clip)}
    (adapter / "config.json").write_text(json.dumps(config))
    projector = {name: weights.pop(name) for name in list(weights) if "mm_projector" in name}
    if kind == "projector":
        torch.save(projector, adapter / "mm_projector.bin")
    else:
        wrapped = {f"base_model.model.{name}": value for name, value in projector.items()}
        torch.save(wrapped, adapter / "non_lora_trainables.bin")
        layer, down, up = "model.layers.0.self_attn.q_proj", torch.randn(2, 32), torch.randn(32, 2)
        weights[f"{layer}.weight"] -= 3 * up @ down
        parts = {
            f"base_model.model.{layer}.lora_{x}.weight": w for x, w in (("A", down), ("B", up))
        }
        save_file(parts, adapter / "adapter_model.safetensors")
        (adapter / "adapter_config.json").write_text('{"r": 2, "lora_alpha": 6}')
    save_file(weights, base / "model.safetensors")
    np.testing.assert_allclose(logits(adapter, base_model=base), logits(whole), atol=1e-3)
    with pytest.raises(InputError, match="--base-model"):
        logits(adapter)


def yes_tokens(model):
    found = Speller(model).candidates(Expected("yes_no", "yes"), "")
    return [token for (token,) in found.tokens[: found.right]]


@pytest.mark.parametrize(
    ("family", "expected"), [("llava_med", {"▁Yes", "▁yes"}), ("qwen25", {"Yes", "yes"})]
)
def test_yes_is_spelt_as_it_would_follow_the_prompt(load, family, expected):
    model = load(family)
    assert set(model.tokenizer.convert_ids_to_tokens(yes_tokens(model))) == expected


@pytest.mark.parametrize("family", FAMILIES | NEWER_FAMILIES)
def test_a_prompt_without_an_image(load, family):
    model = load(family)
    prompt = model.prompt(None, "Is there a cat?", "Say yes or no.")
    assert prompt.grid is None and not len(prompt.image_tokens)
    assert bool(prompt.two_way) == (family == "paligemma")
    text = model.tokenizer.decode(prompt.inputs["input_ids"][0])
    assert "Is there a cat?" in text and "image" not in text and "vision" not in text
    assert model.network(**prompt.inputs).logits.isfinite().all()


def test_each_cell_of_an_untiled_grid_is_one_token(load):
    prompt = ask(load("medgemma"))
    assert prompt.cell_tokens([7, 2]) == tuple(prompt.image_tokens[[2, 7]])
    values = np.random.default_rng(0).random((2, 3, 36))
    np.testing.assert_array_equal(prompt.by_cell(values), values)
    assert list(map(list, prompt.two_way)) == [prompt.image_tokens.tolist()]


def loaded(folder):
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    return model, transformers.AutoProcessor.from_pretrained(folder)


def test_another_familys_processor_is_refused(tiny):
    with pytest.raises(InputError, match="own processor"):
        check_model(loaded(tiny("smolvlm"))[0], processor=loaded(tiny("llava"))[1])


def snapshot(model):
    return [
        {name: dict(v) if isinstance(v, dict) else id(v) for name, v in vars(module).items()}
        for module in model.modules()
    ], model.config.get_text_config()._attn_implementation


@pytest.mark.parametrize("wrapper", ["none", "compiled", "peft"])
def test_a_loaded_model_is_checked_and_left_as_it_was(tiny, wrapper):
    model, processor = loaded(tiny("qwen25"))
    if wrapper == "peft":
        lora = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
        model = peft.get_peft_model(model, lora)
    model = torch.compile(model) if wrapper == "compiled" else model
    before = snapshot(model)
    assert set(outcomes(model, processor=processor).values()) == {"passed"}
    with pytest.raises(KeyError), open_model(model, ModelSettings(), processor) as opened:
        opened.network(**ask(opened).inputs, output_hidden_states=True)
        raise KeyError
    assert snapshot(model) == before


def test_a_loaded_model_that_cannot_be_used_is_told_what_to_do(tiny):
    model, processor = loaded(tiny("smolvlm"))
    for given, options, message in [
        (model, {}, "needs its processor"),
        (model, {"processor": processor.tokenizer}, "AutoProcessor"),
        (model, {"processor": processor, "dtype": "bfloat16"}, "in float32 on cpu.*dtype="),
        (model, {"processor": processor, "device_map": "auto"}, "device_map="),
        (model.model, {"processor": processor}, "no output head"),
        (7, {}, "Hub name"),
    ]:
        with pytest.raises(InputError, match=message):
            check_model(given, **options)
    with pytest.raises(InputError, match=r"model\.eval\(\)"):
        check_model(model.train(), processor=processor)


def test_dropout_in_a_part_that_is_still_in_train_mode_is_refused(tiny):
    model, processor = loaded(tiny("smolvlm"))
    model.get_decoder().train().layers[1].self_attn.attention_dropout = 0.1
    with pytest.raises(InputError, match=r"model\.eval\(\)"):
        check_model(model, processor=processor)


@pytest.mark.parametrize("engine", [FastEngine, PlainEngine])
def test_autocast_does_not_round_a_float32_model(tiny, engine):
    network, processor = loaded(tiny("smolvlm"))
    autocast = partial(torch.autocast, "cpu", torch.bfloat16)
    # As accelerate leaves a model after training in mixed precision.
    network._original_forward = network.forward
    network.forward = trained = autocast()(network.forward)
    with autocast(), open_model(network, ModelSettings(), processor) as model:
        found = engine(model).read([Pass(ask(model), states=True)])[0].logits
    np.testing.assert_allclose(found, logits(tiny("smolvlm")), atol=1e-4)
    assert network.forward is trained


@pytest.mark.parametrize("switch", ["allow_tf32", "fp32_precision"])
def test_tf32_is_off_during_a_pass_and_on_again_afterwards(tiny, switch):
    matmul, cudnn, seen = torch.backends.cuda.matmul, torch.backends.cudnn, []
    if not hasattr(matmul, switch):
        pytest.skip("this torch has only the older switch")
    network, processor = loaded(tiny("smolvlm"))
    network.lm_head.register_forward_hook(
        lambda *_: seen.append(matmul.allow_tf32 or cudnn.allow_tf32)
    )
    try:
        setattr(matmul, switch, on := {"allow_tf32": True, "fp32_precision": "tf32"}[switch])
        with open_model(network, ModelSettings(), processor) as model:
            for engine in (FastEngine, PlainEngine):
                engine(model).read([Pass(ask(model), states=True)])
        assert getattr(matmul, switch) == on and cudnn.allow_tf32
    finally:
        torch.set_float32_matmul_precision("highest")
    assert seen == [False, False]


def test_a_users_hook_on_the_head_counts_in_a_choice_among_candidates(tiny):
    network, processor = loaded(tiny("smolvlm"))
    network.lm_head.register_forward_hook(lambda _, __, output: 3 * output)
    with open_model(network, ModelSettings(), processor) as model:
        passes = [Pass(ask(model), candidates=[(40,), (41,)], among_candidates=True)]
        fast, plain = (engine(model).read(passes)[0] for engine in (FastEngine, PlainEngine))
    np.testing.assert_allclose(fast.log_p, plain.log_p, atol=1e-4)


def test_an_adapter_that_is_switched_off_is_not_recorded(tiny):
    network, processor = loaded(tiny("smolvlm"))
    tuned = peft.get_peft_model(network, peft.LoraConfig(target_modules=["q_proj"]))
    with open_model(tuned, ModelSettings(), processor) as model:
        assert model.facts["adapter"] == "LORA"
        with tuned.disable_adapter():
            assert model.facts["adapter"] is None


def test_a_strip_that_no_patch_covers_lies_outside_the_grid(tiny):
    """SmolVLM-2.2B fits 27 patches of 14 pixels into 384, and here 6 of 8 go into 55."""
    network, processor = loaded(tiny("paligemma"))
    processor.image_processor.size = replace(processor.image_processor.size, height=55, width=55)
    with open_model(network, ModelSettings(), processor) as model:
        assert ask(model, (550, 110)).grid.view == pytest.approx((0, 0, 480, 96))


GEOMETRY = "a painted patch changes the expected tokens"


@pytest.mark.parametrize("move", [(1, 0), (-1, 0), (0, 1), (0, -1)])
def test_check_catches_a_grid_that_is_shifted_by_one_cell(tiny, monkeypatch, move):
    def shifted(_, size, *__):
        x, y = np.multiply(move, size) / 6
        return Grid(6, 6, (x, y, x + size[0], y + size[1]))

    monkeypatch.setattr(SmolVLM, "grid", shifted)
    failed = [
        check for check in check_model(tiny("smolvlm"), tiling=False) if check.outcome == "failed"
    ]
    assert [check.name for check in failed] == [GEOMETRY]
    assert "Use only the words" in failed[0].detail


def test_check_catches_a_transposed_grid(tiny):
    model, processor = loaded(tiny("smolvlm"))
    model.model.connector.register_forward_hook(
        lambda _, __, tokens: tokens.unflatten(1, (6, 6)).transpose(1, 2).flatten(1, 2)
    )
    assert outcomes(model, processor=processor)[GEOMETRY] == "failed"


@pytest.mark.parametrize("family", ["llava_next", "llava_onevision", "smolvlm", "internvl"])
@pytest.mark.parametrize("size", [(500, 200), (210, 400), (330, 480), (300, 290)])
def test_a_box_maps_to_the_overview_and_the_tiles_that_show_it(load, family, size):
    """The oracle is the encoder: with no attention, a token changes only with its own pixels."""
    model = load(family, tiling=True)
    box = np.multiply((0.55, 0.3, 0.7, 0.45), size * 2).tolist()
    image = picture(size)
    painted = image.copy()
    ImageDraw.Draw(painted).rectangle(box, fill=(255, 0, 255))
    prompts = [model.prompt(each, "Is there a cat?", "") for each in (image, painted)]
    with torch.no_grad(), _without_attention(model.network.config.vision_config):
        tokens = [model.network(**p.inputs, output_hidden_states=True) for p in prompts]
    change = (tokens[0].hidden_states[0] - tokens[1].hidden_states[0])[0].norm(dim=-1).numpy()
    prompt = prompts[0]
    masked = prompt.cell_tokens(np.flatnonzero(prompt.grid.cells([box])))
    changed = np.flatnonzero(change > 0.25 * change.max())
    overview = prompt.grid.rows * prompt.grid.columns
    overview *= 1 if family.startswith("llava") else -1
    assert changed.min() < prompt.image_tokens[overview] <= changed.max() or overview == -len(
        prompt.image_tokens
    )
    assert set(changed) <= set(masked) and len(masked) < len(prompt.image_tokens) / 4
    by_cell = prompt.by_cell(change[prompt.image_tokens])
    assert prompt.grid.cells([box]).flat[by_cell.argmax()]


def with_template(folder, tmp_path, ending):
    folder = shutil.copytree(folder, tmp_path / "model")
    with (folder / "chat_template.jinja").open("a") as file:
        file.write(ending)
    return VisionLanguageModel(locate_model(folder), ModelSettings(device="cpu"))


@pytest.mark.parametrize(
    "ending",
    [
        "{{ '<think>\\n' }}",
        "{{ '<think>\\n\\n</think>\\n\\n' if enable_thinking is false else '<think>\\n' }}",
    ],
)
def test_a_thinking_model_is_read_where_it_answers(tiny, tmp_path, ending):
    model = with_template(tiny("qwen3"), tmp_path, ending)
    text = model.tokenizer.decode(ask(model).inputs["input_ids"][0])
    assert text.endswith("assistant\n<think>\n\n</think>\n\n") and model.answer_gap == ""


@pytest.mark.parametrize(
    ("prompting", "answering", "ending", "gap"),
    [
        ("<thought></thought>", "", "<thought></thought>", ""),
        ("<think>", "<think></think>", "<think></think>", ""),
        ("<think>", "", "<think>\n\n</think>\n\n", ""),
        ("bot", "bot to=user<text>", "bot to=user<text>", ""),
        ("Bot:", "Bot: ", "Bot:", " "),
        ("Bot:", "Answer: ", "Bot:", " "),
    ],
)
def test_an_answer_starts_as_in_the_templates_own_turn(
    tiny, tmp_path, prompting, answering, ending, gap
):
    turn = f"{answering}{{{{ messages[1]['content'][0]['text'] }}}}"
    branches = f"{{% if add_generation_prompt %}}{prompting}{{% else %}}{turn}{{% endif %}}"
    model = with_template(tiny("qwen3"), tmp_path, branches)
    assert model.family.chat("?").endswith(f"assistant\n{ending}") and model.answer_gap == gap


@pytest.mark.parametrize(
    "text", ["messages[0]['content'][1]['text']", "messages[0]['content'][-1]['text']"]
)
def test_a_template_that_always_shows_one_image_serves_none_and_two(tiny, tmp_path, text):
    folder, image = shutil.copytree(tiny("qwen25"), tmp_path / "model"), picture((56, 56))
    markup = "<|vision_start|><|image_pad|><|vision_end|>"
    (folder / "chat_template.jinja").write_text(f"User: {markup}{{{{ {text} }}}} Answer:")
    model = VisionLanguageModel(locate_model(folder), ModelSettings(device="cpu"))
    for count in range(3):
        prompt = model.prompt([image] * count, "A cat?", "")
        assert (prompt.text, len(prompt.images)) == (f"User: {markup * count}A cat? Answer:", count)


@pytest.mark.parametrize("ending", ["{{ raise_exception('no') }}", "{{ 1 + messages }}", "{% if"])
def test_a_template_that_cannot_be_rendered_is_named(tiny, tmp_path, ending):
    with pytest.raises(InputError, match=r"chat template .* cannot ask.*--template"):
        with_template(tiny("qwen25"), tmp_path, ending)


def test_text_far_past_a_limit_is_refused_untokenised_and_the_image_is_not_blamed(
    load, monkeypatch
):
    model = load("qwen25")
    with pytest.raises(Unusable, match=r"past the limit of 32,768\. Shorten it"):
        ask(model, question="q" * 40_000)
    speller = Speller(model)
    monkeypatch.setattr(model.family, "inputs", None)
    monkeypatch.setattr(model.family, "text_tokens", None)
    with pytest.raises(Unusable, match="past the limit of 32,768"):
        ask(model, question="cat " * 500_000)
    with pytest.raises(Unusable, match="past the limit of 1,024"):
        speller.candidates(Expected("open", "cat " * 500_000), "")


def test_the_template_spells_the_answer_and_its_date_is_fixed(load):
    model = load("mistral3")
    assert model.answer_gap == "" and load("smolvlm").answer_gap == " "
    assert model.tokenizer.decode(yes_tokens(model)[:1]) == "Yes"
    assert model.family.chat("?").startswith("Today is 2025-01-01.")


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("qwen25", {"min_pixels": 200_704}, "above the largest image, of 47,040.*--max-pixels"),
        ("qwen25", {"min_pixels": 9000, "max_pixels": 8000}, "Raise --max-pixels"),
        ("qwen25", {"max_pixels": 512}, "counts an image's area"),
        ("smolvlm", {"max_pixels": 9000}, "--max-pixels has no effect"),
        ("smolvlm", {"template": "User: {text}"}, "needs this model's image token, <image>"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(tiny, family, options, message):
    with pytest.raises(InputError, match=message):
        check_model(tiny(family), **options)


@pytest.mark.parametrize("family", ["qwen25", "qwen35"])
def test_min_pixels_enlarges_a_small_image(load, family):
    pixels = load(family).family.token_pixels
    model = load(family, min_pixels=256 * pixels, max_pixels=300 * pixels)
    assert len(ask(model, (64, 64)).image_tokens) == 256


def test_a_large_image_is_warned_of_once_with_its_cost(tiny, caplog, monkeypatch):
    monkeypatch.setattr(vision_language, "_MANY_TOKENS", 40)
    monkeypatch.setattr(vision_language, "_ENOUGH_TOKENS", 20)
    model = VisionLanguageModel(locate_model(tiny("qwen25")), ModelSettings(device="cpu"))
    for size in ((100, 100), (1000, 600), (900, 600)):
        ask(model, size)
    (warning,) = [record.message for record in caplog.records if record.name == "counterprobe"]
    assert "60 tokens" in warning and "3 times" in warning and "--max-pixels 15680" in warning


def test_the_original_internvl_is_told_of_its_hf_checkpoint(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "internvl_chat"}')
    with pytest.raises(InputError, match="ends in -hf"):
        check_model(tmp_path)


def test_no_kernels_are_fetched_and_what_was_loaded_is_recorded(load, monkeypatch):
    model = load("smolvlm")
    assert not model.network.use_kernels
    assert model.facts["attention_implementation"] == "sdpa"
    assert model.facts["quantisation"] is model.facts["adapter"] is None
    awq = {"quant_method": "awq", "bits": 4}
    monkeypatch.setattr(model.network.config, "quantization_config", awq, raising=False)
    assert model.facts["quantisation"] == "awq, 4 bits"


def tune(folder, tmp_path, **options):
    """A random LoRA's own folder, and the folder of the model with it merged in."""
    model, processor = loaded(folder)
    targets = {"target_modules": ["q_proj", "down_proj"], "init_lora_weights": False, "r": 2}
    tuned = peft.get_peft_model(model, peft.LoraConfig(**targets | options))
    if "init_lora_weights" in options:
        for name, weight in tuned.named_parameters():
            weight.data += 0.1 * ("lora_B" in name)
    tuned.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    tuned.merge_and_unload().save_pretrained(tmp_path / "merged")
    processor.save_pretrained(tmp_path / "merged")
    return tmp_path / "adapter", tmp_path / "merged"


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("smolvlm", {"target_modules": ["q_proj", "embed_tokens", "lm_head"]}),
        ("qwen3", {"use_dora": True}),
        ("qwen25", {"init_lora_weights": "pissa"}),
        ("llava", {"init_lora_weights": "olora"}),
        ("internvl", {"modules_to_save": ["linear_1"]}),
    ],
)
def test_a_peft_adapter_equals_the_merged_model(tiny, tmp_path, family, options):
    adapter, merged = tune(tiny(family), tmp_path, **options)
    expected = logits(merged)
    assert np.abs(expected - logits(tiny(family))).max() > 0.01
    np.testing.assert_allclose(logits(adapter), expected, atol=1e-4)
    beside = shutil.copytree(tiny(family), tmp_path / "beside")
    shutil.copytree(adapter, beside, dirs_exist_ok=True)
    np.testing.assert_allclose(logits(beside), expected, atol=1e-4)
    assert set(outcomes(adapter).values()) == {"passed"}


def test_an_adapter_saved_under_transformers_4s_names(tiny, tmp_path):
    adapter, merged = tune(tiny("qwen25"), tmp_path, target_modules=["q_proj"])
    path = adapter / "adapter_model.safetensors"
    save_file(
        {n.replace(".language_model", ""): w.clone() for n, w in load_file(path).items()}, path
    )
    np.testing.assert_allclose(logits(adapter), logits(merged), atol=1e-4)


def test_an_adapters_base_may_have_moved_and_counts_in_its_identity(tiny, tmp_path):
    base = shutil.copytree(tiny("smolvlm"), tmp_path / "base")
    adapter, merged = tune(base, tmp_path)
    identity = locate_model(adapter).identity
    base = base.rename(tmp_path / "moved")
    with pytest.raises(InputError, match=r"is an adapter for .*--base-model"):
        locate_model(adapter)
    assert (
        locate_model(adapter, base).identity == identity != locate_model(adapter, merged).identity
    )
    assert {check.outcome for check in check_model(adapter, base_model=base)} == {"passed"}
    with pytest.raises(InputError, match="--base-model has no effect"):
        check_model(merged, base_model=base)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda name, weight: {}, "1 of its weights are missing, such as .*lora_B"),
        (lambda name, weight: {name: weight[1:].clone()}, "1 of its weights have another shape"),
        (lambda name, weight: {name.replace(".0.", ".9."): weight}, "belong to no layer"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(tiny, tmp_path, damage, message):
    adapter, _ = tune(tiny("smolvlm"), tmp_path)
    weights = {n: w.clone() for n, w in load_file(adapter / "adapter_model.safetensors").items()}
    name = min(name for name in weights if "lora_B" in name)
    damaged = damage(name, weights.pop(name))
    save_file(weights | damaged, adapter / "adapter_model.safetensors")
    with pytest.raises(InputError, match=f"does not fit .*{message}"):
        check_model(adapter)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"base_model_name_or_path": "adapter"}, r"^\S+ is an adapter that names no base model"),
        ({"init_lora_weights": "pissa_niter_4"}, "'pissa_niter_4'.*cannot be repeated.*merge"),
        ({"peft_type": "NEWER"}, "cannot read the adapter.*NEWER.*upgrade peft"),
    ],
)
def test_an_adapter_with_a_wrong_config_is_refused(tiny, tmp_path, monkeypatch, change, message):
    path = tune(tiny("smolvlm"), tmp_path)[0] / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        check_model("adapter")


def test_an_adapter_needs_its_layers_and_peft(tiny, tmp_path, monkeypatch):
    adapter, _ = tune(tiny("qwen25"), tmp_path, target_modules=["qkv"])
    with pytest.raises(InputError, match=r"does not fit .*qkv"):
        check_model(adapter, base_model=tiny("smolvlm"))
    monkeypatch.setattr("counterprobe.models.hub.find_spec", lambda _: None)
    with pytest.raises(InputError, match=r"needs peft.*adapters"):
        check_model(adapter)
