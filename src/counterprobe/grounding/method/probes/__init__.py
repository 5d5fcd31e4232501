"""The built-in probes, each in one file, and how a setting names a probe."""

from collections.abc import Iterable, Sequence
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

from counterprobe.errors import InputError
from counterprobe.grounding.method.probe import Description, ReadyProbe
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


def chosen_probes(settings: Grounding, abilities: Abilities) -> list[ReadyProbe]:
    """The probes that the settings name, each made with the settings that it has a field for."""
    # A model that can mask no token can still be shown a painted picture.
    given: dict[str, Any] = {} if abilities.edits else {"mask": "paint"}
    names = ("mask", "controls", *FOR_PROBES)
    given |= {name: value for name in names if (value := getattr(settings, name))}
    if settings.heads_from:
        # The heads say what the run is, wherever that folder lies.
        given["heads_from"] = _ranked_heads(settings.heads_from)
    probes, taken = [], set[str]()
    for named in settings.probes:
        probe: Any = BUILT_IN.get(named, named) if isinstance(named, str) else named
        if reference := split_reference(probe, "the probe"):
            probe = load_name(*reference, "probe")
        if not hasattr(probe, "trials") or isinstance(probe, type):
            its_settings = {name: given[name] for name in given.keys() & _fields(probe)}
            taken |= its_settings.keys()
            probe = _made(probe, its_settings)
        probes.append(ReadyProbe.of(probe))
    for name in sorted(given.keys() & set(FOR_PROBES) - taken):
        flag = declared(Grounding)[name][1].flag or f"--{name.replace('_', '-')}"
        takers = " or ".join(key for key, probe in BUILT_IN.items() if name in _fields(probe))
        raise InputError(f"{flag} has no effect on these probes. Add --probe {takers}.")
    _require_distinct(probes)
    for probe in probes:
        require_able(abilities, probe, probe.edits)
    _require_effect(settings, probes)
    return probes


def require_able(abilities: Abilities, probe: ReadyProbe, edits: Iterable[str]) -> None:
    if lacking := abilities.lacks(edits, probe.signals):
        painting = (Crossed("paint") if make is Crossed else make() for make in BUILT_IN.values())
        others = map(ReadyProbe.of, painting)
        able = [other.name for other in others if not abilities.lacks(other.edits, other.signals)]
        raise Unsupported(
            f"The {probe.name} probe needs the model's inside ({', '.join(lacking)}), which "
            f"{abilities.name} does not offer. These work: {', '.join(able)}, and any probe of "
            "your own that changes only the image or the text."
        )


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


def _require_effect(settings: Grounding, probes: Sequence[ReadyProbe]) -> None:
    if settings.paint and not any("pixels" in probe.needs or probe.is_users for probe in probes):
        raise InputError("--paint has no effect here. Add --probe pixels, or --mask paint.")
    if settings.per_head and not any(probe.watches for probe in probes):
        raise InputError("--per-head scores attention heads. Add --probe attention.")
    asks_for_donors = settings.donors_by is not None or settings.donors != Grounding.donors
    if asks_for_donors and not any("donors" in probe.needs for probe in probes):
        raise InputError("--donors and --donors-by have no effect here. Add --probe image.")


def _require_distinct(probes: Sequence[Description]) -> None:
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
