"""Reading multimodal data sets, and bringing their streams to one grid of bins."""
