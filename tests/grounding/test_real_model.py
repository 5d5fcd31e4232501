"""SmolVLM-500M on real photographs, against values from plain forward passes made elsewhere."""

import json
from contextlib import ExitStack

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from scipy import spatial, stats

import counterprobe
from counterprobe.grounding import Grounding
from counterprobe.grounding.data.benchmark import read_benchmark
from counterprobe.grounding.model.remembering import remembering
from counterprobe.grounding.tables import DISTANCES
from tests.grounding.test_answers import MIXED, YES_NO, teacher_forced
from tests.grounding.test_probes import RegionToLabel

MODEL = "HuggingFaceTB/SmolVLM-500M-Instruct"
AS_VGMED = {"dtype": "float32", "tiling": False, "question_type": "localization"}


@pytest.fixture(scope="module")
def coco(real_data, tmp_path_factory):
    study = Grounding(
        real_data / "coco" / "questions.jsonl",
        MODEL,
        probes=["words"],
        **AS_VGMED,
    )
    return counterprobe.run(study, tmp_path_factory.mktemp("coco"), report=False)


def test_distances_and_margins_match_the_reference(coco, real_data):
    lines = (real_data / "coco" / "expected.jsonl").read_text().splitlines()
    divergence, answers = coco.table("divergence"), coco.table("answer_scores")
    answers = answers.pivot_table(index="sample", columns="variant", values="score")
    assert coco.recorded["engine"] == "fast"
    assert len(answers) == len(lines) == 24
    for expected in map(json.loads, lines):
        rows = divergence[divergence["sample"] == expected["sample"]]
        assert set(rows["controls"]) == {expected["controls"]}
        for name in DISTANCES:
            values = np.array(expected[name], dtype=float)
            np.testing.assert_allclose(rows[name], values, rtol=1e-3, atol=1e-9)
        margins = answers.loc[expected["sample"], ["clean", "target"]].tolist()
        reference = [expected["clean_margin"], expected["target_margin"]]
        assert margins == pytest.approx(reference, abs=1e-3)


def test_the_label_is_below_its_controls_early_and_above_them_from_layer_20(coco):
    verdicts = coco.table("layers")["verdict"].tolist()
    assert verdicts[0] == "below"
    assert "above" not in verdicts[:19]
    assert set(verdicts[19:]) == {"above"}
    assert "layers 20–32" in coco.findings["words"].text
    warnings = [" ".join(text.split()[:3]) for text in coco.summary["warnings"]]
    assert warnings == ["Every expected answer", "No answer column"]


def test_attention_scores_equal_those_from_full_eager_attention(real_data, tmp_path):
    questions = real_data / "coco" / "questions.jsonl"
    study = Grounding(questions, MODEL, probes=["attention"], limit=1, **AS_VGMED)
    ours = counterprobe.run(study, tmp_path, report=False).table("attention")

    record = json.loads(questions.read_text().splitlines()[0])
    image = Image.open(real_data / "coco" / "images" / record["image"]).convert("RGB")
    processor = transformers.AutoProcessor.from_pretrained(MODEL, do_image_splitting=False)
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        MODEL, dtype=torch.float32, attn_implementation={"text_config": "eager"}
    )

    encoded = []

    def attention(question):
        text = f"{question}\nPlease output 'yes' or 'no'(no extra output)."
        prompt = f"<|im_start|>User:<image>{text}<end_of_utterance>\nAssistant:"
        inputs = processor(images=image, text=prompt, return_tensors="pt")
        with torch.no_grad(), remembering(model.model, "get_image_features", encoded, 1):
            full = torch.cat(model(**inputs, output_attentions=True).attentions)
        return full[:, :, -1, inputs.input_ids[0] == model.config.image_token_id].mean(1).numpy()

    p = attention(record["question"]) / attention("Write a general description of the image.")
    p /= p.sum(axis=1, keepdims=True)
    # The table spans x 1 to 348 of 640 and y 240 to 427 of 427.
    box = np.zeros((8, 8))
    box[4:, :5] = 1
    g = np.broadcast_to(box.ravel() / 20, p.shape)
    np.testing.assert_allclose(ours["ratio"], p @ box.ravel() * 64 / 20, rtol=1e-3)
    np.testing.assert_allclose(ours["kl"], stats.entropy(g, p, axis=1), rtol=1e-3)
    js = spatial.distance.jensenshannon(p, g, axis=1) ** 2
    np.testing.assert_allclose(ours["js"], js, rtol=1e-3)


@pytest.mark.parametrize(
    ("path", "count"), [("coco/instances.json", 76), ("cxr/instances.json", 28)]
)
def test_real_annotations_give_a_question_per_image_and_class(real_data, path, count):
    assert sum(not q.absent for q in read_benchmark(real_data / path).questions) == count


@pytest.fixture(scope="module")
def loaded(real_data):
    """The model as a user would hold it, its processor, and the first record with its image."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    record = json.loads((real_data / "coco" / "questions.jsonl").read_text().splitlines()[1])
    image = Image.open(real_data / "coco" / "images" / record["image"]).convert("RGB")
    return model, transformers.AutoProcessor.from_pretrained(MODEL), record | {"image": image}


def test_all_three_kinds_of_answer_equal_teacher_forcing(loaded, go):
    model, processor, record = loaded
    records = [mixed | {"image": record["image"], "label": "cat"} for mixed in MIXED]
    options = {"probes": ["words"], "controls": 1, "answer_prefix": "", "tiling": False}
    run = go(Grounding(records, model, processor=processor, **options))
    with remembering(model.model, "get_image_features", [], 1):
        expected = teacher_forced(model, processor, record["image"])
    assert run.recorded["engine"] == "fast"
    assert run.table("samples")["score"].tolist() == pytest.approx(expected, abs=0.002)


def test_every_edit_equals_a_plain_pass_with_hooks(loaded, go):
    model, processor, record = loaded
    probes = {"probes": ["flow", RegionToLabel(16)], "window": 16, "controls": 1}
    run = go(Grounding([record], model, processor=processor, tiling=False, **probes))
    preview = json.loads((run.path / "previews" / "000000.json").read_text())
    cells = preview["shown"][0]["cells"][0]
    ours = run.table("answer_scores").query("variant == 'target' and first_layer == 17")

    prompt = f"<|im_start|>User:<image>{record['question']}{YES_NO}<end_of_utterance>\nAssistant:"
    own, grey = (
        processor(images=image, text=prompt, do_image_splitting=False, return_tensors="pt")
        for image in (record["image"], Image.new("RGB", record["image"].size, (128, 128, 128)))
    )
    ids, spell = own.input_ids[0].numpy(), processor.tokenizer.encode
    image, label = (
        np.flatnonzero(ids == t) for t in (model.config.image_token_id, *spell(" person"))
    )
    text, upper = np.arange(image[-1] + 1, len(ids)), model.model.text_model.layers[16:]

    encoded = []

    def margin(inputs, hooks):
        with torch.no_grad(), ExitStack() as stack:
            for hook in (*hooks, remembering(model.model, "get_image_features", encoded, 2)):
                stack.enter_context(hook)
            logits = model(**inputs).logits[0, -1]
        return float(logits[spell(" Yes yes")].logsumexp(0) - logits[spell(" No no")].logsumexp(0))

    def blocked(source, readers):
        mask = torch.ones(1, 1, len(ids), len(ids), dtype=torch.bool).tril()
        mask[:, :, readers[:, None], source] = False

        def edit(_, args, named):
            return args, named | {"attention_mask": mask}

        attentions = (layer.self_attn for layer in upper)
        return margin(
            own, [a.register_forward_pre_hook(edit, with_kwargs=True) for a in attentions]
        )

    def patch(module, _, output):
        output[0, image] = stored.setdefault(module, output[0, image].clone())

    stored, projections = {}, [p for u in upper for p in (u.self_attn.k_proj, u.self_attn.v_proj)]
    _, patched = (
        margin(i, [p.register_forward_hook(patch) for p in projections]) for i in (grey, own)
    )
    expected = [
        blocked(image[cells], text),
        blocked(label, text[-1:]),
        blocked(image, text),
        blocked(image, text[-1:]),
        patched,
        blocked(image[cells], label),
    ]
    assert ours["score"].tolist() == pytest.approx(expected, abs=0.002)
