"""DICOM images in the greys that a viewer shows (DICOM PS3.3, C.11)."""

from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from counterprobe.arrays import Array
from counterprobe.errors import InputError

_INSTALL = 'In the counterprobe checkout, run pip install ".[dicom]"'


def dicom_shape(file: IO[bytes]) -> tuple[int, int, int]:
    """Width, height and number of frames, from the header alone."""
    header = _pydicom().dcmread(file, stop_before_pixels=True, force=True)
    if "Rows" not in header:
        raise ValueError("it is DICOM without an image, such as a report or a DICOMDIR")
    return int(header.Columns), int(header.Rows), int(header.get("NumberOfFrames") or 1)


def dicom_values(file: IO[bytes]) -> Array:
    """Colour values or 8-bit greys."""
    pydicom = _pydicom()
    data = pydicom.dcmread(file, force=True)
    stored = _stored_values(pydicom, data)
    if data.PhotometricInterpretation == "PALETTE COLOR":
        return pydicom.pixels.apply_color_lut(stored, data)
    if data.SamplesPerPixel > 1:
        return stored
    rescaling = _group(data, "PixelValueTransformationSequence")
    display = _group(data, "FrameVOILUTSequence")
    # Anonymisers leave these empty, and pydicom applies neither without the other.
    for name, neutral in (("RescaleSlope", 1), ("RescaleIntercept", 0)):
        if rescaling.get(name) in (None, ""):
            setattr(rescaling, name, neutral)
    values = pydicom.pixels.apply_modality_lut(stored, rescaling).astype(np.float64)
    if not np.isfinite(values).all():
        raise ValueError("some pixels are not finite")
    padding = _padding(stored, data)
    shares = _windowed(values, display)
    if shares is None and data.get("BitsStored") == 8 and (values == stored.astype(np.uint8)).all():
        shares = values / 255
    if shares is None:
        scanned = values if padding.all() else values[~padding]
        shares = (values - scanned.min()) / (np.ptp(scanned) or 1)
    greys = np.rint(255 * shares.clip(0, 1)).astype(np.uint8)
    white_is_low = data.PhotometricInterpretation == "MONOCHROME1"
    inverse = data.get("PresentationLUTShape") == "INVERSE" and not white_is_low
    return 255 - greys if white_is_low or inverse else greys


def _pydicom() -> Any:
    try:
        import pydicom
    except ImportError:
        raise InputError(f"Some images are DICOM. {_INSTALL}.") from None
    return pydicom


def _stored_values(pydicom: Any, data: Any) -> Array:
    if "TransferSyntaxUID" not in data.file_meta:
        # A bare data set, as old scanners write it.
        implicit = data.original_encoding[0]
        data.file_meta.TransferSyntaxUID = "1.2.840.10008.1.2" + ("" if implicit else ".1")
    syntax = data.file_meta.TransferSyntaxUID
    if not syntax.is_compressed:
        return data.pixel_array
    decoder = pydicom.pixels.get_decoder(syntax)
    # Decoders of lossy JPEG differ by a grey level, so prefer the ones that are always there.
    plugins = sorted(decoder.available_plugins, key=lambda name: name not in ("pillow", "pydicom"))
    if not plugins and any("gdcm" in line for line in decoder.missing_dependencies):
        raise InputError(f"Some images are DICOM in {syntax.name}, which needs GDCM. {_INSTALL}.")
    for plugin in plugins:
        try:
            return pydicom.pixels.pixel_array(data, decoding_plugin=plugin)
        except RuntimeError:
            continue
    raise ValueError(
        f"its pixels ({syntax.name}) are damaged, or need another decoder: try pip install "
        '"pylibjpeg[all]"'
    )


def _group(data: Any, name: str) -> Any:
    """Where the rescale or the window is: enhanced files keep them in functional groups."""
    for groups in ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"):
        if data.get(groups) and data.get(groups)[0].get(name):
            return data.get(groups)[0].get(name)[0]
    return data


def _padding(stored: Array, data: Any) -> NDArray[np.bool_]:
    """The pixels outside the scanned area, whose value says nothing about the range of greys."""
    ends = [data.get(name) for name in ("PixelPaddingValue", "PixelPaddingRangeLimit")]
    # Writers often store a negative value as an unsigned one.
    values = np.array([end for end in ends if isinstance(end, int)]).astype(stored.dtype)
    if not len(values):
        return np.zeros(stored.shape, bool)
    return (stored >= values.min()) & (stored <= values.max())


def _windowed(values: Array, display: Any) -> Array | None:
    """Shares of white under the file's first table or window, if it has one."""
    if display.get("VOILUTSequence"):
        table = display.VOILUTSequence[0]
        count, first, bits = table.LUTDescriptor
        entries = table.LUTData
        levels = np.frombuffer(entries, "<u2") if isinstance(entries, bytes) else np.array(entries)
        if bits == 8 and len(levels) < (count or 2**16):
            # Two entries share a word.
            levels = levels.astype("<u2").view(np.uint8)[: count or None]
        return levels[(values - first).clip(0, len(levels) - 1).astype(int)] / (2**bits - 1)
    centre, width = (display.get(name) for name in ("WindowCenter", "WindowWidth"))
    if centre in (None, "") or width in (None, ""):
        return None
    centre, width = float(np.ravel(centre)[0]), float(np.ravel(width)[0])
    function = str(display.get("VOILUTFunction") or "LINEAR").upper()
    if width <= 0:
        return None
    if function == "SIGMOID":
        return 0.5 + 0.5 * np.tanh(2 * (values - centre) / width)
    if function == "LINEAR_EXACT" or width <= 1:
        return (values - centre) / width + 0.5
    return (values - centre + 0.5) / (width - 1) + 0.5
