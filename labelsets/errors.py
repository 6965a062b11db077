"""The exceptions for invalid input."""


class LabelsetsError(Exception):
    """An error that the user can correct. The message is one line that names the cause."""


class MissingSubsetError(LabelsetsError):
    """A dataset has no subset for the requested role."""
