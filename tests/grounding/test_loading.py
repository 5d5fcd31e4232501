"""Finding a model and fitting it into memory, with the Hub and the machine's limits posed."""

import json
import os
import shutil
import sys
from types import ModuleType, SimpleNamespace

import pytest
import torch
from huggingface_hub import constants, errors
from transformers import AutoModelForImageTextToText, core_model_loading

from counterprobe import InputError, RunError
from counterprobe.grounding.model import network
from counterprobe.grounding.model.families.square import SmolVLM
from counterprobe.grounding.model.vision_language import VisionLanguageModel
from counterprobe.grounding.settings import ModelSettings
from counterprobe.models import devices, hub
from counterprobe.runs.work import in_this_process

COMMIT = "0123456789abcdef" * 2 + "01234567"


def opened(folder, **options):
    return VisionLanguageModel(hub.locate_model(folder), ModelSettings(device="cpu", **options))


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """A cache that has only the config of owner/name."""
    folder = tmp_path / "models--owner--name" / "snapshots" / COMMIT
    folder.mkdir(parents=True)
    (folder / "config.json").write_text('{"model_type": "idefics3"}')
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    return folder


def test_the_short_commit_that_a_report_prints_resolves_offline(snapshot, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    source = hub.locate_model(f"owner/name@{COMMIT[:12]}")
    assert (source.revision, source.adapter) == (COMMIT, False)


@pytest.mark.parametrize("status", [None, 503])
@pytest.mark.parametrize(
    "proof", [f"snapshots/{COMMIT}/model.safetensors", f".no_exist/{COMMIT}/adapter_config.json"]
)
def test_an_outage_does_not_mean_that_there_is_no_adapter(snapshot, monkeypatch, proof, status):
    def download(name, file, revision):
        if (snapshot / file).exists():
            return snapshot / file
        cause = ConnectionError()
        cause.response = SimpleNamespace(status_code=status) if status else None
        raise errors.LocalEntryNotFoundError("The request failed.") from cause

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(hub, "hf_hub_download", download)
    with pytest.raises(InputError, match="HTTP 503" if status else "cannot be reached"):
        hub.locate_model(f"owner/name@{COMMIT}")
    with pytest.raises(errors.LocalEntryNotFoundError):
        hub.ModelSource("owner/name", COMMIT, {}, False).has("adapter_config.json")
    failed, status = status, 404
    assert not hub.locate_model(f"owner/name@{COMMIT}").adapter
    status = failed
    (path := snapshot.parents[1] / proof).parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    assert not hub.locate_model(f"owner/name@{COMMIT}").adapter


@pytest.mark.parametrize("allowed", [False, True])
def test_kernels_come_from_the_hub_only_if_the_user_says_so(monkeypatch, allowed):
    kernels = ModuleType("kernels")
    kernels.get_kernel = fetch = lambda name: "fetched"
    monkeypatch.setitem(sys.modules, "kernels", kernels)
    monkeypatch.setattr(hub, "find_spec", lambda _: True)
    monkeypatch.setattr(os, "environ", {"USE_HUB_KERNELS": "yes"} if allowed else {})
    with hub.without_hub_kernels():
        assert os.environ["USE_HUB_KERNELS"] == ("yes" if allowed else "NO")
        if allowed:
            assert kernels.get_kernel("owner/kernel") == "fetched"
        else:
            with pytest.raises(FileNotFoundError, match="USE_HUB_KERNELS=YES"):
                kernels.get_kernel("owner/kernel")
    assert kernels.get_kernel is fetch and bool(os.environ) == allowed


@pytest.mark.parametrize("method", ["bitsandbytes", "fp8"])
def test_a_quantised_checkpoint_keeps_its_type_and_needs_no_kernel(
    tiny, tmp_path, monkeypatch, method
):
    path = shutil.copytree(tiny("smolvlm"), tmp_path / "model") / "config.json"
    stored = {"dtype": "bfloat16", "quantization_config": {"quant_method": method}}
    path.write_text(json.dumps(json.loads(path.read_text()) | stored))
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    asked, load = {}, AutoModelForImageTextToText.from_pretrained

    def unquantised(_, **options):
        asked.update(options)
        return load(tiny("smolvlm"), dtype=options["dtype"], output_loading_info=True)

    monkeypatch.setattr(AutoModelForImageTextToText, "from_pretrained", unquantised)
    assert opened(path.parent).dtype == "bfloat16"
    assert method != "fp8" or asked["config"].quantization_config["dequantize"]


@pytest.mark.parametrize(
    ("own", "limits"),
    [
        (
            "0::/slurm/job/step",
            {"slurm/job/memory.max": "9000", "slurm/job/step/memory.max": "max"},
        ),
        ("0::/", {"memory.max": "9000\n"}),
        ("5:cpu:/\n4:memory:/docker/abc", {"memory/memory.limit_in_bytes": "9000"}),
    ],
)
def test_the_limit_of_a_container_or_a_job_counts(tmp_path, monkeypatch, own, limits):
    for name, text in (limits | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(devices, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(devices, "_CGROUPS", tmp_path)
    assert devices.memory_of(torch.device("cpu")) == 9000


@pytest.mark.parametrize("device_map", [None, "auto"])
def test_a_model_too_large_for_a_cpu_is_refused_before_it_is_read(tiny, monkeypatch, device_map):
    monkeypatch.setattr(network, "memory_of", lambda _: 1000)
    monkeypatch.setattr(SmolVLM, "load_network", None)
    with pytest.raises(
        InputError, match=r"does not fit on cpu in float32.*or use --dtype bfloat16"
    ):
        opened(tiny("smolvlm"), device_map=device_map)


def test_running_out_of_memory_while_weights_are_converted_is_recognised(tiny, monkeypatch):
    def fails(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory")

    folder = tiny("qwen3_moe")
    for operation in core_model_loading.ConversionOps.__subclasses__():
        monkeypatch.setattr(operation, "convert", fails)
    with pytest.raises(RunError, match="does not fit"):
        opened(folder)


def test_cudnn_keeps_all_of_float32_in_any_studys_tasks():
    def worker(_):
        yield torch.backends.cudnn.allow_tf32

    assert list(in_this_process(lambda: worker, [0])) == [False] and torch.backends.cudnn.allow_tf32
