"""The errors that users catch."""


class Error(Exception):
    """The base of every error that Sporeling raises."""


class ModelError(Error):
    """The model file is missing, damaged or inconsistent."""


class UnsupportedError(Error):
    """The model or the option is valid, but Sporeling cannot run it."""


class InputError(Error, ValueError):
    """An input or an argument has the wrong name, type, rank or size."""


class DeviceError(Error):
    """A device is unknown or absent, or the devices asked for cannot run the whole model."""


class RunError(Error):
    """A run failed or was stopped. The session stays usable."""


class QueueFull(RunError):
    """A runner has no room for another request."""


class AssumptionFailed(Error):
    """The inputs may be valid, but this plan was made for others. The session plans again and repeats the run."""
