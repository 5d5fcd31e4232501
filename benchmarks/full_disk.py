"""Each study on a disk that really fills up, at several points, and then the same command again.

mount -t tmpfs -o size=8m tmpfs FOLDER     # or any other small, empty file system
python -m benchmarks.full_disk FOLDER
"""

import argparse
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from tests.grounding.tiny_models import smolvlm
from tests.runs.kills import assert_same_results, commands, execute, status_and_message

LARGEST_DISK = 64 << 20
# Of the finished folder's size. A run needs more than that while it has its journal.
FREE_SHARES = (0, *(0.3 * 1.4**step for step in range(12)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("disk", type=Path)
    disk = parser.parse_args().disk
    if shutil.disk_usage(disk).total > LARGEST_DISK:
        parser.error(f"This fills the file system of {disk}, so it must be a small one of its own.")
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(1, get_context("forkserver")) as pool,
    ):
        folder, out, ballast = Path(scratch), disk / "out", disk / "ballast"
        smolvlm(folder / "model")
        for name, command in commands(folder, folder / "model").items():
            assert execute([*command, "--out", folder / name]) == 0
            size = sum(file.stat().st_size for file in (folder / name).rglob("*"))
            for share in FREE_SHARES:
                ballast.write_bytes(bytes(shutil.disk_usage(disk).free - int(share * size)))
                status, message = pool.submit(status_and_message, [*command, "--out", out]).result()
                assert status == 0 or "No space left on device" in message, message
                ballast.unlink()
                assert execute([*command, "--out", out]) == 0
                assert_same_results(out, folder / name)
                shutil.rmtree(out)
                print(
                    f"{name}, room for {share:.0%}: status {status}, resumed. {message}", flush=True
                )
                if status == 0:
                    break


if __name__ == "__main__":
    main()
