"""Which of a folder's results a larger sample or another probe can keep, and what is left to do."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from counterprobe.grounding.blocks import Block, Deal
from counterprobe.grounding.method.probe import Description
from counterprobe.grounding.settings import FOR_PROBES
from counterprobe.inputs.digests import object_digest
from counterprobe.runs import SAMPLES, Result, StoredRun, Work, files


class Extension:
    """The column `probes` of the table `samples` says what has been tried on each sample."""

    def __init__(self, deal: Deal, probes: Sequence[Description]) -> None:
        self.samples, self.blocks = deal.samples, deal.blocks
        self.contexts = {probe.name: _context(probe, probes, deal) for probe in probes}
        """By probe, in their order. A probe whose context has changed is computed again."""
        self._assignments = {n: a for block in self.blocks for n, a in block.assignments.items()}

    def may_differ(self, run: StoredRun, inputs: Mapping[str, str]) -> set[str]:
        """Whatever loses no result and changes none."""
        if run.manifest["state"] == "complete":
            rows = run.table("samples").reindex(columns=["sample", "probes"], fill_value="")
            done = dict(zip(rows["sample"], rows["probes"].str.split(), strict=True))
        else:
            done = {result.key: _tried(result) for result in run.results(SAMPLES) if result.tables}
        free, before = {"by", "margin", "fields"}, [*run.recorded.get("contexts", ())]
        if done.keys() <= self.samples:
            free |= {"sample", "total"}
        needed = [name for name in before if any(name in own for own in done.values())]
        if before != [*self.contexts] and needed == [n for n in self.contexts if n in needed]:
            # Each probe's own input covers the settings that it reads.
            free |= {"probes", "mask", "controls", "per_head", *FOR_PROBES}
            free |= inputs.keys() ^ run.manifest["inputs"].keys()
        return free

    def kept(self, run: StoredRun, result: Result) -> Result | None:
        before = run.recorded["contexts"]
        if not result.tables:
            return result if before == self.contexts and result.key in self.samples else None
        changed = [name for name in _tried(result) if before[name] != self.contexts[name]]
        return _without(result, changed)

    def left(self, work: Work) -> tuple[list[Block], set[int]]:
        """The blocks, each knowing what is stored; and the stored samples that lack a probe."""
        done = {result.key: _tried(result) for result in work.results(SAMPLES) if result.tables}
        lacking = {n for n in done.keys() & self._assignments.keys() if self._due(n) != done[n]}
        blocks = []
        for block in self.blocks:
            stored = {sample: done[sample] for sample in block.assignments if sample in done}
            # A block that was merely interrupted is repeated whole.
            blocks.append(block if lacking.isdisjoint(stored) else replace(block, stored=stored))
        shown = {sample for sample, assignment in self._assignments.items() if assignment.preview}
        previews = files.written(work.folder / "previews")
        files.remove(*(path for path in previews if int(path.name.split(".")[0]) not in shown))
        return blocks, lacking

    def joined(self, new: Result, old: Result | None) -> Result:
        """One sample's result, as if all its probes had run together."""
        if not (old and old.tables):
            return new
        names, new = self._due(new.key), _without(new, _tried(old))
        tables = {**new.tables, **old.tables}
        for name in old.tables.keys() & new.tables.keys():
            if "probe" in tables[name].column_names:
                both = pa.concat_tables([old.tables[name], new.tables[name]])
                ranks = pc.index_in(both["probe"], pa.array(names)).to_numpy()
                tables[name] = both.take(np.argsort(ranks, kind="stable"))
        tables["samples"] = _marked(tables["samples"], names)
        return replace(new, tables=tables, skips=[*old.skips, *new.skips])

    def _due(self, sample: int) -> list[str]:
        return [name for name in self.contexts if name in self._assignments[sample].probes]


def _context(probe: Description, probes: Sequence[Description], deal: Deal) -> str:
    """A digest of what the probe's trials take from other samples."""
    blocks = [b for b in deal.whole if any(probe.name in a.probes for a in b.assignments.values())]
    taken: list[Any] = [sorted(deal.samples)] if probe.surveys else []
    if probe.describes:
        # Their descriptions are stored with its own.
        taken += [(other.name, other.parameters) for other in probes if other.repair]
    if "donors" in probe.needs:
        dealt = ([(s.digest, s.samples[0].question.sample) for s in b.scenes] for b in blocks)
        taken += sorted(dealt)
    if probe.uses_boxes:
        taken += sorted(moves for block in blocks for moves in block.places.items())
    return object_digest(taken)


def _tried(result: Result) -> list[str]:
    return result.tables["samples"]["probes"][0].as_py().split()


def _marked(row: pa.Table, probes: Sequence[str]) -> pa.Table:
    return row.set_column(row.column_names.index("probes"), "probes", [[" ".join(probes)]])


def _without(result: Result, probes: Sequence[str]) -> Result:
    """Without the rows and skips of these probes."""
    if not probes:
        return result
    theirs = {name + end for name in probes for end in ("", "_controls", "_heads")}
    if "mentions" in probes:
        theirs |= {"descriptions", "description_words"}
    tables = {}
    for name, table in result.tables.items():
        if name == "samples":
            table = _marked(table, [probe for probe in _tried(result) if probe not in probes])
        elif "probe" in table.column_names:
            table = table.filter(~pc.field("probe").isin(probes))
        if len(table) and name not in theirs:
            tables[name] = table
    skips = [skip for skip in result.skips if skip.part.partition(" ")[0] not in probes]
    return replace(result, tables=tables, skips=skips)
