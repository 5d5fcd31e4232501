"""The two ways in which counterprobe stops, each with its exit status."""


class InputError(ValueError):
    """Bad input (status 2). The message names the file, the place, the cause and the mend."""


class RunError(RuntimeError):
    """The input was accepted but the run failed (status 1). Finished samples are kept."""
