"""One probe on the fast engine, against ordinary forward passes and the floor, in one run.

    python -m benchmarks.grounding_speed QUESTIONS --probe flow [--model llava] [--tasks N]

The contenders take turns task by task (an image, or a block of donors), so that a change in the
machine's load hits all alike. The baselines are scaled from a few of each task's own passes.
"""

import argparse
import os
import tempfile
import time
from collections import Counter
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

from counterprobe.grounding import Grounding
from counterprobe.grounding.method.answers import after_question
from counterprobe.grounding.model.engine import fast
from counterprobe.grounding.model.engine.decoder_input import decoder_input
from counterprobe.grounding.model.engine.kernels import quick_products
from counterprobe.grounding.model.engine.plain import PlainEngine
from counterprobe.grounding.model.remembering import same

seconds = Counter()


@contextmanager
def timed(name, times=1):
    # On one thread, CPU time is the same as wall time and ignores other processes' turns.
    alone = torch.get_num_threads() == 1 and not torch.cuda.is_available()
    clock = time.process_time if alone else time.perf_counter
    start = clock()
    yield
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    seconds[name] += (clock() - start) * times


def random_llava(folder):
    """LLaVA-1.5's 576 image tokens and its decoder-to-tower cost of about 20 to 1, made small."""
    import transformers as t

    tokenizer = t.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolVLM-500M-Instruct")
    sizes = {"size": {"shortest_edge": 336}, "crop_size": {"height": 336, "width": 336}}
    t.LlavaProcessor(
        t.CLIPImageProcessor(**sizes),
        tokenizer,
        patch_size=14,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
    ).save_pretrained(folder)
    tower = {"hidden_size": 128, "intermediate_size": 512, "num_attention_heads": 2}
    decoder = {"hidden_size": 512, "intermediate_size": 1376, "num_attention_heads": 4}
    config = t.LlavaConfig(
        vision_config=t.CLIPVisionConfig(
            **tower, num_hidden_layers=4, image_size=336, patch_size=14
        ),
        text_config=t.LlamaConfig(**decoder, num_hidden_layers=5, vocab_size=len(tokenizer)),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    t.LlavaForConditionalGeneration(config).save_pretrained(folder)
    return {"model": folder, "template": "USER: <image>\n{text} ASSISTANT:"}


def worker_and_tasks(study):
    """What a run would start, without a run folder."""
    job, given = study.prepare(), {}

    def keep(stage, tasks, start, **_):
        given.update(tasks=[task.payload for task in tasks], start=start)

    work = SimpleNamespace(recorded=job.recorded, map=keep, record=dict, results=lambda _: ())
    with tempfile.TemporaryDirectory() as folder:
        work.folder, work.forget = Path(folder), lambda _: None
        job.compute(work)
    return given["start"](), given["tasks"]


def run_task(worker, task):
    """Everything that a run computes. Returns its variants, and its tokens × layers."""
    passes, work, depth = [], Counter(), len(worker.runner.layers)
    read, run = fast.FastEngine.read, fast._Walk._run

    def reading(engine, asked):
        variants = {(one.prompt, one.edits): one for one in asked if one.candidates}
        passes.extend(variants.values())
        return read(engine, asked)

    def running(walk, batch, *given):
        work["token layers"] += sum(branch.size * (depth - branch.layer) for branch in batch)
        return run(walk, batch, *given)

    with (
        mock.patch.object(fast.FastEngine, "read", reading),
        mock.patch.object(fast._Walk, "_run", running),
        timed("fast"),
    ):
        results = [result for result in worker(task) if result.tables]
    assert all(result.recorded["engine"] == "fast" for result in results)
    return passes, work["token layers"] / depth, len(results)


def new_images(passes, seen):
    """A prompt for each image that the run has not met before."""
    every = (other.prompt for one in passes for other in (one, *one.donors.values()))
    for prompt in dict.fromkeys(every):
        pixels = prompt.inputs.get("pixel_values")
        if pixels is not None and not any(same(pixels, other) for other in seen):
            seen.append(pixels)
            yield prompt


@contextmanager
def forgetful(model):
    """Reuse work within an image, as a run does, but none from before."""
    with mock.patch.object(model, "_image_work", ([], [], [], [])), model.reusing_image_work():
        yield


def floor(model, images, tokens):
    """Each image encoded once, and the decoder on that many tokens, in ideal batches."""
    # Grey has few distinct tiles, so it stands only for itself.
    plain = [p for p in images if p.inputs["pixel_values"].flatten(-2).std(-1).max() < 1e-3]
    others = [prompt for prompt in images if prompt not in plain]
    sampled = [(p, len(kind) / len(kind[:2])) for kind in (plain, others) for p in kind[:2]]
    features = torch.randn(1, 16, model.decoder.config.hidden_size).to(model.device)
    for name, kernels in (("", nullcontext()), ("quick ", quick_products(model))):
        with kernels:
            for prompt, times in sampled:
                with forgetful(model), timed(f"{name}encoding", times):
                    features = decoder_input(model, prompt).features
            # Rows of 16 tokens have next to no attention to compute.
            rows = features[:1, :16].repeat(min(64, -(-round(tokens) // 16)), 1, 1)
            with timed(f"{name}decoding", tokens / (16 * len(rows))):
                model.decoder(inputs_embeds=rows, use_cache=False)


def baselines(model, passes, count):
    """An ordinary pass for each variant, with one spelling of its answer and no donor's pass."""
    chosen = [passes[i] for i in np.linspace(0, len(passes) - 1, 2 * count + 1).astype(int)[1::2]]
    plain, times = PlainEngine(model), len(passes) / count
    for one in chosen:
        one = replace(one, candidates=one.candidates[:1])
        one = replace(one, edits=(), donors={}) if one.donors else one
        with timed("one pass per variant", times):
            plain.read([one])
        with forgetful(model):
            decoder_input(model, one.prompt)
            with timed("reusing", times):
                plain.read([one])


def evaluation(model, study, task):
    """A `generate` call for each question, as lmms-eval makes it, from one for each image."""
    for scene in (scene for scene in task.scenes if scene.samples):
        question, family = scene.samples[0].question, model.family
        with timed("evaluation", len(scene.samples)):
            text = family.chat(f"{question.text}\n{after_question(study, question)}")
            inputs = family.inputs([scene.image()], text)
            inputs = {name: value.to(model.device) for name, value in inputs.items()}
            written = model.network.generate(**inputs, max_new_tokens=16, do_sample=False)
            model.tokenizer.decode(written[0, inputs["input_ids"].shape[1] :])


@torch.inference_mode()
def main(arguments, scratch):
    chosen = random_llava(scratch) if arguments.model == "llava" else {"model": arguments.model}
    options = {"images": arguments.images, "donors_by": arguments.donors_by} | chosen
    options |= {"tiling": not arguments.no_tiling, "limit": arguments.limit}
    study = Grounding(arguments.questions, probes=arguments.probe, **options)
    worker, tasks = worker_and_tasks(study)
    model, seen, counts = worker.runner.model, [], Counter()
    with timed("start"):
        list(worker(replace(tasks[0], scenes=())))
    for remembered in model._image_work:
        remembered.clear()
    taken = tasks[:: -(-len(tasks) // (arguments.tasks or len(tasks)))]
    # The first blocks of donors also hold the remainder.
    taken = tasks[-1:] if arguments.tasks == 1 else taken
    for task in taken:
        passes, tokens, questions = run_task(worker, task)
        if passes:
            floor(model, list(new_images(passes, seen)), tokens)
            if arguments.passes:
                baselines(model, passes, arguments.passes)
            evaluation(model, study, task)
            counts.update(questions=questions, variants=len(passes), tokens=round(tokens))

    print(f"{chosen['model']}, {torch.get_num_threads()} thread(s), load {os.getloadavg()[1]:.1f}")
    print(
        f"{arguments.probe}: {len(taken)} of {len(tasks)} tasks, {len(seen)} images, {dict(counts)}"
    )
    start = seconds["start"] * len(taken) / len(tasks)
    ours, lowest = seconds["fast"] + start, seconds["encoding"] + seconds["decoding"]
    quick = seconds["quick encoding"] + seconds["quick decoding"]
    rows = {
        "fast engine, with its share of the start": ours,
        f"  of which the start's checks ({seconds['start']:.1f} s a run)": start,
        "floor": lowest,
        "  of which encoding": seconds["encoding"],
        "floor with the engine's own matrix kernels": quick,
        "passes that reuse the encoding": seconds["reusing"] + seconds["encoding"],
        "one pass per variant": seconds["one pass per variant"],
        "one ordinary evaluation, with no control": seconds["evaluation"],
    }
    for name, took in rows.items():
        if arguments.passes or "pass" not in name:
            print(f"  {name:<48}{took:>8.1f} s{took / ours:>7.2f} × fast")
    print(f"  the fast engine takes {ours / seconds['evaluation']:.2f} × one ordinary evaluation")
    print(
        f"  the fast engine takes {ours / lowest:.2f} × the floor, {ours / quick:.2f} × the other"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions")
    parser.add_argument("--images")
    parser.add_argument("--probe", default="words")
    parser.add_argument("--donors-by")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-500M-Instruct")
    parser.add_argument("--no-tiling", action="store_true")
    parser.add_argument("--limit", type=int)
    parser.add_argument("--tasks", type=int, help="take only so many tasks, evenly spaced")
    parser.add_argument("--passes", type=int, default=2, help="ordinary passes to time per task")
    with tempfile.TemporaryDirectory() as folder:
        main(parser.parse_args(), folder)
