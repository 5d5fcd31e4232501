"""Every family, edit and probe on posed GPUs."""

from contextlib import ExitStack
from dataclasses import replace

import pandas as pd
import pytest

from counterprobe.grounding import Grounding
from counterprobe.grounding.model.engine.fast import FastEngine
from counterprobe.grounding.model.engine.passes import Pass, compare, to_array
from counterprobe.grounding.model.engine.plain import PlainEngine
from counterprobe.grounding.model.vision_language import VisionLanguageModel
from counterprobe.grounding.settings import PROBES, ModelSettings
from counterprobe.models.hub import locate_model
from tests.grounding.scenes import SIZES, write_lines, write_scenes
from tests.grounding.test_capabilities import head_passes
from tests.grounding.test_engine import edits_in_windows, passes_on, prompt_on
from tests.grounding.test_large_models import in_layers
from tests.grounding.tiny_models import BUILDERS
from tests.posed_devices import PosedDevices

UNUSUAL_LAYERS = ("qwen35", "gemma4", "paligemma")


def every_edit(model):
    passes = [
        one
        for mode in ("zero", "mean", "knockout")
        for one in passes_on(model, SIZES[0], mode)[1:5:3]
    ]
    without_image = Pass(model.prompt(None, "Is there a cat?", ""), generate=2)
    # Each further candidate costs the plain engine another pass, so one edit has them all.
    *others, last = edits_in_windows(model)
    passes = [
        *passes,
        *(replace(one, candidates=one.candidates[:2]) for one in others),
        last,
        without_image,
        *head_passes(model, prompt_on(model))[1::3],
    ]
    if len(model.attention_layers) < len(model.decoder.layers):
        return [in_layers(one, model.attention_layers) for one in passes]
    return passes


def syncs_by_layer(model, posed, passes):
    """For each layer, the waits that our code makes while it runs."""
    found = [[] for _ in model.decoder.layers]
    with ExitStack() as stack:
        for own, layer in zip(found, model.decoder.layers, strict=True):

            def note(*_, own=own):
                own.extend(name for name in posed.syncs.elements() if "counterprobe" in name)

            stack.enter_context(layer.register_forward_pre_hook(lambda *_: posed.syncs.clear()))
            stack.enter_context(layer.register_forward_hook(note))
        return FastEngine(model).read(passes), found


@pytest.mark.parametrize("family", BUILDERS)
def test_every_edit_stays_on_the_gpu_and_no_layer_waits_for_it(tiny, family):
    with PosedDevices() as posed:
        model = VisionLanguageModel(
            locate_model(tiny(family)), ModelSettings(dtype="float32", tiling=False)
        )
        assert {weight.device.type for weight in model.network.parameters()} == {"cuda"}
        passes = every_edit(model)
        fast, syncs = syncs_by_layer(model, posed, passes)
        assert compare(fast, PlainEngine(model).read(passes), model.dtype).fault is None
    assert syncs == [[]] * len(syncs)


def test_a_planted_wait_and_a_planted_mix_in_the_engine_are_caught(tiny, monkeypatch):
    from counterprobe.grounding.model.engine import fast

    with PosedDevices() as posed:
        model = VisionLanguageModel(locate_model(tiny("llava")), ModelSettings())
        passes = [Pass(prompt_on(model), states=True)]
        run_layer = fast._Walk._layer

        def waiting(*arguments, **named):
            to_array(output := run_layer(*arguments, **named))
            return output

        monkeypatch.setattr(fast._Walk, "_layer", waiting)
        assert all(syncs_by_layer(model, posed, passes)[1])
        monkeypatch.setattr(fast._Walk, "_layer", lambda *a, **k: run_layer(*a, **k).cpu())
        with pytest.raises(RuntimeError, match="same device"):
            FastEngine(model).read(passes)


@pytest.mark.parametrize("family", ["smolvlm", "qwen3", "medgemma", *UNUSUAL_LAYERS])
def test_every_edit_on_a_model_that_is_split_over_two_gpus(tiny, load, family):
    network, decoder = load(family).network, load(family).decoder
    last = next(name for name, module in network.named_modules() if module is decoder.layers[-1])
    parts = last.split(".")
    on_the_way = [".".join(parts[:depth]) for depth in range(len(parts))]
    device_map = {
        name: int(name == last)
        for name, _ in network.named_modules()
        if name not in on_the_way and name.rpartition(".")[0] in on_the_way
    }
    with PosedDevices(count=2) as posed:
        settings = ModelSettings(device_map=device_map, dtype="float32", tiling=False)
        model = VisionLanguageModel(locate_model(tiny(family)), settings)
        passes = every_edit(model)
        fast, plain = (engine(model).read(passes) for engine in (FastEngine, PlainEngine))
    assert compare(fast, plain, model.dtype).fault is None
    assert min(posed.calls["cuda:0"], posed.calls["cuda:1"]) > 100


@pytest.mark.parametrize("family", UNUSUAL_LAYERS)
def test_a_study_on_whichever_engine_suits_the_layers(tiny, go, tmp_path, family):
    write_scenes(tmp_path, images=1)
    study = Grounding(tmp_path / "questions.jsonl", tiny(family), probes=["words", "regions"])
    with PosedDevices():
        run = go(study)
    assert (run.recorded["device"], run.summary["counts"]["done"]) == ("cuda:0", 2)
    assert "device" not in run.recorded.get("engine_fault", "")


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_every_probe_gives_the_tables_of_the_cpu(tiny, go, tmp_path, kind):
    records = [record | {"answer": "yes"} for record in write_scenes(tmp_path, images=2)]
    records.append(
        records[0] | {"question": "Which cat?", "choices": ["red", "grey"], "answer": "B"}
    )
    questions = write_lines(tmp_path / "answered.jsonl", records)
    few = {"controls": 2, "donors": 1, "previews": 1, "max_new_tokens": 3}
    study = Grounding(questions, tiny("llava"), probes=PROBES, **few)
    with PosedDevices(kind):
        run = go(study, kind)
    with PosedDevices(count=0):
        expected = go(study, "cpu")
    assert (run.recorded["device"], run.recorded["engine"]) == (f"{kind}:0", "fast")
    assert run.tables == expected.tables
    for name in ("clean_answers", "divergence", "attention"):
        tables = run.table(name), expected.table(name)
        pd.testing.assert_frame_equal(*tables, rtol=1e-2, atol=1e-4, obj=name)
