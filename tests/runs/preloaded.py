"""What `kills` imports once, before any command is forked."""

import importlib

for module in (
    "grounding.job",
    "grounding.model.runner",
    "codes.model.quantisers",
    "evidence.worker",
    "cli.terminal",
):
    importlib.import_module(f"counterprobe.{module}")
# Optimisers import this on first use, and it takes seconds.
importlib.import_module("torch._dynamo")
