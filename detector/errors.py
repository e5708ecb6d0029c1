"""The failure that commands report as a message, without a traceback."""


class DetectorError(Exception):
    """A problem that the user can put right. The message names the file or setting at fault."""
