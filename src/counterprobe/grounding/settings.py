"""The grounding study's options."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from counterprobe.errors import InputError
from counterprobe.options import (
    RUNNING,
    VERDICTS,
    Device,
    Engine,
    Limit,
    Margin,
    Option,
    Seed,
    Settings,
    Study,
    between_commas,
    named_columns,
)

if TYPE_CHECKING:
    from pandas import DataFrame
    from transformers import PreTrainedModel, ProcessorMixin

    from counterprobe.grounding.data.question import Question

PROBES = (
    "image", "order", "words", "regions", "attention", "pixels", "crossed", "flow", "heads",
    "vgrefine", "vcd", "fastv", "mentions",
)  # fmt: skip
FOR_PROBES = (
    "avoid_annotations", "paint", "window", "flow_paths", "heads", "heads_from", "keep",
    "max_new_tokens",
)  # fmt: skip
"""The settings that mean nothing without a probe that takes them."""
SHORT_ANSWER = "Answer the question using a single word or phrase."
INSTRUCTIONS = {
    "localization": "Please output 'yes' or 'no'(no extra output).",
    "attribute": SHORT_ANSWER,
}
"""VGMED's own, by its types of question."""
MOST_CONTROLS = 256
LONGEST_INSTRUCTION = 20_000
MOST_CELLS_A_SIDE = 12

_reading = partial(Option, group="Reading the benchmark")
_probing = partial(Option, group="Probes")
_asking = partial(Option, group="The prompt")
_loading = partial(Option, group="The model")

Model = Annotated[
    "str | Path | PreTrainedModel",
    Option(
        "A transformers image-text model, by Hub name or folder; or its name on the --server.",
        "MODEL",
        may_change=True,
    ),
]
Server = Annotated[
    str | None,
    Option(
        "Ask an OpenAI-compatible server, such as http://localhost:8000/v1. Any key is read from "
        "COUNTERPROBE_API_KEY.",
        "URL",
        may_change=True,
    ),
]
Concurrency = Annotated[
    int | None,
    Option(
        "Requests to the server that are in flight at once.",
        "N",
        default_is="8; for llama.cpp, its slots",
        least=1,
        most=512,
        may_change=True,
        group=RUNNING,
    ),
]
FlowPath = Literal["object>text", "label>answer", "image>text", "image>answer", "grey_from"]
BoxConvention = Literal[
    "xywh", "xyxy", "vgmed", "yxyx", "cxcywh", "yolo", "xywh/1", "xyxy/1", "xywh/100", "xyxy/100",
    "xywh/1000", "xyxy/1000", "yxyx/1000", "xywh/px", "xyxy/px",
]  # fmt: skip


def _line_breaks(text: str) -> str:
    """A shell passes `\\n` on as two characters."""
    return text.replace("\\n", "\n")


def _arrows(paths: Sequence[str]) -> list[str]:
    """A shell would take `>` for a redirection."""
    return [path.replace("-", ">") for path in paths]


def _share(text: str) -> float:
    try:
        number = float(text.rstrip("% "))
    except ValueError:
        raise InputError(f"{text!r} is not a number, such as 0.25 or 25%.") from None
    if "%" in text and number >= 100:
        raise InputError(f"A share must be under 100%, not {text}.")
    return number / 100 if "%" in text else number


def _require_fit_for_server(settings: "LookSettings | Grounding") -> None:
    if settings.server is None:
        if settings.concurrency:
            raise InputError("--concurrency applies only to a served model. Add --server.")
        return
    local = {field.name for field in fields(ModelSettings)} - {"device"}
    local |= {"answer_prefix", "processor"}
    for field in fields(settings):
        if field.name in local and getattr(settings, field.name) not in (field.default, ""):
            raise InputError(
                f"{field.name} applies only to a model that is loaded here, and a server has its "
                "own settings. Leave it out."
            )


@dataclass(frozen=True, kw_only=True)
class ModelSettings(Settings):
    """How the model is loaded and shown an image."""

    device: Device = "auto"
    device_map: Annotated[
        str | Mapping[str, int | str] | None,
        _loading("Spread the model over GPUs.", "auto|balanced|sequential", may_change=True),
    ] = None
    dtype: Annotated[
        Literal["auto", "float32", "float16", "bfloat16"],
        _loading("auto is float32 on a CPU, and the checkpoint's own on a GPU."),
    ] = "auto"
    base_model: Annotated[
        str | Path | None,
        _loading("The base of an adapter, or of a LLaVA projector.", "MODEL", may_change=True),
    ] = None
    template: Annotated[
        str | None,
        _asking("A prompt in place of the chat template, with {text} in it.", parse=_line_breaks),
    ] = None
    tiling: Annotated[
        bool,
        _loading("Let the processor cut images into tiles, if it does. --no-tiling is quicker."),
    ] = True
    pad_square: Annotated[bool, _loading("Pad images to a square, so that no crop cuts them.")] = (
        False
    )
    min_pixels: Annotated[int | None, _loading("The smallest image, for Qwen.", least=1)] = None
    max_pixels: Annotated[int | None, _loading("The largest image, for Qwen.", least=1)] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.template is not None and self.template.count("{text}") != 1:
            raise InputError("template needs {text} once, where the question goes.")


@dataclass(frozen=True, kw_only=True)
class LookSettings(ModelSettings):
    """How `look` asks its question and makes its map."""

    answer: Annotated[
        str | None, Option("The answer to explain.", "TEXT", default_is="the model's own")
    ] = None
    word: Annotated[
        str | None,
        Option(
            "Map this word of a long answer.",
            "WORD",
            default_is="the one that most needs the image",
        ),
    ] = None
    max_new_tokens: Annotated[int, Option("The longest answer.", least=1, most=1000)] = 256
    method: Annotated[
        Literal["tokens", "pixels"],
        Option("Show each cell's tokens alone on grey, or paint over each tile of pixels."),
    ] = "tokens"
    tiles: Annotated[
        int, Option("Tiles along each side, for the pixel map.", least=2, most=MOST_CELLS_A_SIDE)
    ] = 4
    tiling: Annotated[
        bool, _loading("Let the processor cut the image into tiles. A look shows it once, whole.")
    ] = False
    instruction: Annotated[
        str | None,
        Option(
            "Follows the question. '' leaves it out.",
            "TEXT",
            default_is="a request for a word or phrase, unless the question asks for more",
            parse=_line_breaks,
        ),
    ] = None
    engine: Engine = "fast"
    server: Server = None
    concurrency: Concurrency = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_fit_for_server(self)
        if self.answer is not None and not self.answer.strip():
            raise InputError("The answer is empty. Give one, or leave it out for the model's own.")
        if self.server is not None and self.method != "pixels":
            raise InputError("A served model's tokens are out of reach. Add --method pixels.")
        if self.server and (self.word or self.max_new_tokens != LookSettings.max_new_tokens):
            raise InputError(
                "A look at a served model explains only a short answer. For long ones, run "
                "`counterprobe grounding --probe mentions`."
            )
        if self.method != "pixels" and self.tiles != LookSettings.tiles:
            raise InputError("--tiles applies only to the pixel map. Add --method pixels.")


@dataclass(frozen=True)
class Grounding(ModelSettings, Study):
    """Does a vision-language model's answer depend on the image, on an object or on a word?"""

    name = "grounding"

    questions: Annotated[
        "str | Path | DataFrame | Sequence[Question] | Sequence[Mapping[str, Any]]",
        Option(
            "A benchmark's file or folder, or annotations in the COCO, Pascal VOC or YOLO layout. "
            "From Python also a list of Questions or dicts, a DataFrame or a Dataset.",
            "QUESTIONS",
            positional=True,
            may_change=True,
        ),
    ]
    model: Model
    images: Annotated[
        str | Path | None,
        Option("The folder of images.", "DIR", default_is="beside QUESTIONS", may_change=True),
    ] = None
    _: KW_ONLY
    server: Server = None
    processor: Annotated[
        "ProcessorMixin | None", Option("The processor of a loaded model.", may_change=True)
    ] = None
    probes: Annotated[
        Sequence[str | Any],
        Option(f"{', '.join(PROBES)}, or FILE.py:NAME. Repeat it for several.", "NAME", "--probe"),
    ] = ("image",)
    by: Annotated[
        str | None, Option("Also break the result down by this field.", "FIELD", group=VERDICTS)
    ] = None
    sample: Annotated[
        int | None,
        Option("Use a random sample of about N images. A larger N then extends the run.", least=1),
    ] = None
    limit: Limit = None
    layout: Annotated[
        str | None,
        _reading("The published format of QUESTIONS.", "NAME", default_is="recognised"),
    ] = None
    columns: Annotated[
        Mapping[str, str] | Sequence[str],
        _reading(
            "Read a field from another column. Repeat it for several.", "FIELD=NAME", "--column"
        ),
    ] = ()
    boxes: Annotated[
        BoxConvention | None,
        _reading(
            "How boxes are written: their order, and any scale, as in xyxy or xyxy/1000.",
            "ORDER[/SCALE]",
            default_is="xywh, or the layout's own",
        ),
    ] = None
    shapes: Annotated[
        bool, _reading("Use an object's polygon or mask. --no-shapes takes its box, if it has one.")
    ] = True
    masks: Annotated[
        str | Path | None, _reading("A folder of PNG masks, one per image.", "DIR", may_change=True)
    ] = None
    classes: Annotated[
        str | Path | None, _reading("The names of the masks' classes.", "FILE", may_change=True)
    ] = None
    require_boxes: Annotated[bool, _reading("Skip records without boxes in every probe.")] = False
    frames: Annotated[
        int, _reading("Show a video as this many evenly spaced frames.", least=1, most=256)
    ] = 8
    margin: Margin = 0.05
    donors: Annotated[
        int, _probing("Other images to ask each question about.", least=1, most=MOST_CONTROLS)
    ] = 3
    donors_by: Annotated[
        str | None, _probing("Take donors only from images with the same value here.", "FIELD")
    ] = None
    mask: Annotated[
        Literal["zero", "mean", "knockout", "paint"] | None,
        _probing(
            "Zero the embeddings, put in their mean, or block attention to them. crossed can "
            "also paint over the pixels.",
            default_is="zero; for crossed, the text's attention is blocked",
        ),
    ] = None
    controls: Annotated[
        int | None,
        _probing(
            "The most controls per question.",
            default_is="16; 4 for flow and heads, 3 for pixels and repairs",
            least=1,
            most=MOST_CONTROLS,
        ),
    ] = None
    paint: Annotated[
        Literal["grey", "blur", "mean"] | None,
        _probing("What an object is painted over with.", default_is="grey"),
    ] = None
    window: Annotated[
        int | None,
        _probing("Layers that flow blocks at a time.", default_is="an eighth of them", least=1),
    ] = None
    flow_paths: Annotated[
        Sequence[FlowPath] | None,
        _probing(
            "A path for flow, such as image-text. Repeat it for several.",
            "PATH",
            "--path",
            default_is="all that the records allow",
            parse=_arrows,
        ),
    ] = None
    heads: Annotated[
        float | str | None,
        _probing("Heads to block: a number, or a share.", "N|SHARE", default_is="5%", parse=_share),
    ] = None
    heads_from: Annotated[
        str | Path | None,
        _probing("An earlier run, whose heads vgrefine takes.", "RUN", may_change=True),
    ] = None
    keep: Annotated[
        float | Sequence[float] | None,
        _probing(
            "The share of image tokens that fastv keeps. Repeat it for several.",
            "SHARE",
            default_is="0.25",
            parse=lambda texts: [_share(text) for text in between_commas(texts)],
        ),
    ] = None
    avoid_annotations: Annotated[
        bool, _probing("Skip an object whose controls would have to lie on other objects.")
    ] = False
    max_new_tokens: Annotated[
        int | None,
        _probing("The longest description, for mentions.", default_is="256", least=1, most=1000),
    ] = None
    synonyms: Annotated[
        str | Path | None,
        _probing(
            "For mentions: a line for each class, with its other names.", "FILE", may_change=True
        ),
    ] = None
    per_head: Annotated[bool, _probing("Also score each attention head.")] = False
    instruction: Annotated[
        str | None,
        _asking(
            "Follows each question. '' leaves it out.",
            "TEXT",
            default_is="one for its kind of answer, unless it has its own",
        ),
    ] = None
    question_type: Annotated[
        Literal["localization", "attribute"] | None,
        _asking("Ask as VGMED does: with its instruction for yes-or-no or for open questions."),
    ] = None
    answer_prefix: Annotated[
        str | None,
        _asking(
            "What the model writes before its answer, such as 'Answer:'. '' turns it off.",
            "TEXT",
            default_is="found from its first answers",
        ),
    ] = None
    previews: Annotated[int, Option("Show this many samples' masks.", least=0, group=RUNNING)] = 50
    seed: Seed = 0
    engine: Engine = "fast"
    batch_size: Annotated[
        int | None,
        Option(
            "Tokens per pass; halved if memory runs out.",
            "TOKENS",
            least=1,
            may_change=True,
            group=RUNNING,
        ),
    ] = None
    concurrency: Concurrency = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_fit_for_server(self)
        if self.server is not None and not isinstance(self.model, str):
            raise InputError("With a server, model is the name by which that server knows it.")
        given = [str(probe) if isinstance(probe, Path) else probe for probe in self.probes]
        named = dict.fromkeys(probe for probe in given if isinstance(probe, str))
        unknown = [name for name in named if name not in PROBES and not re.search(r"\.py\b", name)]
        if unknown or not given:
            raise InputError(
                f"probes must be among {', '.join(PROBES)}, or your own as FILE.py:NAME, not "
                f"{unknown[0] if unknown else self.probes!r}."
            )
        if self.mask == "paint" and ({"words", "regions"} & set(named) or "crossed" not in named):
            raise InputError(
                "--mask paint is for the crossed probe, without words or regions. To paint over "
                "single objects, use --probe pixels."
            )
        own = [probe for probe in given if not (isinstance(probe, str) and probe in PROBES)]
        object.__setattr__(self, "probes", (*(name for name in PROBES if name in named), *own))
        if self.heads is not None:
            object.__setattr__(self, "heads", heads := _share(str(self.heads)))
            if not (0 < heads < 1 or (heads >= 1 and heads.is_integer())):
                raise InputError(f"--heads is a whole number or a share under 1, not {heads:g}.")
        if self.keep is not None:
            shares = sorted(set(self.keep if isinstance(self.keep, Sequence) else [self.keep]))
            if not (shares and all(0 < share < 1 for share in shares)):
                raise InputError("--keep is a share between 0 and 1, such as 0.25 or 25%.")
            object.__setattr__(self, "keep", tuple(shares))
        object.__setattr__(self, "columns", named_columns(self.columns) or ())
        if len(self.instruction or "") + len(self.answer_prefix or "") > LONGEST_INSTRUCTION:
            raise InputError(
                f"The instruction is past the limit of {LONGEST_INSTRUCTION:,} characters. "
                "Shorten it."
            )
