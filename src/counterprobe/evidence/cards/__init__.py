"""One sample's evidence, as a person reads it."""
