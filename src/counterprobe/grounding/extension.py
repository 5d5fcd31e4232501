"""Which of a folder's results a larger sample or another probe can keep, and what is left to do."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from counterprobe.grounding.data.screening import Assignment
from counterprobe.grounding.method.probe import Description
from counterprobe.grounding.settings import FOR_PROBES
from counterprobe.grounding.worker import Block
from counterprobe.inputs.digests import object_digest
from counterprobe.runs import SAMPLES, Result, StoredRun, Work, files


def contexts(
    probes: Sequence[Description], whole: Sequence[Block], sampled: Set[int]
) -> dict[str, str]:
    """For each probe, a digest of what its trials take from other samples."""
    found = {}
    for probe in probes:
        own = [b for b in whole if any(probe.name in a.probes for a in b.assignments.values())]
        taken: list[Any] = [sorted(sampled)] if probe.surveys else []
        if probe.describes:
            # Their descriptions are stored with its own.
            taken += [(other.name, other.parameters) for other in probes if other.repair]
        if "donors" in probe.needs:
            taken += sorted(
                [(c.digest, c.samples[0].question.sample) for c in b.scenes] for b in own
            )
        if {"boxes", "pixels"} & {*probe.needs, *probe.wants}:
            taken += sorted(moves for block in own for moves in block.places.items())
        found[probe.name] = object_digest(taken)
    return found


@dataclass(frozen=True)
class Extension:
    """The column `probes` of the table `samples` says what has been tried on each sample."""

    samples: Set[int]
    contexts: Mapping[str, str]
    """By probe, in their order. A probe whose context has changed is computed again."""
    blocks: Sequence[Block]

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
        tried = _tried(result)
        return _only(result, [name for name in tried if before[name] == self.contexts[name]], tried)

    def left(self, work: Work) -> tuple[list[Block], set[int]]:
        """The blocks, each knowing what is stored; and the stored samples that lack a probe."""
        done = {result.key: _tried(result) for result in work.results(SAMPLES) if result.tables}
        blocks, lacking = [], set()
        for block in self.blocks:
            stored = {sample: done[sample] for sample in block.assignments if sample in done}
            lacking |= (own := {n for n in stored if self._due(n) != stored[n]})
            # A block that was merely interrupted is repeated whole.
            blocks.append(replace(block, stored=stored) if own else block)
        shown = {sample for sample, own in self._assignments.items() if own.preview}
        previews = files.written(work.folder / "previews")
        files.remove(*(path for path in previews if int(path.name.split(".")[0]) not in shown))
        return blocks, lacking

    def joined(self, new: Result, old: Result | None) -> Result:
        """One sample's result, as if all its probes had run together."""
        names = self._due(new.key)
        if old and old.tables:
            new = _only(new, [name for name in names if name not in _tried(old)], names)
            tables = {**new.tables, **old.tables}
            for name in old.tables.keys() & new.tables.keys():
                if "probe" in tables[name].column_names:
                    both = pa.concat_tables([old.tables[name], new.tables[name]])
                    ranks = pc.index_in(both["probe"], pa.array(names)).to_numpy()
                    tables[name] = both.take(np.argsort(ranks, kind="stable"))
            new = replace(new, tables=tables, skips=[*old.skips, *new.skips])
        return _marked(new, names)

    def _due(self, sample: int) -> list[str]:
        return [name for name in self.contexts if name in self._assignments[sample].probes]

    @cached_property
    def _assignments(self) -> dict[int, Assignment]:
        return {n: own for block in self.blocks for n, own in block.assignments.items()}


def _tried(result: Result) -> list[str]:
    return result.tables["samples"]["probes"][0].as_py().split()


def _marked(result: Result, probes: Sequence[str]) -> Result:
    if not result.tables:
        return result
    row: Any = result.tables["samples"]
    row = row.drop_columns(["probes"] * ("probes" in row.column_names))
    row = row.append_column("probes", [[" ".join(probes)]])
    return replace(result, tables={**result.tables, "samples": row})


def _only(result: Result, probes: Sequence[str], among: Sequence[str]) -> Result:
    """Without the rows and skips of the other probes."""
    if not (others := [name for name in among if name not in probes]):
        return result
    own_tables = {name + end for name in others for end in ("", "_controls", "_heads")}
    own_tables |= {"descriptions", "description_words"} if "mentions" in others else set()
    tables = {
        name: t.filter(~pc.field("probe").isin(others)) if "probe" in t.column_names else t
        for name, t in result.tables.items()
        if name not in own_tables
    }
    skips = [skip for skip in result.skips if skip.part.partition(" ")[0] not in others]
    tables = {name: table for name, table in tables.items() if len(table)}
    return _marked(replace(result, tables=tables, skips=skips), probes)
