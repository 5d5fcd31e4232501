"""Training the built-in predictors."""
