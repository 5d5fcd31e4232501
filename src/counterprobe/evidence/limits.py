"""The largest input that is accepted. docs/evidence.md lists these."""

MOST_MODALITIES = 8
# mofe has an expert for every subset of the modalities.
MOST_TRAINED_MODALITIES = 5
# Occlusion runs the predictor three times per bin, on all the bins.
MOST_BINS = 2048
MOST_CLASSES = 1000
MOST_CONTROLS = 1000
MOST_DIMENSIONS = 1 << 18
MOST_UNPACKED_BYTES = 64 << 30
