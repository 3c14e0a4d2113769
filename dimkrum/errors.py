"""Errors that are about the installation. A bad argument raises ValueError or TypeError."""


class BackendUnavailableError(RuntimeError):
    """A back end that was asked for, or that the input needs, cannot run here."""


class MissingExtraError(ImportError):
    """A feature needs a package that one of dimkrum's extras installs."""
