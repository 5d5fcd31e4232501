"""The built-in probes, each in one file, and how a setting names a probe."""

from collections.abc import Iterable
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

from counterprobe.errors import InputError
from counterprobe.grounding.method.probe import Description, Probe, readouts_of
from counterprobe.grounding.method.probes.attention import Attention
from counterprobe.grounding.method.probes.crossed import Crossed
from counterprobe.grounding.method.probes.fastv import FastV
from counterprobe.grounding.method.probes.flow import Flow
from counterprobe.grounding.method.probes.heads import Heads
from counterprobe.grounding.method.probes.image import ImageAudit
from counterprobe.grounding.method.probes.mentions import Mentions
from counterprobe.grounding.method.probes.order import Order
from counterprobe.grounding.method.probes.pixels import Pixels
from counterprobe.grounding.method.probes.regions import Regions
from counterprobe.grounding.method.probes.vcd import Vcd
from counterprobe.grounding.method.probes.vgrefine import VgRefine
from counterprobe.grounding.method.probes.words import Words
from counterprobe.grounding.method.runner import Abilities, Unsupported
from counterprobe.grounding.settings import FOR_PROBES, Grounding
from counterprobe.inputs.user_code import describe_failure, load_name, split_reference
from counterprobe.options import declared
from counterprobe.runs import StoredRun

_DIAGNOSES = ImageAudit, Order, Words, Regions, Attention, Pixels, Crossed, Flow, Heads, Mentions
BUILT_IN: dict[str, Any] = {probe.name: probe for probe in (*_DIAGNOSES, VgRefine, Vcd, FastV)}


def chosen_probes(settings: Grounding, abilities: Abilities) -> list[Probe]:
    """The probes that the settings name, each made with the settings that it has a field for."""
    # A model that can mask no token can still be shown a painted picture.
    given: dict[str, Any] = {} if abilities.edits else {"mask": "paint"}
    names = ("mask", "controls", *FOR_PROBES)
    given |= {name: value for name in names if (value := getattr(settings, name))}
    if settings.heads_from:
        # The heads say what the run is, wherever that folder lies.
        given["heads_from"] = _ranked_heads(settings.heads_from)
    probes, taken = [], set()
    for probe in settings.probes:
        found: Any = BUILT_IN.get(probe, probe) if isinstance(probe, str) else probe
        if reference := split_reference(found, "the probe"):
            found = load_name(*reference, "probe")
        if not hasattr(found, "trials") or isinstance(found, type):
            own = given.keys() & _fields(found)
            taken |= own
            found = _made(found, {name: given[name] for name in own})
        probes.append(found)
    for name in sorted(given.keys() & set(FOR_PROBES) - taken):
        flag = declared(Grounding)[name][1].flag or f"--{name.replace('_', '-')}"
        takers = " or ".join(key for key, probe in BUILT_IN.items() if name in _fields(probe))
        raise InputError(f"{flag} has no effect on these probes. Add --probe {takers}.")
    _require_distinct([Description.of(probe) for probe in probes])
    for probe in probes:
        require_able(abilities, probe, Description.of(probe).edits)
    return probes


def require_able(abilities: Abilities, probe: Probe, edits: Iterable[str]) -> None:
    if lacking := _lacking(abilities, probe, edits):
        painting = (Crossed("paint") if make is Crossed else make() for make in BUILT_IN.values())
        able = [p.name for p in painting if not _lacking(abilities, p, Description.of(p).edits)]
        raise Unsupported(
            f"The {probe.name} probe needs the model's inside ({', '.join(lacking)}), which "
            f"{abilities.name} does not offer. These work: {', '.join(able)}, and any probe of "
            "your own that changes only the image or the text."
        )


def _lacking(abilities: Abilities, probe: Probe, edits: Iterable[str]) -> list[str]:
    return abilities.lacks(edits, (s for readout in readouts_of(probe) for s in readout.signals))


def stored_probes(run: StoredRun) -> list[Description]:
    return [Description(**stored) for stored in run.recorded["probes"]]


def _ranked_heads(folder: str | Path) -> tuple[tuple[int, int], ...]:
    """The layer and number of the heads that found the objects best in an earlier run."""
    run = StoredRun(folder)
    if "vgrefine_fit" in run.tables:
        rows = run.table("vgrefine_fit")
    elif "attention_heads" in run.tables:
        rows = run.table("attention_heads", ["layer", "head", "kl"])
        rows = rows.groupby(["layer", "head"], as_index=False).mean()
    else:
        raise InputError(
            f"{folder} has ranked no heads. Give --heads-from a run on records with boxes, of "
            "--probe vgrefine or of --probe attention --per-head."
        )
    best = rows.nsmallest(VgRefine.best, "kl")
    return tuple(sorted(zip(best["layer"].tolist(), best["head"].tolist(), strict=True)))


def _fields(probe: Any) -> set[str]:
    return {field.name for field in fields(probe)} if is_dataclass(probe) else set()


def _made(maker: Any, settings: dict[str, Any]) -> Any:
    try:
        return maker(**settings) if callable(maker) else maker
    # The user's code can fail in any way.
    except Exception as error:
        name = getattr(maker, "__name__", type(maker).__name__)
        raise InputError(f"The probe {name} cannot be made: {describe_failure(error)}") from error


def _require_distinct(probes: list[Description]) -> None:
    seen: set[str] = set()
    for probe in probes:
        findings = (probe.finding(r, path) for r in probe.readouts for path in (None, *probe.paths))
        names = {name.lower() for name in (probe.name, *findings) if name}
        names |= {f"{name}_vs_plain" for name in names if probe.repair}
        if twice := sorted(names & seen):
            raise InputError(
                f"Two probes have the name {twice[0]!r}, for themselves or for a finding. Give "
                "each probe a name of its own."
            )
        seen |= names
