"""The settings of `counterprobe features`, and the limits on its input."""

from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated

from counterprobe.errors import InputError
from counterprobe.evidence.settings import TOKENIZER, ChosenLayout, Columns
from counterprobe.options import Device, Limit, Option, Settings

NONE = "none"
LOG_MEL = "log-mel"
SOUND_RATE = 16_000
LONGEST_RECORDING = 3600


@dataclass(frozen=True)
class Features(Settings):
    """What `extract_features` makes of which recordings. A model is a Hub name or a folder."""

    recordings: Annotated[
        str | Path, Option("A folder of videos or sound files.", "RECORDINGS", positional=True)
    ]
    _: KW_ONLY
    labels: Annotated[
        str | Path | None,
        Option(
            "A table of id, and optionally label, text, split and speaker.",
            "CSV",
            default_is="every recording, without labels",
        ),
    ] = None
    columns: Columns = None
    layout: ChosenLayout = None
    speech: Annotated[
        str | Path,
        Option("The Whisper model that finds the words and their times.", "MODEL"),
    ] = "openai/whisper-base"
    language: Annotated[
        str | None,
        Option("The spoken language, such as en.", "CODE", default_is="found in each recording"),
    ] = None
    text: Annotated[str | Path, Option("The encoder of the words, or none.", "MODEL")] = TOKENIZER
    audio: Annotated[
        str | Path, Option("A model like wav2vec 2.0, or log-mel, or none.", "MODEL")
    ] = "facebook/wav2vec2-base-960h"
    vision: Annotated[str | Path, Option("The encoder of the frames, or none.", "MODEL")] = (
        "facebook/dinov2-small"
    )
    frame_rate: Annotated[
        float, Option("Frames encoded per second of video.", "N", least=0.01, most=120)
    ] = 5.0
    limit: Limit = None
    device: Device = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("speech", "text", "audio", "vision"):
            typed = str(getattr(self, name)).strip().lower().replace("_", "-")
            if word := {NONE: NONE, LOG_MEL: LOG_MEL, "logmel": LOG_MEL}.get(typed):
                object.__setattr__(self, name, word)
        if self.speech == NONE:
            raise InputError("Words get their times from --speech. To go without, use --text none.")
        if self.text == self.audio == self.vision == NONE:
            raise InputError("--text, --audio and --vision are all none. Keep at least one.")
