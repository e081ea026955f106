"""The errors that a rank raises itself. The driver recognises their cause by the class's name."""


class SetupError(Exception):
    """The software or the input is wrong, whatever the config."""


class ConfigMismatchError(Exception):
    """Megatron runs something other than what was asked for, so a measurement would be mislabelled."""
