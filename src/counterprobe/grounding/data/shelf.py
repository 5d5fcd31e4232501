"""Finding and decoding each record's images once, and which of them belong together."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from counterprobe.grounding.data.copies import Thumbnail, find_copies
from counterprobe.grounding.data.embedded import Embedded, ImageStore
from counterprobe.grounding.data.image_files import Found, ImageFolder, same_file_possible
from counterprobe.grounding.data.images import (
    Header,
    ImageFile,
    image_digest,
    load_image,
    read_header,
)
from counterprobe.grounding.data.question import Question
from counterprobe.grounding.data.shapes import Mask
from counterprobe.grounding.data.shown import ClipFile, file_and_stretch, in_one_picture
from counterprobe.grounding.data.unusable import Unusable

_NEARLY_BLACK = (
    "The image is nearly black, as a mask of class numbers is, or a colour file of 16 bits that "
    "uses few of them. Save it with 8 bits, as it should be seen."
)


class Doubts:
    """Warnings about the whole input, and about records, which are counted."""

    def __init__(self, general: Iterable[str]) -> None:
        self.general = list(general)
        self._counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}

    def add(self, question: Question, *sentences: str, example: str = "") -> None:
        for sentence in sentences:
            self._counts[sentence] += 1
            self._first.setdefault(sentence, f"{question.place}{example and ': '}{example}")

    def warnings(self) -> list[str]:
        return self.general + [
            f"{sentence} This concerns {f'{n:,} records, first ' * (n > 1)}{self._first[sentence]}."
            for sentence, n in self._counts.items()
        ]


class Read(NamedTuple):
    """What one look at an image found."""

    source: ImageFile | ClipFile
    digest: str
    thumbnail: Thumbnail

    @property
    def header(self) -> Header:
        return self.thumbnail.header


class Shelf:
    """Finds and decodes each image or clip once. Identical files are one."""

    def __init__(
        self,
        root: Path,
        questions: Sequence[Question],
        ruled_out: Mapping[int, Unusable],
        doubts: Doubts,
        frames: int,
    ) -> None:
        self.root, self._doubts, self._frames = root, doubts, frames
        self._sheets = ImageStore()
        self._by_digest: dict[str, Read] = {}
        self._by_file: dict[ImageFile | ClipFile, Read | Unusable] = {}
        self._faults = dict(ruled_out)
        self.reads: dict[int, tuple[Question, list[Read]]] = {}
        askable = [question for question in questions if not self.fault(question)]
        named = {(i, q.origin.alias) for q in askable for i in q.images if isinstance(i, str)}
        found = self._search(ImageFolder(root), named)
        self._some_in_place = any(isinstance(f, Found) and not f.searched for f in found.values())
        if videos := {(file_and_stretch(q.video)[0], "") for q in askable if q.video}:
            from counterprobe.inputs.video import VIDEO_SUFFIXES

            clips = self._search(ImageFolder(root, VIDEO_SUFFIXES), videos)
        for question in askable:
            if question.video:
                reads = [self._read_found(question, clips[file_and_stretch(question.video)[0], ""])]
            else:
                reads = [
                    self._read(image)
                    if isinstance(image, Embedded)
                    else self._read_found(question, found[str(image), question.origin.alias])
                    for image in question.images
                ]
            if fault := next((read for read in reads if isinstance(read, Unusable)), None):
                self._faults[question.sample] = fault
                continue
            whole = [read for read in reads if isinstance(read, Read)]
            self.reads[question.sample] = question, whole
            if any(read.header.animated for read in whole):
                doubts.add(question, "The image is an animation, and its first frame was used.")
            if any(0 < max(read.thumbnail.pixels) <= 16 for read in whole):
                doubts.add(question, _NEARLY_BLACK)

    def image(self, question: Question) -> Read:
        """The one that its boxes are on."""
        return self.reads[question.sample][1][question.focus or 0]

    def fault(self, question: Question) -> Unusable | None:
        return self._faults.get(question.sample)

    def clusters(self) -> dict[str, str]:
        """For each image's digest, the least of those that copies or shared records link it to."""
        from scipy.cluster.hierarchy import DisjointSet

        # In an order that does not depend on that of the records.
        small = {digest: self._by_digest[digest].thumbnail for digest in sorted(self._by_digest)}
        first, linked = dict[int, str](), DisjointSet(small)
        for digest, group in zip(small, find_copies(list(small.values())), strict=True):
            linked.merge(first.setdefault(group, digest), digest)
        if copies := next((sorted(own) for own in linked.subsets() if len(own) > 1), None):
            self._doubts.general.append(
                f"Some images are copies of others, such as {small[copies[0]].file.name} and "
                f"{small[copies[1]].file.name}. Copies count as one image, so these {len(small):,} "
                f"count as {len(first):,}."
            )
        sets = {frozenset(linked[r.digest] for r in reads) for _, reads in self.reads.values()}
        # The stretches of one video belong together.
        stretches = (tuple(own) for _, own in groupby(small, lambda digest: digest.split()[0]))
        for one, *others in (*sets, *stretches):
            for other in others:
                linked.merge(one, other)
        if len(sets) > (count := len({linked[min(own)] for own in sets})):
            self._doubts.general.append(
                f"Records that share an image or a video are not independent, so the {len(sets):,} "
                f"different things that they show count as {count:,}."
            )
        return {digest: least for own in linked.subsets() for least in [min(own)] for digest in own}

    def _search(
        self, folder: ImageFolder, names: Set[tuple[str, str]]
    ) -> dict[tuple[str, str], Found | Unusable]:
        results: dict[tuple[str, str], Found | Unusable] = {}
        claims = defaultdict(set)
        for name, alias in names:
            try:
                results[name, alias] = found = folder.search(name, alias)
                claims[found.path.resolve()].add(name)
            except Unusable as fault:
                results[name, alias] = Unusable(*fault.args)
        for key, result in results.items():
            if isinstance(result, Found) and result.shortened:
                rivals = claims[result.path.resolve()]
                if not same_file_possible(rivals):
                    listed = " and ".join(map(repr, sorted(rivals)[:2]))
                    detail = f"{listed} both end in the name of {result.path}. Check --images."
                    results[key] = Unusable("image_ambiguous", detail)
        return results

    def _read_found(self, question: Question, found: Found | Unusable) -> Read | Unusable:
        if isinstance(found, Unusable):
            return found
        path = found.path.resolve()
        shapes = question.boxes.shapes
        masks = {
            s.file.resolve() for s in shapes if isinstance(s, Mask) and isinstance(s.file, Path)
        }
        if path in masks:
            detail = f"{path} is the mask, not the image. Give --images the folder of images."
            return Unusable("image_missing", detail)
        if found.rival and found.rival.resolve() not in masks:
            both = f"{found.path.name} was used, not {found.rival}"
            self._doubts.add(question, "An image's name could mean two files.", example=both)
        if found.shortened or (found.searched and self._some_in_place):
            sentence = "An image is not where its record says, and was found by its file name."
            self._doubts.add(question, sentence, example=f"{question.image} as {found.path}")
        if question.video:
            return self._read(ClipFile(path, self._frames, file_and_stretch(question.video)[1]))
        return self._read(path)

    def _read(self, file: ImageFile | ClipFile) -> Read | Unusable:
        if file not in self._by_file:
            try:
                if isinstance(file, ClipFile):
                    # Its copies are found by its frames, laid side by side.
                    picture = self._sheets.take(in_one_picture(file.read()))
                    picture = replace(picture, name=file.path.name)
                    digest = f"{image_digest(file.path)} {file.stretch}"
                    header = read_header(picture)._replace(kind="video")
                else:
                    picture, header, digest = file, read_header(file), image_digest(file)
                if digest not in self._by_digest:
                    thumbnail = Thumbnail.of(picture, header, load_image(picture))
                    self._by_digest[digest] = Read(file, digest, thumbnail)
                self._by_file[file] = self._by_digest[digest]
            except Unusable as fault:
                self._by_file[file] = Unusable(*fault.args)
        return self._by_file[file]
