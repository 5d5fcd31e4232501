"""Finding pretrained models, and choosing where they run."""
