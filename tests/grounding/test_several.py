"""Questions about several images or a clip: each finding where it is planted, and where not."""

import json
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pytest

import counterprobe
from counterprobe.errors import InputError
from counterprobe.grounding import Clip, Grounding, Question, ReplaceImage, Trial, Variant
from counterprobe.grounding.data.benchmark import read_benchmark
from counterprobe.grounding.data.shown import images_of
from counterprobe.grounding.method.donors import by_count
from counterprobe.stats.donors import donor_contrast
from tests.grounding.mock_server import MockServer, completion
from tests.grounding.moving import position, write_clip
from tests.grounding.reading import reasons, screened, usable
from tests.grounding.toy import Toy, red_cells, scene

BOX = (8, 8, 16, 16)
YES_NO = "no", "yes"


def is_red(image):
    return bool(red_cells(image).any())


def pairs(count, text="Is there red in the second image?", **about):
    """Each of the four ways to have red in two images comes equally often."""
    return [
        Question(
            [scene(2 * n, BOX, red=n // 2 % 2), scene(2 * n + 1, BOX, red=n % 2)],
            text,
            YES_NO[n % 2],
            **about,
        )
        for n in range(count)
    ]


class Seeing(Toy):
    """`says_yes(images)` decides. The score is that of the expected answer."""

    def reading(self, request):
        shown = images_of(request.message.shown.pixels())
        right = YES_NO[bool(shown and self.answers(shown))] == request.expected.answer
        return Toy(lambda *_: 2.0 if right else -2.0).reading(request)


def verdicts(run, *names):
    """Those on confidence and on right answers must agree."""
    both = [{run.findings[name + end].verdict for end in ("", "_accuracy")} for name in names]
    return [" or ".join(sorted(own)) for own in both]


@pytest.mark.parametrize(
    ("says_yes", "expected"),
    [
        (lambda images: is_red(images[1]), ["above", "negligible", "above", "above"]),
        (lambda images: any(map(is_red, images)), ["above", "unclear", "above", "negligible"]),
        (lambda images: True, ["negligible"] * 4),
    ],
    ids=["reads the second", "cannot tell them apart", "blind"],
)
def test_the_audit_says_which_images_are_needed(play, says_yes, expected):
    run = play(Seeing(says_yes), pairs(96))
    assert verdicts(run, "image", "image_1", "image_2", "image_order") == expected
    assert next(iter(run.findings)) == "image_accuracy"
    assert ("so image 1 is not needed" in run.findings["image_1"].text) == (expected[1][0] == "n")


def test_the_single_images_are_corrected_together(play):
    toy, questions = Seeing(lambda images: is_red(images[1])), pairs(12)
    run = play(toy, questions)
    # Only the second image counts, so swapping it alone gives the scores of swapping both.
    whole, second = run.findings["image"], run.findings["image_2"]
    assert (second.effect, second.p) == pytest.approx((whole.effect, 2 * whole.p))


def test_records_that_share_a_picture_or_its_copy_are_one_cluster():
    a, b, c, d, e = (scene(n).resize((128, 128), 3) for n in range(5))
    shown = [[a, b], [b, c], c.resize((96, 96)), [d, e], [e, d]]
    result = screened([Question(own, "Which?") for own in shown])
    clusters = [scene.cluster for _, scene in usable(result)]
    assert [clusters.index(name) for name in clusters] == [0, 0, 0, 3, 3]
    assert any("share an image" in text and "count as 2" in text for text in result.warnings)


def test_donors_lend_as_many_images_as_the_record_has(play):
    counts, seeds = [1] * 8 + [2] * 7 + [3], iter(range(99))
    questions = [
        Question([scene(next(seeds)) for _ in range(count)], f"Is it {count}?", "yes")
        for count in counts
    ]
    toy = Seeing(lambda _: True)
    run = play(toy, questions)
    for message in (request.message for request in toy.asked):
        assert len(images_of(message.shown.pixels())) in (0, int(message.question[-2]))
    rows = run.table("answer_scores").query("variant == 'control' and path.isna()")
    lent = Counter((counts[row.sample], counts[int(row.donor)]) for row in rows.itertuples())
    assert lent == {(1, 1): 24, (2, 2): 18, (2, 3): 3, (3, 2): 3}
    assert run.findings["image_3"].untested and not run.findings["image_2"].untested
    assert run.table("skipped").empty


def test_a_cluster_that_only_lends_is_not_counted():
    shown = np.arange(12).reshape(3, 4).astype(str)
    found = donor_contrast(np.random.default_rng(0).normal(size=(3, 4)) + np.eye(4)[0] * 9, shown)
    assert (found.clusters, found.verdict) == (3, ("unclear",)) and found.reason[0]


def test_rare_numbers_of_images_join_others_but_clips_never_do():
    counts = dict(enumerate([0, 0, 1, 1, 2, 2, 2, 2, 3, 3, 3, 4, 4, 7]))
    scenes = {name: [type("Scene", (), {"count": count})] for name, count in counts.items()}
    groups = list(by_count(dict.fromkeys(counts), scenes, 3).values())
    assert [groups.index(group) for group in groups] == [0] * 2 + [2] * 6 + [8] * 6


def test_a_large_cluster_is_computed_in_parts_and_borrows_in_turn(play):
    linked = [Question([scene(0), scene(n)], "Is it red?", "yes") for n in range(100, 120)]
    linked += [Question([scene(1), scene(n)], "Is it red?", "yes") for n in range(200, 203)]
    run = play(Seeing(lambda _: True), linked + pairs(4)[2:])
    assert run.table("samples")["sample"].tolist() == list(range(25))
    rows = run.table("answer_scores").query("variant == 'control' and path.isna()")
    assert set(rows.groupby("sample").size()) == {3}
    assert set(rows["donor"][rows["sample"] < 20]) == {20, 21, 22, 23, 24}


def test_probes_on_objects_take_the_image_of_the_box_or_skip(play):
    toy = Seeing(lambda images: is_red(images[1]))
    known = pairs(24, boxes=BOX, box_image=2)[1::2]
    unknown = Question([scene(90), scene(91)], "Is it red?", "yes", boxes=BOX)
    run = play(toy, [*known, unknown], probes=["pixels"])
    assert run.findings["pixels"].effect == pytest.approx(4)
    firsts = {images_of(request.message.shown.pixels())[0].tobytes() for request in toy.asked}
    assert firsts == {question.images[0].tobytes() for question in known}
    (skip,) = run.table("skipped").itertuples()
    assert (skip.sample, skip.reason) == (12, "several_images") and "box_image" in skip.detail


def test_a_record_names_the_image_of_its_box_by_number_or_file():
    record = {"image_1": "a.png", "image_2": "b.png", "question": "Is it?", "bbox": list(BOX)}
    records = [record | {"box_image": given} for given in (2, "a.png", "2.0", 3, None)]
    assert [q.focus for q in read_benchmark(records).questions] == [1, 0, 1, None, None]


@dataclass(frozen=True)
class Mirrored:
    alone: bool
    name, readouts = "mirrored", ("answer",)

    def trials(self, sample, rng):
        shown = sample.image.rotate(180) if self.alone else sample.images[::-1]
        yield Trial(Variant(ReplaceImage(shown)), [Variant()])


def test_a_users_probe_sees_all_images_and_one_that_knows_only_one_skips(play):
    toy, single = Seeing(lambda images: is_red(images[-1])), Question(scene(99), "Is it?", "no")
    assert play(toy, pairs(32), probes=[Mirrored(False)]).findings["mirrored"].verdict == "above"
    run = play(toy, [single, *pairs(3)], "other", probes=[Mirrored(True)])
    assert run.table("skipped")["reason"].tolist() == ["several_images"] * 3


def test_a_tiny_model_masks_and_attends_within_the_image_of_the_box(tiny, go):
    options = {"label": "red", "boxes": BOX, "box_image": 2}
    questions = pairs(2, "Is red in <image 2> or <image 1> here?", **options)
    probes = ["image", "words", "regions", "attention", "flow"]
    options = {"probes": probes, "controls": 2, "window": 3, "previews": 1, "device": "cpu"}
    fast, plain = (
        go(Grounding(questions, tiny("qwen25"), engine=engine, **options), engine)
        for engine in ("fast", "plain")
    )
    assert fast.table("skipped").empty and fast.recorded["engine"] == "fast"
    for table, column in (("answer_scores", "score"), ("attention", "ratio")):
        np.testing.assert_allclose(fast.table(table)[column], plain.table(table)[column], atol=1e-3)


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    """Their colour and their direction are independent."""
    folder = tmp_path_factory.mktemp("clips")
    return [
        write_clip(folder / f"{n}.mp4", n, rightwards=n % 2, colour=("green", "red")[n // 2 % 2])
        for n in range(24)
    ]


def about_clips(clips, text="Does it move right?", answer=lambda n: n % 2):
    return [Question((), text, YES_NO[answer(n)], video=clip) for n, clip in enumerate(clips)]


def moves_right(frames):
    return position(frames[-1]) > position(frames[0]) + 4


def test_a_model_that_follows_the_motion_needs_the_frames_and_their_order(play, clips):
    toy = Seeing(moves_right)
    run = play(toy, about_clips(clips), frames=4)
    assert verdicts(run, "image", "video_order", "video_frames") == ["above"] * 3
    assert "so the clip is used" in run.findings["image_accuracy"].text
    shown = toy.asked[-1].message.shown.pixels()
    assert isinstance(shown, Clip) and (len(shown.frames), shown.seconds) == (4, 1)


def test_a_colour_needs_neither_and_a_range_needs_no_order(play, clips):
    def has_red(frames):
        return np.asarray(frames[0])[..., 0].max() > 200

    questions = about_clips(clips, "Is it red?", lambda n: n // 2 % 2)
    run = play(Seeing(has_red), questions, frames=3, margin=0.2)
    names = [f"{name}_accuracy" for name in ("image", "video_order", "video_frames")]
    assert [run.findings[name].verdict for name in names] == ["above", "negligible", "negligible"]
    toy = Seeing(lambda frames: np.ptp(list(map(position, frames))) > 8)
    run = play(toy, about_clips(clips, "Does it move?", lambda _: 1), "range", frames=3, margin=0.2)
    assert [run.findings[name].verdict for name in names[1:]] == ["negligible", "above"]


def test_a_tiny_model_is_shown_a_clip_as_video_by_both_engines(tiny, go, clips):
    options = {"frames": 2, "tiling": False, "previews": 1, "device": "cpu"}
    fast, plain = (
        go(Grounding(about_clips(clips[:2]), tiny("smolvlm2"), engine=engine, **options), engine)
        for engine in ("fast", "plain")
    )
    assert fast.table("skipped").empty and fast.recorded["engine"] == "fast"
    scores = fast.table("answer_scores")
    np.testing.assert_allclose(scores["score"], plain.table("answer_scores")["score"], atol=1e-4)
    assert scores.query("path == 'video_frames'")["score"].nunique() == 4
    assert "<video>" in fast.recorded["prompt"]


def test_broken_and_missing_clips_are_skips_and_copies_are_one(tmp_path):
    whole = write_clip(tmp_path / "videos/a.mp4", 0).read_bytes()
    write_clip(tmp_path / "videos/copy.mkv", 0, quality=12)
    write_clip(tmp_path / "videos/back.mp4", 0, rightwards=False)
    (tmp_path / "videos/cut.mp4").write_bytes(whole[: len(whole) // 2])
    scene(0).save(tmp_path / "gone.png")
    names = "a", "copy", "back.mp4", "a.mp4#t=0.5,1", "cut", "gone", "a.mp4#t=5,6"
    result = screened([{"video": name, "question": "Which?"} for name in names], images=tmp_path)
    assert reasons(result) == ["video_unreadable", "image_missing", "video_unreadable"]
    scenes = [scene for _, scene in usable(result)]
    assert [[s.cluster for s in scenes].index(s.cluster) for s in scenes] == [0, 0, 2, 0]
    assert scenes[0].files == [tmp_path / "videos/a.mp4"]
    part = scenes[3].image()
    assert part.seconds == 0.5 and min(map(position, part.frames)) > 31


def test_frames_without_a_video_are_refused(play):
    with pytest.raises(InputError, match="--frames has no effect"):
        play(Seeing(any), pairs(1), frames=4)


def test_the_published_video_benchmarks_and_the_pictures_of_a_solution(tmp_path):
    (tmp_path / "val.csv").write_text(
        "video,frame_count,width,height,question,answer,qid,type,a0,a1,a2,a3,a4\n"
        "4100,90,640,480,why does it roll,1,6,CH,wind,a push,a slope,a motor,a rope\n"
    )
    options = ["A. wind.", "B. a push."]
    mme = {"video_id": "001", "videoID": "xYz", "question_id": "001-1", "options": options}
    mvbench = {"video": "Z.mp4", "candidates": ["wind", "a push"], "start": 1.5, "end": 17}
    records = [mme | {"answer": "B"}, mvbench | {"answer": "a push"}]
    sources = [tmp_path / "val.csv", *([own | {"question": "Why?"}] for own in records)]
    read = [read_benchmark(source).questions[0] for source in sources]
    assert [q.video for q in read] == ["4100", "xYz", "Z.mp4#t=1.5,17"]
    assert {(q.answer, q.choices[1].rstrip(".")) for q in read} == {("B", "a push")}
    assert read_benchmark([{"file_name": "a.MP4", "text": "Why?"}]).questions[0].video == "a.MP4"
    mmmu = {"id": "v_1", "question": "<image 1> Why?", "options": "[]", "answer": "wind"}
    mmmu |= {"image_1": "a.png", "image_2": "b.png", "explanation": "See <image 2>."}
    assert read_benchmark([mmmu]).questions[0].images == ("a.png",)


def test_both_work_through_a_server_and_their_cards_show_everything(tmp_path, clips):
    def answers(asked):
        images = asked.images
        yes = images and (moves_right(images) if "move" in asked.text else is_red(images[-1]))
        said, other = ("Yes", "No") if yes else ("No", "Yes")
        return completion(said, {said: 0.8, other: 0.1})

    questions = [*about_clips(clips), *pairs(24, "Is <image 1> plain, and <image 2> red?")]
    with MockServer(answers) as server:
        study = Grounding(questions, "toy", server=server.url, frames=3, previews=25)
        run = counterprobe.run(study, tmp_path / "run")
    names = "image_2", "image_order", "video_order", "video_frames"
    assert verdicts(run, *names) == ["above"] * 4 and run.findings["image_1"].effect == 0
    marked = next(asked for asked in server.asked if "plain" in asked.text and asked.urls)
    assert [part["type"] for part in marked.parts] == ["text", "image_url"] * 2 + ["text"]
    for sample, paths in ((0, [*names[2:]]), (24, ["1", "2", "order"])):
        preview = json.loads((run.path / f"previews/{sample:06d}.json").read_text())
        assert preview["sheet"] and [own["path"] for own in preview["shown"]] == [None, *paths]
    page = (run.path / "report.html").read_text()
    assert all(words in page for words in ("Is image 2 used?", "Shuffled frames", "As asked"))
