"""The flags and output files of the five scripts that VGMED's users run."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Context, Option

from counterprobe.errors import InputError, say

COMMANDS = {
    "diff-text": "Mean distance between the label masked and a control masked.",
    "mask-text": "Mean distance between the clean pass and the label masked.",
    "diff-region": "Mean distance between the box masked and a control masked.",
    "mask-region": "Mean distance between the clean pass and the box masked.",
    "attention": "Attention ratio, KL and JS for each sample.",
}

_MODEL_TYPES = {
    "qwen2_5vl": ("qwen2_5_vl",),
    "qwen3vl": ("qwen3_vl", "qwen3_vl_moe"),
    "medgemma": ("gemma3",),
    "llava": ("llava", "llava_llama"),
    "llava_med": ("llava_mistral", "llava"),
    "huatuogpt_vision": ("llava_qwen2", "llava"),
}
# The grid that the benchmark's own code gives Qwen.
_QWEN_PIXELS = {"min_pixels": 784, "max_pixels": 50_176}


def vgmed(
    context: Context,
    dataset: Annotated[Literal["VGMED", "COCO"], Option("--dataset")],
    q_type: Annotated[Literal["localization", "attribute"], Option("--q_type")],
    model_path: Annotated[str, Option("--model_path")],
    output_root: Annotated[Path, Option("--output_root")],
    model_base_path: Annotated[str | None, Option("--model_base_path")] = None,
    model_type: Annotated[
        Literal[
            "auto", "qwen2_5vl", "qwen3vl", "medgemma", "llava", "llava_med", "huatuogpt_vision"
        ],
        Option("--model_type"),
    ] = "auto",
    device: Annotated[str, Option("--device")] = "auto",
    vgmed_root: Annotated[Path | None, Option("--vgmed_root")] = None,
    coco_root: Annotated[Path | None, Option("--coco_root")] = None,
    coco_annotation_root: Annotated[Path | None, Option("--coco_annotation_root")] = None,
    hf_home: Annotated[Path | None, Option("--hf_home")] = None,
    seed: Annotated[int, Option("--seed")] = 42,
    no_visualize: Annotated[bool, Option("--no_visualize")] = False,
    visualize_limit: Annotated[int, Option("--visualize_limit")] = 50,
    huatuo_repo: Annotated[str | None, Option("--huatuo_repo", help="Not needed.")] = None,
    qwen_vl_utils_path: Annotated[
        str | None, Option("--qwen_vl_utils_path", help="Not needed.")
    ] = None,
) -> None:
    if hf_home is not None:
        # The Hub's client reads it once, on import.
        os.environ["HF_HOME"] = str(hf_home)
    from counterprobe.api import run
    from counterprobe.cli.compat.vgmed_files import write_attention, write_means, write_previews
    from counterprobe.cli.terminal import show
    from counterprobe.grounding import Grounding
    from counterprobe.runs.files import recording, require_ours

    for flag, value in (
        ("--huatuo_repo", huatuo_repo),
        ("--qwen_vl_utils_path", qwen_vl_utils_path),
    ):
        if value is not None:
            say(f"{flag} is not needed, and is ignored.", aside=True)
    if dataset == "VGMED":
        images = annotations = _required(vgmed_root, "--vgmed_root", dataset)
    else:
        images = _required(coco_root, "--coco_root", dataset)
        annotations = _required(coco_annotation_root, "--coco_annotation_root", dataset)
    newer, older = (annotations / f"{dataset}_{q_type}{end}.jsonl" for end in ("", "_questions"))

    command = str(context.info_name).replace("-", "_")
    measure, _, masked = command.partition("_")
    probe = {"text": "words", "region": "regions", "": "attention"}[masked]
    study = Grounding(
        older if older.exists() and not newer.exists() else newer,
        model_path,
        images,
        probes=[probe],
        question_type=q_type,
        answer_prefix="",
        tiling=False,
        shapes=False,
        require_boxes=True,
        previews=visualize_limit,
        seed=seed,
        device=device,
        base_model=model_base_path,
        **_family_settings(model_path, model_base_path, model_type),
    )
    of_model = output_root / Path(os.path.normpath(Path.cwd() / model_path)).name
    name = f"{dataset}_{q_type}"
    means = f"{command}/{name}_mean_divergence_per_layer.pt"
    masks = f"{command}/masks/{dataset}/{q_type}"
    own = [means] if no_visualize else [means, f"{masks}/*.png"]
    own = [f"{name}_attention_*.pt"] if probe == "attention" else own
    folder = of_model / "runs" / f"{command}_{name}"
    # Not locked: the five commands may write for one model at the same time.
    with recording(of_model, "vgmed"):
        require_ours(of_model, own)
        finished = run(study, folder, keep_going=True)
        if probe == "attention":
            write_attention(finished, of_model, name)
        else:
            column = "target_vs_control" if measure == "diff" else "clean_vs_target"
            write_means(finished, column, of_model / means)
            if not no_visualize:
                write_previews(finished, of_model / masks)
    show(finished)


def _required(folder: Path | None, flag: str, dataset: str) -> Path:
    if folder is None:
        raise InputError(f"--dataset {dataset} needs {flag}.")
    return folder.expanduser()


def _family_settings(model: str, base_model: str | None, model_type: str) -> dict[str, Any]:
    from counterprobe.models.hub import locate_model

    config = locate_model(model, base_model).config
    found = str(config.get("model_type"))
    if model_type != "auto" and found not in _MODEL_TYPES[model_type]:
        raise InputError(
            f"--model_type is {model_type}, but the config of {model} says {found}. Use "
            "--model_type auto, or check --model_path."
        )
    if found.startswith("qwen"):
        return _QWEN_PIXELS
    if found == "llava" and model_type in ("llava_med", "huatuogpt_vision"):
        from counterprobe.grounding.model.families import HuatuoVision, LlavaMed

        # A conversion to transformers' format no longer says which of them it was.
        original = LlavaMed if model_type == "llava_med" else HuatuoVision
        return {"template": original.prompt, "pad_square": True}
    return {}
