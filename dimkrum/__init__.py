"""Backdoor-resistant federated aggregation."""
