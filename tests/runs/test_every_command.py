"""Over every command: no foreign file is lost, no old result passes for new, and no path leaks.

The names that a command writes, its flags and its input files are all found by the tests, so that
new ones are covered without being listed.
"""

import inspect
import json
import os
import pickle
import re
import shutil
import typing
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import typer
from PIL import Image

import counterprobe
from benchmarks.evidence_contest import write_video
from counterprobe import InputError, RunError, api
from counterprobe.cli import app
from counterprobe.codes import Codes
from counterprobe.evidence import Evidence
from counterprobe.grounding import Grounding
from counterprobe.inputs.digests import LEDGER
from counterprobe.runs import Work
from counterprobe.runs.files import LOCK
from counterprobe.runs.journal import Journal

CODES = "codes codes/rna.jsonl --k 2 --folds 2 --shuffles 3 --out {out}"
FIT = "--steps 2 --hidden 8"
CLIPS = "evidence/clips.npz --split test --out {out}"
VGMED = (
    "--dataset VGMED --q_type attribute --vgmed_root grounding --model_path grounding/model "
    "--output_root {out}"
)
COMMANDS = {
    "grounding": "grounding grounding/questions.jsonl --model grounding/model --donors 1 "
    "--no-tiling --out {out}",
    "audit": "audit grounding/questions.jsonl --model grounding/model --donors 1 --no-tiling "
    "--export --out {out}",
    "look": "look grounding/0.png Cat? --model grounding/model --out {out}",
    "encoder": f"{CODES} {FIT} --encoder codes/encoder --twins 1 --sweep 4",
    "embeddings": f"{CODES} {FIT} --embeddings codes/x.npz",
    "codes": f"{CODES} --codes codes/given.npz",
    "evidence": f"evidence {CLIPS} --predictor evidence/mofe --videos evidence/videos",
    "own": f"evidence {CLIPS} --predictor evidence/own/model.py:load --bins 6",
    "train": "train evidence/clips.npz --model early-concat --bins 6 --epochs 1 --out {out}",
    "text-features": "text-features evidence/clips.npz --encoder evidence/bert --tokens 8 "
    "--out {out}/made.npz",
    "features": "features evidence/videos --text none --audio log-mel --vision none "
    "--out {out}/made.npz",
    "methods": f"methods {CLIPS} --early-concat evidence/early-concat --mofe evidence/mofe",
    "router": f"router {CLIPS} --predictor evidence/mofe --sample 0 --hide text",
    "compare": "compare runs/a runs/b --out {out}",
    "mask-text": f"compat mask-text {VGMED}",
    "attention": f"compat attention {VGMED}",
    "q3": "compat q3 --checkpoints contest --skip-validation --resume --output-dir {out}",
    "router-heatmaps": "compat router-heatmaps --checkpoints contest --output-dir {out}",
}
STUDIES = ("grounding", "encoder", "embeddings", "codes", "evidence", "own")
SAME_FLAGS = ("codes", "embeddings", "own", "methods", "mask-text", "attention", "look", "audit")
"""Their flags are a study's, or are tried on another line."""
NOT_HERE = {
    "check": "writes nothing",
    "report": "is run on each study's folders",
    **dict.fromkeys(("demo", "code-transfer"), "takes long, so only its refusals are tried"),
    **dict.fromkeys(("diff-text", "diff-region", "mask-region"), "is mask-text's function"),
}


def declared_command(line):
    found = typer.main.get_command(app)
    for word in line.split():
        found = getattr(found, "commands", {}).get(word, found)
    return found


def test_every_command_is_covered():
    commands = typer.main.get_command(app).commands
    names = {*commands, *commands["compat"].commands} - {"compat"}
    assert names == {declared_command(line).name for line in COMMANDS.values()} | set(NOT_HERE)


@pytest.fixture
def drawing(monkeypatch):
    """Reports are left out until this is called."""
    report = counterprobe.Run.report
    monkeypatch.setattr(counterprobe.Run, "report", lambda self: None)
    return lambda: monkeypatch.setattr(counterprobe.Run, "report", report)


@pytest.fixture
def line(name, command, inputs, drawing):
    if name == "compare" and not (inputs / "runs").exists():
        for run, seed in (("a", 0), ("b", 1)):
            command(f"{COMMANDS['own']} --seed {seed}", inputs / "runs" / run)
    return COMMANDS[name]


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() or path.is_symlink())
    return {
        path.relative_to(folder): path.readlink() if path.is_symlink() else path.read_bytes()
        for path in files
        if path.name not in (LEDGER, LOCK)
    }


def stop_before_the_end(command, line, folder):
    def stop(*_, **__):
        raise RunError("stopped")

    with pytest.MonkeyPatch.context() as patch, pytest.raises(RunError, match="stopped"):
        patch.setattr(api, "_finish", stop)
        command(line, folder)


@contextmanager
def names_written(folder):
    """Also those that are gone by the end."""
    names, replace, append = set(), os.replace, Journal.append

    def note(path):
        if Path(path).is_relative_to(folder):
            names.add(Path(path).relative_to(folder))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "replace", lambda old, new: note(new) or replace(old, new))
        patch.setattr(
            Journal, "append", lambda self, result: note(self._path) or append(self, result)
        )
        yield names
    names.update(contents(folder))


def one_of_each_kind(names, rng):
    """The same code writes names that differ only in their numbers, and all tables or figures."""
    shuffled = rng.permutation(sorted(map(str, names)))
    kind = re.compile(r"\d+|(?<=tables/)[\w-]+|(?<=figures/)[\w-]+")
    return sorted({kind.sub("", name): Path(name) for name in shuffled}.values())


def plant_and_repeat(command, line, folder, names, rng):
    """Plant all `names`, and take away each one that is refused, until the command ends well."""
    ours = contents(folder)
    for name in names:
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        if rng.random() < 0.2:
            path.symlink_to(folder.parent / "elsewhere")
        else:
            path.write_bytes(b"mine " + rng.bytes(rng.integers(1, 40)))
    planted = set(names)
    while True:
        before = contents(folder)
        try:
            command(line, folder)
            break
        except InputError as error:
            named = [name for name in planted if f"{folder / name} " in f"{error} "]
            if not named and f"{folder} is damaged" in str(error):
                named = sorted(planted & ours.keys())
            assert named, error
        after = contents(folder)
        assert {name: after.get(name) for name in planted} == {n: before[n] for n in planted}
        if not ours:
            assert after == before, f"Work was done before {named[0]} was refused."
        planted.remove(named[0])
        (folder / named[0]).unlink()
        if named[0] in ours:
            (folder / named[0]).write_bytes(ours[named[0]])
    after = contents(folder)
    assert {name: after.get(name) for name in planted} == {name: before[name] for name in planted}
    assert not (folder.parent / "elsewhere").exists()


@pytest.mark.parametrize("name", [n for n in COMMANDS if n not in ("embeddings", "codes", "own")])
def test_foreign_files_survive_under_every_name_that_is_written(
    name, line, command, drawing, tmp_path
):
    rng, first = np.random.default_rng(0), tmp_path / "first"
    if name in ("grounding", "encoder", "evidence", "compare"):
        drawing()
    with names_written(first) as written:
        command(line, first)
    names = one_of_each_kind(written, rng)
    # A run folder inside another command's output is tried in full as the study's own.
    inner = [
        name
        for name in names
        if any((first / p / "summary.json").exists() for p in name.parents[:-1])
    ]
    names = sorted(set(names) - set(rng.permutation(inner)[3:]))
    scratch = {name.with_name(f".{name.name}.part") for name in names}
    beside = {name.with_name("mine.tex") for name in names} | {Path(".lock")}
    plant_and_repeat(command, line, tmp_path / "new", [*names, *scratch, *beside], rng)
    plant_and_repeat(command, line, first, [*names, *scratch, *beside], rng)


@pytest.mark.parametrize("name", ["grounding", "encoder", "evidence"])
def test_foreign_files_survive_in_an_unfinished_run(line, command, drawing, tmp_path, monkeypatch):
    rng, folder = np.random.default_rng(1), tmp_path / "run"
    stop_before_the_end(command, line, folder)
    drawing()
    monkeypatch.setattr(api, "write_report", lambda run, describe: None)
    command("report {out} --csv", folder)
    names = one_of_each_kind(contents(folder), rng)
    copies = [name for name in names if name.match("tables/*.csv")]
    plant_and_repeat(command, "report {out} --csv", folder, copies, rng)
    plant_and_repeat(command, line, folder, names, rng)


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("demo evidence --out {out}", "generated.npz"),
        ("demo evidence --out {out}", "report.html"),
        ("compat code-transfer --data a --embeddings b --out {out}/found.json", "found.json"),
    ],
)
def test_a_long_command_refuses_before_any_work(command, tmp_path, line, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match=name):
        command(line, tmp_path)
    assert contents(tmp_path) == {Path(name): b"mine"}


def test_a_tokenizer_is_saved_over_nothing_but_a_saved_one(tmp_path):
    from counterprobe.codes import Training, fit_tokenizer

    x, path = np.random.default_rng(0).normal(size=(32, 4)), tmp_path / "t.safetensors"
    for seed in (0, 1):
        (tokenizer := fit_tokenizer(x, Training(steps=1, hidden=8), seed=seed)).save(path)
    path.write_text("mine")
    with pytest.raises(InputError, match=path.name):
        tokenizer.save(path)
    assert path.read_text() == "mine"


def other_flags(line):
    """For each flag of the command, the words that give it another value."""
    words, declared = line.split(), declared_command(line)
    arguments = inspect.signature(declared.callback).parameters
    for option in declared.params:
        flag = option.opts[0]
        if not flag.startswith("-") or re.search(
            "out|help|dry-run|workers|scheduler|hf_home", flag
        ):
            continue
        now = words[words.index(flag) + 1] if flag in words else option.default
        kinds = list(parts_of(arguments[option.name].annotation))
        choices = [kind for kind in kinds if isinstance(kind, str)]
        if flag == "--device":
            yield f"{flag} cpu"
        elif bool in kinds:
            yield option.secondary_opts[0] if option.default else flag
        elif choices:
            yield f"{flag} {next(choice for choice in choices if choice != now)}"
        elif int in kinds:
            yield f"{flag} {int(now or 0) + 1}"
        elif float in kinds:
            yield f"{flag} {float(now or 1) / 2}"
        else:
            yield f"{flag} {'3' if ',' in (option.metavar or '') else './other'}"


def parts_of(annotation):
    yield annotation
    for part in typing.get_args(annotation):
        yield from parts_of(part)


def change(path, rng):
    """Edit an input a little, so that it stays valid. Returns whether it knew how."""
    content = path.read_bytes()
    match path.suffix:
        case ".safetensors":
            # The highest bit of one number's fraction, in the last tensor.
            at = len(content) - 2 - 4 * rng.integers(2)
            path.write_bytes(content[:at] + bytes([content[at] ^ 0x40]) + content[at + 1 :])
        case ".npz":
            arrays = dict(np.load(path))
            name = next(name for name in ("x", "codes", "audio") if name in arrays)
            arrays[name][-1] += 1
            np.savez(path, **arrays)
        case ".npy":
            np.save(path, np.load(path)[::-1])
        case ".png":
            Image.open(path).rotate(180).save(path)
        case ".mp4":
            write_video(path, 2, 1)
        case ".pkl" if "audio" in (sample := pickle.loads(content)):
            path.write_bytes(pickle.dumps(sample | {"audio": sample["audio"] * 2}))
        case ".jsonl":
            path.write_bytes(content.replace(b"Can you", b"Do you").replace(b"AC", b"CA", 1))
        case ".json" | ".jinja" | ".py":
            edits = (rb"1e-(0[56]|12)", b"1e-02"), (rb"\* 1\.0", b"* 2.0"), (rb"User:", b"Human:")
            for old, new in edits:
                content = re.sub(old, new, content)
            return content != path.read_bytes() and path.write_bytes(content)
        case _:
            return False
    return True


def assert_same(folder, fresh):
    """All but what tells where and how the command ran."""
    ours, theirs = contents(folder), contents(fresh)
    assert ours.keys() == theirs.keys()
    for name in ours:
        if name.suffix == ".parquet":
            frames = (pd.read_parquet(root / name) for root in (folder, fresh))
            pd.testing.assert_frame_equal(*frames, rtol=1e-3, atol=1e-5, obj=str(name))
        elif name.name == "summary.json":
            assert json.loads(ours[name])["counts"] == json.loads(theirs[name])["counts"]
        elif not name.name.endswith("manifest.json"):
            assert ours[name] == theirs[name], name


@pytest.mark.parametrize("name", COMMANDS)
def test_after_any_one_change_a_command_refuses_or_equals_a_fresh_one(
    name, line, command, inputs, tmp_path
):
    rng, earlier = np.random.default_rng(2), [tmp_path / "finished"]
    command(line, earlier[0])
    if name in STUDIES:
        earlier.append(tmp_path / "unfinished")
        stop_before_the_end(command, line, earlier[1])
    noticed = []

    def repeat(line, what):
        again, fresh = tmp_path / "again", tmp_path / "fresh"
        shutil.copytree(earlier[rng.integers(len(earlier))], again)
        try:
            command(line, again)
        except (InputError, RunError) as error:
            noticed.extend([what] if re.search("holds an|has changed", str(error)) else [])
        else:
            command(line, fresh)
            # An audit keeps the runs of earlier models and benchmarks, under other digests.
            for run in list(again.glob("runs/*/*")) if name == "audit" else ():
                if not (fresh / run.relative_to(again)).exists():
                    shutil.rmtree(run)
            try:
                assert_same(again, fresh)
            except AssertionError as error:
                raise AssertionError(f"An old result was kept after a change of {what}") from error
            noticed.extend([what] if contents(again) != contents(earlier[0]) else [])
        for folder in (again, fresh):
            shutil.rmtree(folder, ignore_errors=True)

    for flag in () if name in SAME_FLAGS else other_flags(line):
        without = re.sub(rf" {flag.split()[0]} [^-]\S*", "", line)
        repeat(f"{without} {flag}", flag)
    for path in one_of_each_kind(input_files(line, inputs), rng):
        content = path.read_bytes()
        try:
            if change(path, rng):
                repeat(line, path.relative_to(inputs))
        finally:
            path.write_bytes(content)
    assert noticed


@pytest.mark.parametrize("name", [*STUDIES, "features"])
def test_a_file_that_changes_during_a_run_taints_no_result(line, command, inputs, tmp_path):
    rng, fresh, begin = np.random.default_rng(3), tmp_path / "fresh", Work.map
    command(line, fresh)
    for number, path in enumerate(one_of_each_kind(input_files(line, inputs), rng)):
        content, folder = path.read_bytes(), tmp_path / str(number)
        known = change(path, rng)
        changed = path.read_bytes()
        path.write_bytes(content)
        if not known or path.suffix in (".json", ".jinja"):
            continue

        def meanwhile(*arguments, path=path, changed=changed, **options):
            with path.open("r+b") as file:
                file.write(changed)
                file.truncate()
            begin(*arguments, **options)

        with pytest.MonkeyPatch.context() as patch, suppress(InputError, RunError):
            patch.setattr(Work, "map", meanwhile)
            try:
                command(line, folder)
            finally:
                path.write_bytes(content)
        try:
            command(line, folder)
        except InputError as error:
            # A file that only the user's own code reads shows in the predictor's outputs.
            assert path.suffix == ".npy" and "holds another run" in str(error)
        else:
            assert_same(folder, fresh)


@pytest.mark.parametrize("name", [*STUDIES, "audit", "look", "train", "compare", "router-heatmaps"])
def test_what_is_made_to_be_shared_names_no_folder(name, line, command, inputs, drawing, tmp_path):
    drawing()
    words = (str(inputs / w) if "/" in w and "{" not in w else w for w in line.split())
    command(" ".join(words), tmp_path)
    for path, content in contents(tmp_path).items():
        if path.suffix in (".html", ".json", ".md", ".csv", ".svg") or path.stem == "skipped":
            assert inputs.name.encode() not in content, path
            assert str(tmp_path.parent).encode() not in content, path


@pytest.mark.parametrize("name", ["grounding", "encoder", "evidence"])
def test_its_stored_settings_repeat_a_run(name, line, command, tmp_path):
    command(line, first := tmp_path / "first")
    files = {Path(word).name: word for word in line.split() if "/" in word}
    stored = counterprobe.Run(first).settings
    settings = {key: files.get(str(value), value) for key, value in stored.items()}
    study = {"grounding": Grounding, "encoder": Codes, "evidence": Evidence}[name](**settings)
    again = counterprobe.run(study, tmp_path / "again")
    assert again.manifest == counterprobe.run(study, first).manifest
    assert contents(again.path) == contents(first)


def input_files(line, inputs):
    """Those that the command names, those in the folders that it names, and its side files."""
    named = [inputs / word.partition(":")[0] for word in line.split()[1:] if "{" not in word]
    named = [path.parent if path.suffix in (".py", ".jsonl") else path for path in named]
    found = {file for path in named if path.exists() for file in (path, *path.rglob("*"))}
    return sorted(path for path in found if path.is_file())
