"""Is the explanation about what was learnt?"""

import numpy as np

from counterprobe.arrays import Bools, Floats, Integers
from counterprobe.evidence.data.binning import Track
from counterprobe.evidence.data.samples import Stream
from counterprobe.evidence.method.faithfulness import ranked
from counterprobe.evidence.method.occlusion import Cells, mean_of_defined, spearman
from counterprobe.evidence.settings import Rank


def map_similarity(
    scores: Floats, untrained: Floats, cells: Cells, draws: int, rng: np.random.Generator
) -> Floats:
    """How alike two maps rank each modality's bins, and then with one rotated in time.

    Rotation keeps a map's smoothness, which alone makes unrelated maps look alike. The sign is
    left out, since an untrained network's is arbitrary.
    """
    within = []
    for seen in cells.seen.values():
        shifts = np.r_[0, rng.integers(len(seen), size=draws)]
        rotated = seen[(np.arange(len(seen)) + shifts[:, None]) % len(seen)]
        within.append(spearman(np.abs(scores[seen]), np.abs(untrained[rotated])))
    return mean_of_defined(within)


def inside_spans(stream: Stream, track: Track) -> Bools | None:
    """The bins whose centre lies in a known span, if the stream has any."""
    if stream.spans is None or not len(stream.spans):
        return None
    centres = track.edges.mean(axis=1, keepdims=True)
    if not track.timed:
        centres = stream.start + centres * (stream.stop - stream.start)
    return ((centres >= stream.spans[:, 0]) & (centres < stream.spans[:, 1])).any(axis=1)


def top_bins(scores: Floats, seen: Integers, rank: Rank) -> Floats:
    """1 on the best of `seen`, shared where bins tie: a flat map must not name the first."""
    ties = scores[seen] == scores[ranked(scores, seen, rank)[0]]
    return ties / ties.sum()


def span_hits(top: Floats, inside: Bools) -> Floats:
    """Whether one sample's top bin lies in the spans of another, which may be longer or shorter.

    The two are laid together at their starts, at their ends, and stretched to one length.
    """
    own = np.arange(len(top))
    places = [own, own + len(inside) - len(top), (own + 0.5) * len(inside) // len(top)]
    return inside[np.clip(places, 0, len(inside) - 1).astype(int)] @ top
