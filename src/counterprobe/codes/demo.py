"""A real pretrained protein encoder on real proteins, beside its untrained twin."""

from pathlib import Path

from counterprobe.codes.study import Codes


def demo_study(folder: Path, device: str) -> Codes:
    """The proteins' source and licence are in demo_data/CREDITS.md."""
    proteins = Path(__file__).parent / "demo_data" / "proteins.faa"
    return Codes(proteins, encoder="facebook/esm2_t6_8M_UR50D", device=device)
