"""Rules inside federated frameworks. Each submodule needs the extra of its name. See docs/integrations.md."""

from dimkrum.integrations.rounds import Report

__all__ = ["Report"]
