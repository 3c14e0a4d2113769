"""The strategy for Flower's legacy API, `flwr.server.strategy`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from flwr.common import EvaluateRes, FitIns, FitRes, Parameters, Scalar
from flwr.server import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import FedAvg

from dimkrum.files.npy import npy_bytes
from dimkrum.integrations.flower.common import RuleStrategy, counts_of, decode, try_averaging
from dimkrum.integrations.metrics import Claim, consistent_claims, is_number, weighted_means
from dimkrum.integrations.rounds import Inbox
from dimkrum.rules import Rule
from dimkrum.updates.arrays import Malformed


class LegacyRobustStrategy(RuleStrategy, FedAvg):
    """`RobustStrategy` for servers that use `aggregate_fit`. The rule knows clients by `cid`.

    Args:
        num_rounds: As in `ServerConfig`, which a strategy cannot see. The last round gets no noise.
        options: As for `RobustStrategy`, with positions in `buffers` and `ties`, and those of
            `flwr.server.strategy.FedAvg`. The run needs `initial_parameters`.
    """

    def __init__(self, rule: Rule, *, num_rounds: int, **options: Any):
        super().__init__(rule, num_rounds=num_rounds, **options)

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters:
        if (parameters := super().initialize_parameters(client_manager)) is None:
            raise ValueError(
                "pass initial_parameters: without them Flower takes the first model from a random client, "
                "and no rule can remove a backdoor that is in it from the start"
            )
        return parameters

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        try:
            self._global_weights = _decode_layers(parameters)
        except Malformed as fault:
            raise TypeError(f"the global model's {fault}") from None
        instructions = super().configure_fit(server_round, parameters, client_manager)
        self._asked = [proxy.cid for proxy, _ in instructions]
        return instructions

    def aggregate_fit(
        self, server_round: int, results: list[tuple[ClientProxy, FitRes]], failures: list[Any]
    ) -> tuple[Parameters | None, dict[str, Scalar]]:
        if failures and not self.accept_failures:
            return None, {}
        inbox = Inbox()
        for proxy, reply in results:
            try:
                inbox.add(proxy.cid, _decode_layers(reply.parameters), reply.num_examples)
            except Malformed as fault:
                inbox.reject(proxy.cid, str(fault))
        result = self._play(server_round, inbox, _running_statistics(self._global_weights or []))
        if result is None:
            return None, {}
        selected = [(proxy, reply) for proxy, reply in results if proxy.cid in result.selected]
        metrics = _average(self.fit_metrics_aggregation_fn, selected)
        return Parameters(list(map(npy_bytes, result.update)), "numpy.ndarray"), metrics | counts_of(result)

    def aggregate_evaluate(
        self, server_round: int, results: list[tuple[ClientProxy, EvaluateRes]], failures: list[Any]
    ) -> tuple[float | None, dict[str, Scalar]]:
        if failures and not self.accept_failures:
            return None, {}
        finite = [(proxy, reply) for proxy, reply in _by_cid(results) if is_number(reply.loss)]
        losses = consistent_claims(
            Claim(proxy, reply.num_examples, {"loss": reply.loss}) for proxy, reply in finite
        )
        return weighted_means(losses).get("loss"), _average(self.evaluate_metrics_aggregation_fn, finite)


def _decode_layers(parameters: Parameters) -> list[np.ndarray]:
    return [decode(position, data) for position, data in enumerate(parameters.tensors)]


def _running_statistics(layers: Sequence[np.ndarray]) -> Iterator[int]:
    """Layers have no names here, but torch's BatchNorm ends in a mean, a variance and a scalar counter."""
    for position, (mean, variance, counter) in enumerate(zip(layers, layers[1:], layers[2:], strict=False)):
        if counter.shape == () and counter.dtype == np.int64 and mean.shape == variance.shape:
            yield from (position, position + 1)


def _by_cid(results: Iterable[tuple[ClientProxy, Any]]) -> list[tuple[ClientProxy, Any]]:
    return sorted(results, key=lambda result: result[0].cid)


def _average(average: Callable[..., Any] | None, results: list[tuple[ClientProxy, Any]]) -> dict[str, Any]:
    if average is None:
        return {}
    claims = consistent_claims(
        Claim(proxy, reply.num_examples, reply.metrics) for proxy, reply in _by_cid(results)
    )
    return try_averaging(average, [(claim.num_examples, claim.metrics) for claim in claims]) or {}
