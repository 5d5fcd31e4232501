from dataclasses import replace

import numpy as np
import pytest
import torch

from counterprobe.grounding import Ablate, Knockout, Patch, Variant, cosine_distance
from counterprobe.grounding.method.edits import masked
from counterprobe.grounding.method.spans import matched_spans
from counterprobe.grounding.model.engine.fast import FastEngine
from counterprobe.grounding.model.engine.passes import NoAttention, Pass, compare
from counterprobe.grounding.model.engine.plain import PlainEngine
from counterprobe.grounding.settings import INSTRUCTIONS
from tests.grounding.scenes import SIZES, picture
from tests.grounding.tiny_models import FAMILIES, GEMMA_WINDOW

QUESTIONS = ("Is there a cat in the image?", "Is there a cat?", "Can you see a cat, or a dog?")
CANDIDATES = [(40,), (41, 42, 43), (41, 44), (45, 46)]


def prompt_on(model, size=SIZES[0], seed=0, question=QUESTIONS[0]):
    return model.prompt(picture(size, seed), question, INSTRUCTIONS["localization"])


def passes_on(model, size, mode="zero", seed=0):
    """For each question the clean pass, and then masks of words and of image tokens."""
    shown, passes = picture(size, seed), []
    for question in QUESTIONS:
        prompt = model.prompt(shown, question, INSTRUCTIONS["localization"])
        label, others = matched_spans(prompt.tokens, "cat", 2, np.random.default_rng(0))
        image = prompt.image_tokens.tolist()
        masks = [label, *others, (image[3], image[5]), (image[-1],)]
        passes.append(Pass(prompt, states=True, attention=True))
        passes += [Pass(prompt, masked(mask, mode).edits, states=True) for mask in masks]
    return passes


def edits_in_windows(model, size=SIZES[0]):
    """Knockouts and patches that start at every layer, on answers of several tokens."""
    prompt, other = prompt_on(model, size), prompt_on(model, size, seed=1)
    image, label = prompt.image_tokens.tolist(), prompt.tokens.of_label("cat")
    last = prompt.inputs["input_ids"].shape[1]
    text, answer = range(image[-1] + 1, last + 3), range(last, last + 3)
    shown, blank = Variant(Ablate([0])), Variant(Ablate(label))
    donors = {shown: Pass(other), blank: Pass(prompt, blank.edits)}
    edits = [
        (),
        (Knockout(image, text, [1]),),
        (Knockout(image[-9:], text, [2, 3]),),
        (Knockout(label, answer, [3]),),
        (Knockout(image[:4], image[2:], [2]),),
        (Knockout([last], answer[1:], [2]), Knockout(label, text, [3])),
        (Patch(image, [2, 3], shown),),
        (Patch(image[-5:], [2], shown), Knockout(image[-2:], text, [2])),
        (Patch([*label, last + 1], [1, 3], blank), Ablate(image[:2], "mean")),
    ]
    wanted = {"lead_in": (39,), "candidates": CANDIDATES, "states": True, "attention": True}
    return [
        Pass(prompt, own, {e.donor: donors[e.donor] for e in own if isinstance(e, Patch)}, **wanted)
        for own in edits
    ]


def fault(model, passes, batch_size=None):
    with model.reusing_image_work(2):
        fast = FastEngine(model, batch_size).read(passes)
        return compare(fast, PlainEngine(model).read(passes), model.dtype).fault


@pytest.mark.parametrize("mode", ["zero", "mean", "knockout"])
@pytest.mark.parametrize("family", [*FAMILIES, "llava_next", "mistral3"])
def test_fast_equals_plain_on_images_of_different_sizes_in_a_row(load, family, mode):
    model = load(family)
    # The smaller batches make later passes read keys and values that earlier ones left.
    for size, batch_size in zip(SIZES[:3], (None, 150, 1), strict=True):
        passes = passes_on(model, size, mode)
        assert passes[0].prompt.inputs["input_ids"].shape[1] > 2 * GEMMA_WINDOW
        assert fault(model, passes, batch_size) is None


@pytest.mark.parametrize("family", FAMILIES)
def test_fast_equals_plain_for_edits_in_windows_of_layers(load, family):
    model = load(family)
    passes = edits_in_windows(model)
    with model.reusing_image_work(2):
        plain = PlainEngine(model).read(passes)
    assert len({reading.log_p.tobytes() for reading in plain}) > 6
    for batch_size in (None, 40, 1):
        fast = FastEngine(model, batch_size).read(passes)
        assert compare(fast, plain, model.dtype).fault is None
        for ours, theirs in zip(fast, plain, strict=True):
            np.testing.assert_allclose(ours.log_p, theirs.log_p, atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_generation_equals_transformers_greedy_search_with_and_without_an_image(load, family):
    model = load(family)
    prompts = [prompt_on(model), model.prompt(None, QUESTIONS[1], ""), prompt_on(model, SIZES[1])]
    passes = [Pass(prompt, generate=4) for prompt in prompts]
    fast, plain = (engine(model).read(passes) for engine in (FastEngine, PlainEngine))
    assert [r.generated for r in fast] == [r.generated for r in plain]
    assert max(len(reading.generated) for reading in fast) == 4


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_fast_equals_plain_in_half_precision(load, dtype):
    model = load("smolvlm", dtype=dtype)
    assert fault(model, passes_on(model, SIZES[0])) is None
    logits = torch.tensor(FastEngine(model).read([Pass(prompt_on(model), states=True)])[0].logits)
    assert (logits != logits.to(getattr(torch, dtype))).float().mean() > 0.9


@pytest.mark.skipif(not torch.accelerator.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("family", FAMILIES)
def test_fast_equals_plain_on_a_gpu(load, family):
    model = load(family, device="auto", dtype="float32")
    for mode in ("zero", "mean", "knockout"):
        assert fault(model, passes_on(model, SIZES[0], mode)) is None
    assert fault(model, edits_in_windows(model)) is None


@pytest.mark.parametrize("family", FAMILIES)
def test_attention_is_the_last_row_of_full_eager_attention(load, family):
    model = load(family)
    # A short prompt, so that Gemma's window still reaches part of the image.
    prompt = model.prompt(picture(SIZES[0]), "cat?", "")
    ours = FastEngine(model).read([Pass(prompt, attention=True)])[0].attention
    model.network.set_attn_implementation("eager")
    try:
        with torch.inference_mode():
            full = model.network(**prompt.inputs, output_attentions=True).attentions
    finally:
        model.network.set_attn_implementation("sdpa")
    expected = torch.stack(full)[:, 0, :, -1].numpy()[:, :, prompt.image_tokens]
    assert expected.sum(axis=(1, 2)).min() > 0
    np.testing.assert_allclose(ours, expected, rtol=1e-3, atol=1e-7)


@pytest.mark.parametrize("mode", ["zero", "mean"])
@pytest.mark.parametrize("family", ["smolvlm", "medgemma", "qwen3"])
def test_a_word_mask_equals_a_hook_on_the_token_embedding(load, family, mode):
    model = load(family)
    one = passes_on(model, SIZES[0], mode)[1]
    embedding = model.network.get_input_embeddings()
    scale = model.decoder.config.hidden_size**0.5 if family == "medgemma" else 1
    fill = embedding.weight.mean(dim=0) * scale if mode == "mean" else 0

    def overwrite(_, __, output):
        output[0, list(one.edits[0].tokens)] = fill

    with torch.no_grad(), embedding.register_forward_hook(overwrite):
        output = model.network(**one.prompt.inputs, output_hidden_states=True)
    expected = torch.stack(output.hidden_states[1:])[:, 0, -1]
    ours = FastEngine(model).read([one])[0]
    np.testing.assert_allclose(ours.states, expected, atol=2e-4)
    np.testing.assert_allclose(ours.logits, output.logits[0, -1], atol=2e-4)


def test_a_knockout_in_every_layer_equals_transformers_own_attention_mask(load):
    model = load("smolvlm")
    prompt = prompt_on(model)
    visible = torch.ones_like(prompt.inputs["input_ids"])
    visible[0, list(label := prompt.tokens.of_label("cat"))] = 0
    with torch.no_grad():
        expected = model.network(**prompt.inputs | {"attention_mask": visible}).logits[0, -1]
    ours = FastEngine(model).read([Pass(prompt, (Knockout(label),), states=True)])[0]
    np.testing.assert_allclose(ours.logits, expected, atol=2e-4)


def test_patching_the_whole_image_in_every_layer_gives_the_donors_answer(load):
    model = load("qwen3")
    own, other, donor = prompt_on(model), prompt_on(model, seed=1), Variant(Ablate([0]))
    patch = Patch(own.image_tokens.tolist(), None, donor)
    passes = [Pass(own), Pass(other), Pass(own, (patch,), {donor: Pass(other)})]
    before, wanted, patched = FastEngine(model).read([replace(p, states=True) for p in passes])
    np.testing.assert_allclose(patched.logits, wanted.logits, atol=1e-5)
    assert np.abs(before.logits - wanted.logits).max() > 1e-3


def test_a_donor_fills_with_the_mean_of_its_whole_image(load):
    model = load("smolvlm")
    prompt = prompt_on(model)
    early = prompt.image_tokens[:3]
    donor = Variant(Ablate(early, "mean"))
    donors = {donor: Pass(prompt, donor.edits)}
    assert fault(model, [Pass(prompt, (Patch(early, [2], donor),), donors, states=True)]) is None


def image_leak(model, mode, engine=FastEngine):
    """How far apart two images' states are with every image token masked."""
    prompts = [prompt_on(model, seed=seed) for seed in (1, 2)]
    hidden = masked(prompts[0].image_tokens.tolist(), mode).edits
    passes = [Pass(prompt, edits, states=True) for prompt in prompts for edits in ((), hidden)]
    states = np.stack([reading.states for reading in engine(model).read(passes)])
    seen, hidden = cosine_distance(states[:2], states[2:]).max(axis=1)
    assert seen > 1e-6
    return hidden


@pytest.mark.parametrize("mode", ["zero", "knockout"])
@pytest.mark.parametrize("family", FAMILIES)
def test_masking_every_image_token_hides_the_image(load, family, mode):
    assert image_leak(load(family), mode) < 1e-12


def test_qwen3s_later_features_leak_unless_they_are_masked_too(load, monkeypatch):
    model = load("qwen3")
    monkeypatch.setattr(model.family, "later_features", lambda _: [])
    monkeypatch.setattr(model.family, "later_arguments", lambda _: {})
    assert image_leak(model, "zero", PlainEngine) > 1e-6


def test_cutting_inside_gemmas_image_is_caught(load, monkeypatch):
    model = load("medgemma")
    monkeypatch.setattr(model.family, "attends_both_ways_in_image", False)
    assert fault(model, passes_on(model, SIZES[0]))


def test_a_layer_without_attention_is_noticed_whatever_the_numbers_say(load, monkeypatch):
    model = load("smolvlm")
    prompt, attention = prompt_on(model), model.decoder.layers[1].self_attn
    monkeypatch.setattr(attention, "forward", lambda hidden_states, **_: (hidden_states * 0, None))
    with pytest.raises(NoAttention, match="layer 2"):
        FastEngine(model).read([Pass(prompt, states=True)])
    PlainEngine(model).read([Pass(prompt, (Knockout([5], None, [1, 3]),), states=True)])
    with pytest.raises(NoAttention, match="layer 2"):
        PlainEngine(model).read([Pass(prompt, (Knockout([5]),), states=True)])


@pytest.mark.parametrize(
    ("family", "needed"), [("medgemma", "token_type_ids"), ("qwen25", "mm_token_type_ids")]
)
def test_the_model_is_told_which_tokens_are_the_image(load, family, needed):
    prompt = prompt_on(load(family))
    assert np.array_equal(np.flatnonzero(prompt.inputs[needed][0]), prompt.image_tokens)


def test_an_image_is_encoded_once_and_each_token_decoded_once(load):
    model = load("smolvlm")
    encodings, decoded = [], []
    tower, layer = model.network.model.vision_model, model.decoder.layers[0]
    with (
        tower.register_forward_hook(lambda *_: encodings.append(1)),
        layer.register_forward_pre_hook(lambda _, args: decoded.append(args[0].shape[1])),
        model.reusing_image_work(),
    ):
        passes = passes_on(model, SIZES[0], seed=7)
        FastEngine(model).read(passes)
    prefixes, suffixes = set(), 0
    for one in passes:
        ids = one.prompt.inputs["input_ids"][0].tolist()
        prefixes |= {tuple(ids[: end + 1]) for end in range(len(ids))}
        suffixes += sum(len(ids) - edit.tokens[0] for edit in one.edits)
    assert (len(encodings), sum(decoded)) == (1, len(prefixes) + suffixes)


def test_a_variant_is_computed_only_from_its_first_changed_token_and_layer(load):
    model = load("smolvlm")
    prompt, other, donor = prompt_on(model), prompt_on(model, seed=1), Variant(Ablate([0]))
    image, length = prompt.image_tokens.tolist(), prompt.inputs["input_ids"].shape[1]
    text = range(image[-1] + 1, length)
    passes = [
        Pass(prompt, (Knockout(image, text, [2]),)),
        Pass(prompt, (Knockout(image, [length - 1], [3]),)),
        Pass(prompt, (Patch(image, [3], donor),), {donor: Pass(other)}),
    ]
    counts = []
    hooks = [
        layer.mlp.register_forward_pre_hook(lambda _, args: counts.append(args[0].shape[1]))
        for layer in model.decoder.layers
    ]
    FastEngine(model).read(passes)
    for hook in hooks:
        hook.remove()
    clean = length + image[-1] + 1
    assert counts == [clean, clean + len(text), clean + 2 * len(text) + 1]


def test_remembered_image_work_is_not_reused_for_another_image(load):
    model = load("smolvlm")
    with model.reusing_image_work():
        readings = [FastEngine(model).read(passes_on(model, SIZES[0], seed=s)) for s in (1, 2)]
    fresh = PlainEngine(model).read(passes_on(model, SIZES[0], seed=2))
    assert compare(readings[1], fresh, "float32").fault is None
    assert compare(readings[0], fresh, "float32").fault


def test_running_out_of_memory_halves_the_batch_and_goes_on_and_recovers(load):
    model = load("smolvlm")
    passes = passes_on(model, SIZES[0])
    expected, most = FastEngine(model).read(passes), 130

    def small_memory(_, args):
        if args[0].shape[1] > most:
            raise torch.OutOfMemoryError("CUDA out of memory")

    engine = FastEngine(model, 4096)
    with model.decoder.layers[1].register_forward_pre_hook(small_memory):
        readings = engine.read(passes)
        assert 40 < (reduced := engine.batch_size) < 260
        most = 1
        with pytest.raises(torch.OutOfMemoryError):
            engine.read(passes)
    assert compare(readings, expected, "float32").fault is None
    assert engine.batch_size == reduced
    for _ in range(7):
        engine.read(passes[:1])
    assert engine.batch_size == 4096
