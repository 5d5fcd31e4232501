"""The predictor interface, the two built-in predictors, and their checkpoints."""
