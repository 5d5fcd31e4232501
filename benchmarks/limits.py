"""Each stated limit, passed by a real command whose memory and CPU time are capped.

python -m benchmarks.limits
"""

import gzip
import resource
import struct
import tempfile
import time
import zipfile
import zlib
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from benchmarks import limits_codes, limits_evidence
from tests.grounding.scenes import picture, write_lines
from tests.runs import kills, preloaded  # noqa: F401

MORE_MEMORY, CPU_SECONDS = 2 << 30, 60


def capped(arguments):
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + MORE_MEMORY,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS,) * 2)
    return *kills.status_and_message(arguments), time.process_time()


def huge_png(path):
    """Only the header, which claims 400 million pixels."""
    picture((8, 8)).save(path)
    content = bytearray(path.read_bytes())
    content[16:24] = struct.pack(">II", 20_000, 20_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path.write_bytes(content)


def huge_npz(path, name, shape, **others):
    """An archive whose directory claims an array that it does not hold."""
    np.savez_compressed(path, **others)
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
        with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
            header = {"descr": "<f4", "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(file, header)
        archive.filelist[-1].file_size += 4 * int(np.prod(shape))
    return path


def cases(at):
    from tests.grounding.tiny_models import smolvlm

    smolvlm(at / "model")
    picture((8, 8)).save(at / "a.png")
    huge_png(at / "huge.png")
    (at / "line.jsonl.gz").write_bytes(gzip.compress(b"x" * (1 << 24)) * 200)
    (at / "letters.fa.gz").write_bytes(gzip.compress(b">s\n" + b"ACGU" * 250_000 + b"\n") * 60)
    rng = np.random.default_rng(0)
    rows = [{"sequence": "".join(rng.choice(list("ACGU"), 40)), "family": i} for i in range(30)]
    rna, sid = write_lines(at / "rna.jsonl", rows), np.repeat(np.arange(30), 40)
    np.savez(at / "x.npz", x=rng.random((1200, 4)), sid=sid)

    def grounding(name, *flags, **fields):
        record = {"image": "a.png", "question": "Is there a cat?", "label": "cat"} | fields
        return ["grounding", write_lines(at / name, [record]), "--model", at / "model", *flags]

    def training(name, modalities, *flags):
        arrays = {f"m{i}": rng.random((20, 3, 2)) for i in range(modalities)}
        np.savez(at / name, **arrays, classification_labels=np.arange(20) % 2)
        return ["train", at / name, "--model", "mofe", *flags]

    codes = ["codes", rna, "--embeddings", at / "x.npz"]
    return {
        "image pixels": grounding("1", image="huge.png"),
        "line length": ["grounding", at / "line.jsonl.gz", "--model", at / "model"],
        "question length": grounding("2", question="cat " * 1_000_000),
        "prompt length": grounding("3", question="cat " + "猫" * 19_000),
        "controls": grounding("4", "--controls", 10**9),
        "vocabulary": [*codes, "--levels", ",".join("2" * 40)],
        "k": [*codes, "--k", 40],
        "letters": ["codes", at / "letters.fa.gz", "--embeddings", at / "x.npz"],
        "unpacked embeddings": [*codes[:3], huge_npz(at / "e.npz", "x", (1200, 10**8), sid=sid)],
        "modalities": training("many.npz", 30),
        "bins": training("few.npz", 2, "--bins", 10**9),
        "unpacked features": [
            *("train", huge_npz(at / "f.npz", "audio", (10**6, 1000, 100), id=sid)),
            *("--model", "mofe"),
        ],
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sources = (cases, limits_codes.cases, limits_evidence.cases)
        for name, command in (case for source in sources for case in source(Path(folder)).items()):
            with ProcessPoolExecutor(1, get_context("fork")) as pool:
                pending = pool.submit(capped, [*command, "--out", Path(folder, "out", name)])
                status, message, seconds = pending.result()
            print(f"{name}: status {status} after {seconds:.1f} s\n  {message}", flush=True)
