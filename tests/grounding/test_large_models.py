"""What large models bring: newer layers, half precision, and little memory to spare."""

from dataclasses import replace

import numpy as np
import peft
import pytest
import torch
import transformers

import counterprobe
from counterprobe import InputError, RunError
from counterprobe.grounding import Ablate, Grounding, Knockout, Trial, Variant, check_model
from counterprobe.grounding.method.measures import swamped
from counterprobe.grounding.model.checks import run_checks
from counterprobe.grounding.model.engine import kernels
from counterprobe.grounding.model.engine.fast import FastEngine
from counterprobe.grounding.model.engine.noise import rounding_noise
from counterprobe.grounding.model.engine.passes import NoAttention, Pass, compare
from counterprobe.grounding.model.engine.plain import PlainEngine
from counterprobe.grounding.model.vision_language import open_model
from counterprobe.grounding.settings import ModelSettings
from tests.grounding.memory import peak_memory
from tests.grounding.scenes import SIZES, write_lines
from tests.grounding.test_engine import edits_in_windows, fault, passes_on, prompt_on
from tests.grounding.tiny_models import NEWER_FAMILIES

# On a machine with a GPU, these tests run there.
ANYWHERE = {"device": "auto", "dtype": "float32", "tiling": False}


def in_layers(one, layers):
    """The pass, with its knockouts and patches moved to these layers."""
    edits = [
        edit if isinstance(edit, Ablate) else replace(edit, layers=layers) for edit in one.edits
    ]
    return replace(one, edits=tuple(edits))


@pytest.mark.parametrize("family", [*NEWER_FAMILIES, "paligemma2", "gpt_oss"])
def test_check_passes_and_fast_equals_plain_for_every_edit(load, family):
    model = load(family, **ANYWHERE)
    assert {check.outcome for check in run_checks(model)} == {"passed"}
    passes = [*edits_in_windows(model), *passes_on(model, SIZES[1], "mean")[:8]]
    if family == "qwen35":
        passes = [in_layers(one, [[2], [4], [2, 4]][i % 3]) for i, one in enumerate(passes)]
    if family == "gemma4":
        passes += [in_layers(one, [4]) for one in passes[1:8]]
    passes += [
        Pass(prompt, generate=3) for prompt in (passes[0].prompt, model.prompt(None, "A cat?", ""))
    ]
    with model.reusing_image_work(3):
        plain = PlainEngine(model).read(passes)
        assert len({reading.log_p.tobytes() for reading in plain}) > 6
        for batch_size in (None, 60):
            fast = FastEngine(model, batch_size).read(passes)
            assert compare(fast, plain, model.dtype).fault is None
            assert [r.generated for r in fast] == [r.generated for r in plain]


def test_paligemmas_answer_does_not_reach_back_into_its_prompt(load):
    model = load("paligemma")
    prompt = prompt_on(model)
    alone, forced = (
        PlainEngine(model).read([Pass(prompt, candidates=[tokens], states=True)])[0]
        for tokens in ((40,), (40, 41, 42))
    )
    np.testing.assert_allclose(forced.states, alone.states, atol=1e-5)


@pytest.mark.parametrize("engine", [FastEngine, PlainEngine])
def test_a_layer_with_linear_attention_has_nothing_to_knock_out(load, engine):
    model = load("qwen35")
    prompt = prompt_on(model)
    assert len(engine(model).read([Pass(prompt, attention=True)])[0].attention) == 2
    with pytest.raises(NoAttention, match="layer 3"):
        engine(model).read([Pass(prompt, (Knockout([5], None, [2, 3]),), states=True)])


def test_unknown_linear_attention_is_caught_by_structure_in_bfloat16(load, monkeypatch):
    model = load("qwen35", dtype="bfloat16")
    passes = passes_on(model, SIZES[0])
    assert fault(model, passes) is None
    monkeypatch.setattr(model.family, "recurrent_part", lambda _: None)
    with pytest.raises(NoAttention, match="layer 1"):
        FastEngine(model).read(passes)


@pytest.mark.parametrize("engine", [FastEngine, PlainEngine])
def test_an_adapter_on_the_head_counts_and_scores_come_in_no_steps(tiny, engine):
    network = transformers.AutoModelForImageTextToText.from_pretrained(
        tiny("smolvlm"), dtype=torch.bfloat16
    )
    processor = transformers.AutoProcessor.from_pretrained(tiny("smolvlm"))
    lora = peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False, lora_alpha=64)
    tuned = peft.get_peft_model(network, lora)
    with open_model(tuned, ModelSettings(), processor) as model, torch.no_grad():
        prompt = prompt_on(model)
        ours = torch.tensor(engine(model).read([Pass(prompt, states=True)])[0].logits)
        own = tuned(**prompt.inputs).logits[0, -1].float()
    assert model.facts["adapter"] == "LORA"
    assert (ours - own).abs().max() < 0.05 * own.abs().max()
    assert (ours != ours.bfloat16()).float().mean() > 0.9


@pytest.fixture
def study(tiny, tmp_path, records, monkeypatch):
    """Two questions on each of four images, for any family."""
    monkeypatch.setattr(counterprobe.Run, "report", lambda self: None)
    for record in records:
        record |= {"answer": "yes"} | ({"bbox": [2, 2, 20, 30]} if record["label"] == "Dog" else {})
    path = write_lines(tmp_path / "questions.jsonl", records[:4] + records[8:12])
    return lambda family, **options: Grounding(
        path, tiny(family), controls=1, previews=1, **ANYWHERE | {"probes": ["words"]} | options
    )


@pytest.mark.parametrize("family", ["qwen35", "llava_onevision"])
def test_every_probe_that_applies_runs_on_the_fast_engine(study, tmp_path, family):
    probes = ["words", "regions", "attention", "image", "pixels", "crossed"]
    probes += [] if family == "qwen35" else ["flow"]
    run = counterprobe.run(
        study(family, probes=probes, mask="mean"), tmp_path / "run", progress=False
    )
    assert run.recorded["engine"] == "fast" and len(run.table("samples")) == 8
    assert set(run.table("answer_effects")["probe"]) == set(probes) - {"attention"}
    if family == "qwen35":
        assert run.table("layers").query("probe == 'attention'")["layer"].tolist() == [2, 4]


@pytest.mark.parametrize("options", [{"probes": ["flow"]}, {"mask": "knockout"}])
def test_blocking_linear_attention_is_refused_before_any_sample(study, tmp_path, options):
    with pytest.raises(InputError, match=r"layer \d has no attention.*--mask zero"):
        counterprobe.run(study("qwen35", **options), tmp_path / "run", progress=False)
    assert not list((tmp_path / "run").glob("previews/*"))


def test_a_fallback_to_plain_passes_still_encodes_each_image_once(study, tmp_path, monkeypatch):
    tower, images = transformers.PixtralVisionModel, []
    forward = tower.forward
    monkeypatch.setattr(tower, "forward", lambda *a, **k: images.append(1) or forward(*a, **k))
    monkeypatch.setattr(FastEngine, "read", lambda *_: 1 / 0)
    run = counterprobe.run(study("mistral3"), tmp_path / "run", progress=False)
    assert run.recorded["engine"] == "plain" and len(images) == 4


def test_running_out_of_memory_in_the_first_trial_does_not_choose_plain(
    study, tmp_path, monkeypatch
):
    read, errors = FastEngine.read, [torch.OutOfMemoryError("CUDA out of memory")]

    def once_too_large(*arguments):
        if errors:
            raise errors.pop()
        return read(*arguments)

    monkeypatch.setattr(FastEngine, "read", once_too_large)
    run = counterprobe.run(study("smolvlm"), tmp_path / "run", progress=False)
    assert run.recorded["engine"] == "fast" and not errors


@pytest.mark.parametrize("family", ["qwen3", "qwen35"])
def test_peak_memory_is_flat_from_10_to_100_variants(load, family):
    model = load(family, **ANYWHERE)
    prompt = prompt_on(model, (256, 256))
    image, rng, peaks = prompt.image_tokens, np.random.default_rng(0), []
    for count in (10, 100):
        masks = [[image[0], *rng.choice(image, 5)] for _ in range(count)]
        passes = [Pass(prompt, (Ablate(mask),), candidates=[(40,)], states=True) for mask in masks]
        with peak_memory(model.device) as peak:
            FastEngine(model, 300).read(passes)
        peaks.append(peak.bytes)
    assert 0 < peaks[1] < 1.15 * peaks[0]


@pytest.mark.parametrize("engine", ["fast", "plain"])
def test_an_empty_edit_that_disturbs_the_model_stops_a_run_and_fails_check(
    tiny, study, tmp_path, monkeypatch, engine
):
    def without_sinks(*arguments):
        return kernels.attend(*arguments[:4], arguments[4] | {"s_aux": None})

    for module in ("plain", "attention"):
        monkeypatch.setattr(f"counterprobe.grounding.model.engine.{module}.attend", without_sinks)
    with pytest.raises(RunError, match="An empty Knockout or Patch changes"):
        counterprobe.run(study("gpt_oss", probes=["flow"], engine=engine), tmp_path / "run")
    failed = [check for check in check_model(tiny("gpt_oss")) if check.outcome == "failed"]
    assert failed[0].name == "an empty mask changes nothing"
    assert not any("stay right" in check.detail for check in failed)


@pytest.mark.parametrize("rounded", ["float32", "float16", "bfloat16"])
def test_the_precision_of_float32_weights_is_measured(tiny, rounded):
    """Layers round their inputs, as quantised ones do, and nothing in their types shows it."""
    network = transformers.AutoModelForImageTextToText.from_pretrained(tiny("smolvlm"))
    processor = transformers.AutoProcessor.from_pretrained(tiny("smolvlm"))
    for layer in network.get_decoder().modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(lambda _, x: x[0].to(getattr(torch, rounded)).float())
    with open_model(network, ModelSettings(), processor) as model:
        assert (model.facts["dtype"], model.facts["precision"]) == ("float32", rounded)
        if rounded != "float32":
            least = torch.finfo(getattr(torch, rounded)).eps ** 2 / 100
            assert least < rounding_noise(model, prompt_on(model))[-1] < 1e5 * least


def test_a_few_distances_at_the_noise_are_enough_to_flag_a_layer():
    distances = np.tile([3e-5, 1e-3, 1e-3, np.nan], (20, 1))
    distances[:2, 2] = 1e-5
    assert swamped(distances, 1e-5).tolist() == [True, False, True, False]


@pytest.mark.parametrize("engine", ["fast", "plain"])
def test_layers_that_bfloat16_gets_wrong_are_flagged_and_the_others_agree(
    tiny, study, tmp_path, engine
):
    network = transformers.AutoModelForImageTextToText.from_pretrained(tiny("smolvlm"))
    processor = transformers.AutoProcessor.from_pretrained(tiny("smolvlm"))
    # Little passes between tokens in the first layer, so a mask barely moves the state there.
    network.get_decoder().layers[0].self_attn.o_proj.weight.data *= 1e-4
    layers = {}
    for dtype in ("bfloat16", "float32"):
        settings = study("smolvlm", engine=engine, dtype="auto", processor=processor, limit=4)
        model = network.to(getattr(torch, dtype))
        settings = replace(settings, model=model, question_type="localization")
        run = counterprobe.run(settings, tmp_path / dtype, progress=False)
        assert ("noise" in run.recorded) == (dtype == "bfloat16")
        layers[dtype] = run.table("layers")
    flagged = layers["bfloat16"]["at_noise_floor"]
    assert flagged[0] and not flagged[2]
    assert not layers["float32"]["at_noise_floor"].any()
    np.testing.assert_allclose(*(table["effect"][~flagged] for table in layers.values()), rtol=0.25)


def test_a_probe_that_labels_its_trials_is_flagged_too(study, tmp_path, monkeypatch):
    class Labelled:
        name, version, needs, readouts = "labelled", 1, ("label",), ("state",)
        target, control = "the label", "the word before it"

        def trials(self, sample, rng):
            label = sample.label_tokens[0]
            yield Trial(Variant(Ablate([label])), [Variant(Ablate([label - 1]))], at={"k": 1})

    monkeypatch.setattr("counterprobe.grounding.model.runner.rounding_noise", lambda *_: [0, 1, 0])
    settings = study("smolvlm", probes=[Labelled()], dtype="bfloat16", limit=2)
    run = counterprobe.run(settings, tmp_path / "run", progress=False)
    assert run.table("readout_effects")["at_noise_floor"].tolist() == [False, True, False]
