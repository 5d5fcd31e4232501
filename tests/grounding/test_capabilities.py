"""Heads, repairs, several images and long answers, against oracles that share no code with them."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from transformers.video_utils import VideoMetadata

from counterprobe import InputError
from counterprobe.grounding import Ablate, Knockout, Patch, ReplaceImage, Variant
from counterprobe.grounding.data.shown import Clip
from counterprobe.grounding.data.unusable import Unusable
from counterprobe.grounding.method.edits import Contrast, NoiseImage
from counterprobe.grounding.model.engine.fast import FastEngine
from counterprobe.grounding.model.engine.passes import Pass, compare, prompt_length
from counterprobe.grounding.model.engine.plain import PlainEngine
from counterprobe.grounding.model.wording import Prompts, Wording
from tests.grounding.memory import peak_memory
from tests.grounding.scenes import SIZES, picture
from tests.grounding.tiny_models import BUILDERS

QUESTION = "Is there a cat?"
CANDIDATES = [(40,), (41, 42, 43), (41, 44), (45,)]
VCD = Variant(Contrast(Variant(NoiseImage())))
ENGINES = (FastEngine, PlainEngine)


def ask(model, seed=0, size=SIZES[0]):
    return model.prompt(picture(size, seed), QUESTION, "")


def pass_of(model, variant, prompt, **wanted):
    return Prompts(model).pass_of(variant, Wording(QUESTION, "", prompt), **wanted)


def after_image(prompt, more=0):
    return range(prompt.image_tokens[-1] + 1, prompt_length(prompt) + more)


def both(model, passes, batch_size=None):
    """The fast engine's readings, once they have matched the plain one's."""
    with model.reusing_image_work(4):
        fast, plain = FastEngine(model, batch_size).read(passes), PlainEngine(model).read(passes)
    assert compare(fast, plain, model.dtype).fault is None
    for ours, theirs in zip(fast, plain, strict=True):
        assert ours.generated == theirs.generated
        for name in ("token_log_p", "answer_logits"):
            for pair in zip(getattr(ours, name), getattr(theirs, name), strict=True):
                np.testing.assert_allclose(*pair, atol=5e-4)
    return fast


def head_passes(model, prompt):
    image, text = prompt.image_tokens.tolist(), after_image(prompt, 3)
    low, high = model.attention_layers[0], model.attention_layers[-1]
    edits = [
        (),
        (Knockout(image, text, [low], [0]), Knockout(image, text, [high], [1, 2])),
        (Knockout(image[-9:], None, [high], [3]), Knockout(text[:2], text[2:], [high])),
        (Knockout(image, text, [low], []),),
    ]
    wanted = {"candidates": CANDIDATES, "states": True, "attention": True}
    passes = [Pass(prompt, own, **wanted) for own in edits]
    traced = {"attribute": Knockout(image, text), "right": 2}
    return [*passes, *(replace(one, **traced) for one in passes[:2])]


@pytest.mark.parametrize("family", BUILDERS)
def test_heads_are_blocked_and_attributed_alike_in_both_engines(load, family):
    model = load(family)
    clean, first, second, no_head, traced, _ = both(model, head_passes(model, ask(model)), 90)
    assert len({np.round(r.log_p, 5).tobytes() for r in (clean, first, second)}) == 3
    for same in (no_head, traced):
        np.testing.assert_allclose(same.log_p, clean.log_p, atol=1e-4)
    assert first.attention[0, 0].sum() == 0 < first.attention[0, 1].sum()
    assert traced.head_effects.shape == (len(model.decoder.layers), 4)
    assert np.flatnonzero(traced.head_effects.any(axis=1)).tolist() == [
        layer - 1 for layer in model.attention_layers
    ]
    assert all(w.requires_grad and w.grad is None for w in model.network.parameters())


def margin(log_p):
    return np.logaddexp.reduce(log_p[:1]) - np.logaddexp.reduce(log_p[1:])


@pytest.mark.parametrize("family", ["smolvlm", "gpt_oss"])
def test_heads_against_eager_attention_with_a_mask_for_each_head(load, family):
    """The gradient's oracle goes a small step from the clean head's output to the blocked one's."""
    model = load(family)
    prompt, attention = ask(model), model.decoder.layers[1].self_attn
    image, text = prompt.image_tokens.tolist(), after_image(prompt)
    outputs, before = [], model.decoder.config._attn_implementation

    def block(_, args, named):
        mask = named["attention_mask"].expand(1, 4, -1, -1).clone()
        mask[0, 2, text.start :, image] = -torch.inf
        return args, named | {"attention_mask": mask}

    def score():
        return margin(model.network(**prompt.inputs).logits[0, -1, [40, 45]].double().numpy())

    model.network.set_attn_implementation("eager")
    with torch.no_grad():
        with attention.o_proj.register_forward_pre_hook(lambda _, x: outputs.append(x[0])):
            score()
            with attention.register_forward_pre_hook(block, with_kwargs=True):
                blocked = score()
        steps = []
        for step in (0.02, -0.02):
            moved = torch.lerp(*outputs, step)
            with attention.o_proj.register_forward_pre_hook(lambda *_, moved=moved: moved):
                steps.append(score())
    model.network.set_attn_implementation(before)
    one = Pass(prompt, candidates=[(40,), (45,)], among_candidates=True)
    passes = [
        replace(one, edits=(Knockout(image, text, [2], [2]),)),
        replace(one, attribute=Knockout(image, text)),
    ]
    knocked, traced = both(model, passes)
    assert margin(knocked.log_p) == pytest.approx(blocked, abs=1e-4)
    assert traced.head_effects[1, 2] == pytest.approx((steps[0] - steps[1]) / 0.04, rel=0.02)


def test_attribution_differentiates_only_the_text_and_its_memory_is_flat(load):
    model = load("smolvlm")
    prompt, differentiated, peaks = ask(model), [], []
    one = Pass(
        prompt, candidates=[(40,)], attribute=Knockout(prompt.image_tokens, after_image(prompt))
    )

    def note(_, args):
        differentiated.append(args[0].shape[1] * args[0].requires_grad)

    with model.decoder.layers[1].register_forward_pre_hook(note):
        for count in (2, 12):
            with peak_memory(model.device) as peak:
                FastEngine(model).read([replace(one) for _ in range(count)])
            peaks.append(peak.bytes)
    assert set(differentiated) == {0, len(after_image(prompt))}
    assert peaks[1] < 1.1 * peaks[0]


@pytest.mark.parametrize("engine", ENGINES)
def test_a_head_that_is_not_there_is_refused(load, engine):
    model = load("smolvlm")
    with pytest.raises(InputError, match="head 4, and this model's are 0 to 3"):
        engine(model).read([Pass(ask(model), (Knockout([1], heads=[4]),), states=True)])


@pytest.mark.parametrize("family", BUILDERS)
def test_generation_and_long_texts_under_every_edit_across_images(load, family):
    model = load(family)
    prompts = [ask(model), ask(model, 1, SIZES[1]), model.prompt(None, QUESTION, "")]
    own, layers = prompts[0], model.attention_layers
    image = own.image_tokens.tolist()
    other = Variant(ReplaceImage(picture(SIZES[0], 2)))
    variants = [
        Variant(Knockout(image[::2], None, layers[1:])),
        Variant(Knockout(image, after_image(own, 9)[-8:], layers, [0, 3]), Ablate(image[:3])),
        Variant(Patch(image[-20:], layers, other)),
        VCD,
    ]
    passes = [Pass(p, generate=n) for p, n in zip(prompts, (5, 7, 2), strict=True)]
    passes += [pass_of(model, variant, own, generate=4) for variant in variants]
    passes += [pass_of(model, VCD, own, candidates=CANDIDATES[:2], answer_logits=True)]
    passes += [Pass(prompts[1], lead_in=(39,), candidates=[tuple(range(40, 110))], generate=2)]
    readings = both(model, passes, 150)
    assert max(len(reading.generated) for reading in readings) > 4
    assert readings[-1].token_log_p[0].shape == (70,)


def test_generating_runs_each_token_once_and_ends_with_the_turn(load, monkeypatch):
    model = load("qwen35")
    passes, counts = [Pass(ask(model, seed), generate=40) for seed in range(3)], []
    written = [reading.generated for reading in PlainEngine(model).read(passes)]
    monkeypatch.setattr(model.network.generation_config, "eos_token_id", written[0][9])
    projection = model.decoder.layers[0].linear_attn.in_proj_qkv
    with projection.register_forward_pre_hook(lambda _, x: counts.append(x[0].shape[:2].numel())):
        found = [reading.generated for reading in FastEngine(model).read(passes)]
    end = written[0][9]
    assert found == [own[: own.index(end)] if end in own else own for own in written]
    assert sum(counts) < 3 * (3 * prompt_length(passes[0].prompt) + 40)


@pytest.mark.parametrize("engine", ENGINES)
def test_contrastive_decoding_follows_its_paper(load, engine):
    model = load("smolvlm")
    prompt = ask(model)
    pixels = prompt.inputs["pixel_values"]
    variances = 1 / (1 + np.exp(-np.linspace(-6, 6, 1000))) * (0.005 - 1e-5) + 1e-5
    kept = np.prod(1 - variances[:501])
    noise = torch.randn(pixels.shape, generator=torch.Generator().manual_seed(0))
    noised = prompt.inputs | {"pixel_values": kept**0.5 * pixels + (1 - kept) ** 0.5 * noise}
    with torch.no_grad():
        own, other = (model.network(**x).logits[0, -1].numpy() for x in (prompt.inputs, noised))
    plausible, expected = own >= own.max() + np.log(0.1), 2 * own - other
    one = pass_of(model, VCD, prompt, candidates=[(40,)], answer_logits=True, generate=1)
    (reading,) = engine(model).read([one])
    (found,) = reading.answer_logits[0]
    assert 1 < plausible.sum() < len(own) and np.abs(own - other).max() > 0.01
    np.testing.assert_allclose(found[plausible], expected[plausible], atol=2e-4)
    assert found[~plausible].max() < found[plausible].min() and reading.is_finite
    assert reading.generated == (np.where(plausible, expected, -np.inf).argmax(),)
    reseeded = model.noised(prompt, NoiseImage(seed=1)).inputs["pixel_values"]
    assert not torch.allclose(reseeded, noised["pixel_values"], atol=0.1)


def test_blocking_keys_from_layer_3_equals_dropping_the_tokens_after_layer_2(load):
    """As FastV does it: the sequence gets shorter, and the other tokens keep their positions."""
    model = load("smolvlm")
    prompt = ask(model)
    dropped = prompt.image_tokens[np.arange(len(prompt.image_tokens)) % 4 > 0]
    kept = np.setdiff1d(np.arange(prompt_length(prompt)), dropped)

    def prune(_, args, named):
        positions = tuple(part[:, kept] for part in named["position_embeddings"])
        return (args[0][:, kept],), named | {"position_embeddings": positions}

    with (
        torch.no_grad(),
        model.decoder.layers[2].register_forward_pre_hook(prune, with_kwargs=True),
    ):
        expected = model.network(**prompt.inputs, use_cache=False).logits[0, -1]
    clean, found = both(
        model, [Pass(prompt, e, states=True) for e in ((), (Knockout(dropped, None, [3]),))]
    )
    np.testing.assert_allclose(found.logits, expected, atol=1e-4)
    assert np.abs(clean.logits - found.logits).max() > 0.01


@pytest.mark.parametrize("family", BUILDERS)
def test_several_images_and_a_clip(load, family):
    model = load(family)
    images = [picture(size, seed) for seed, size in enumerate(SIZES[:3])]
    question = "Is the dog of <image 3> by a cat in <image 1> too?"
    prompt = model.prompt(images, question, "Say so.")
    first, second, third = (own.image_tokens for own in prompt.images)
    dog, cat = (prompt.tokens.of_label(word) for word in ("dog", "cat"))
    assert second[-1] < dog[0] < third[0] <= third[-1] < cat[0] < first[0]
    assert np.array_equal(np.concatenate([second, third, first]), prompt.image_tokens)
    ids = prompt.inputs["input_ids"][0]
    assert model.tokenizer.decode(ids[list(cat)]).strip() == "cat"

    # Only the tokens of an image that is changed differ where they enter the decoder.
    changed = model.prompt([*images[:2], picture(SIZES[2], 9)], question, "Say so.")
    with torch.no_grad():
        states = [model.network(**p.inputs, output_hidden_states=True) for p in (prompt, changed)]
    moved = (states[0].hidden_states[0] - states[1].hidden_states[0])[0].norm(dim=1) > 1e-6
    assert len(third) / 2 < moved[third].sum() == moved.sum()

    frames = [picture(SIZES[0], seed) for seed in range(4)]
    clips = [model.prompt(Clip(own, 8.0), QUESTION, "") for own in (frames, frames[::-1])]
    assert len(clips[0].images) == 1 and clips[0].tokens.of_label("cat")
    edits = [(), (Ablate(third[2:6], "mean"),), (Knockout(dog, None, model.attention_layers),)]
    wanted = {"states": True, "attention": True, "candidates": CANDIDATES[:2]}
    passes = [Pass(prompt, own, **wanted) for own in edits]
    passes += [Pass(p, generate=2, **wanted) for p in (model.prompt(images, question, ""), *clips)]
    *_, forwards, backwards = both(model, passes)
    assert np.abs(forwards.logits - backwards.logits).max() > 1e-4


@pytest.mark.parametrize("family", ["smolvlm", "qwen25", "llava"])
def test_images_stand_where_the_chat_template_would_put_them(load, family):
    model, images = load(family), [picture(SIZES[0]), picture(SIZES[1])]
    parts = [{"type": "image"}, {"type": "text", "text": "Like "}, {"type": "image"}]
    turn = {"role": "user", "content": [*parts, {"type": "text", "text": ", or <image 1>?"}]}
    prompt = model.prompt(images, "<image 2>Like <image 1>, or <image 1>?", "")
    assert prompt.text == model.family.processor.apply_chat_template([turn])
    alone, own = model.prompt(images[0], QUESTION, ""), prompt.of_image(0)
    assert prompt.grid is None and own.grid == alone.grid
    assert own.cell_tokens([0]) == (prompt.image_tokens[-len(alone.image_tokens)],)
    with pytest.raises(Unusable, match="<image 3>, but only 2"):
        model.prompt(images, "Like <image 3>?", "")


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("smolvlm2", "<|im_start|>User: <video>Is there a cat?<end_of_utterance>\nAssistant:"),
        (
            "qwen3",
            "<|im_start|>user\n<|vision_start|><|video_pad|><|vision_end|>Is there a cat?"
            "<|im_end|>\n<|im_start|>assistant\n",
        ),
    ],
)
def test_a_clip_goes_through_the_models_own_video_processor(load, family, text):
    model, frames = load(family), [picture(SIZES[0], seed) for seed in range(4)]
    timing = VideoMetadata(200, 25, duration=8.0, frames_indices=[25, 75, 125, 175])
    expected = model.family.processor(
        text=text, videos=[[frames]], video_metadata=[timing], do_sample_frames=False
    )
    prompt = model.prompt(Clip(frames, 8.0), QUESTION, "")
    assert expected.keys() == prompt.inputs.keys()
    for name, value in expected.items():
        np.testing.assert_array_equal(prompt.inputs[name], value)


def test_a_tile_or_a_frame_that_comes_again_is_encoded_once(load):
    model, encoded = load("smolvlm2", tiling=True), []
    frames = [picture(SIZES[0], seed) for seed in range(3)]
    shown = Image.new("RGB", (90, 90), "grey"), Clip(frames, 3.0), Clip(frames[::-1], 3.0)
    passes = [Pass(model.prompt(own, QUESTION, ""), states=True) for own in shown]
    patches = model.network.model.vision_model.embeddings
    with (
        model.reusing_image_work(2),
        patches.register_forward_hook(lambda _, __, output: encoded.append(len(output))),
    ):
        fast = FastEngine(model).read(passes)
    assert len(passes[0].prompt.image_tokens) == 5 * 36 and sum(encoded) == 1 + 3
    assert compare(fast, PlainEngine(model).read(passes), model.dtype).fault is None
