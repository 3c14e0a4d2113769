"""What clients sent, as a checked matrix that is read in place, and the way back to their structure."""

from dimkrum.updates.cohort import ClientId, Cohort, TooFewClientsError
from dimkrum.updates.reading import read_cohort, read_matrix

__all__ = ["ClientId", "Cohort", "TooFewClientsError", "read_cohort", "read_matrix"]
