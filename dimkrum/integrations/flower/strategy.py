"""The strategy for Flower's Message API."""

from collections.abc import Callable, Iterable, Mapping
from logging import INFO, WARNING
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.common import log
from flwr.common.constant import SType
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Result

from dimkrum.files.npy import npy_bytes
from dimkrum.integrations.flower.common import RuleStrategy, counts_of, decode, try_averaging
from dimkrum.integrations.metrics import Claim, consistent_claims
from dimkrum.integrations.rounds import Inbox
from dimkrum.updates import ClientId
from dimkrum.updates.arrays import Malformed, brief


class RobustStrategy(RuleStrategy, FedAvg):
    """Flower's `FedAvg` with a rule in place of the mean: `RobustStrategy(dimkrum.DimKrum())`.

    Clients send whole weights, which are read in place and checked against the global model. The rule
    knows them by node id. A crashed, slow or malformed client is rejected, and a round with too few valid
    clients keeps the old weights.

    Args:
        num_rounds: The last round, which gets no noise. `start` sets it; pass it if you run your own loop.
        device, buffers, ties, max_memory: As in a call of a rule. A record does not keep ties, so name them.
        fedavg_options: Those of `flwr.serverapp.strategy.FedAvg`.

    Attributes:
        reports: Round -> the `Report` of who was selected and rejected.
    """

    def summary(self) -> None:
        log(INFO, "\t├──> Rule: %r", self.rule)
        super().summary()

    def start(
        self, grid: Grid, initial_arrays: ArrayRecord, num_rounds: int = 3, *args: Any, **kwargs: Any
    ) -> Result:
        self.num_rounds = num_rounds
        result = super().start(grid, initial_arrays, num_rounds, *args, **kwargs)
        result.arrays = result.arrays or initial_arrays  # Flower leaves it empty if no round succeeded
        return result

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        try:
            self._global_weights = _decode_record(arrays)
        except Malformed as fault:
            raise TypeError(f"the global model's {fault}") from None
        messages = list(super().configure_train(server_round, arrays, config, grid))
        self._asked = [message.metadata.dst_node_id for message in messages]
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        if not self.fraction_train:
            return None, None
        inbox, contents = Inbox(), {}
        for reply in replies:
            node = reply.metadata.src_node_id
            try:
                contents[node] = content = _content_of(reply)
                inbox.add(node, _weights_in(content), self._num_examples(content))
            except Malformed as fault:
                inbox.reject(node, str(fault))
        if (result := self._play(server_round, inbox)) is None:
            return None, None
        selected = {node: contents[int(node)] for node in result.selected}
        metrics = self._average(self.train_metrics_aggr_fn, selected) or MetricRecord()
        arrays = {
            name: Array(str(array.dtype), array.shape, SType.NUMPY, npy_bytes(array))
            for name, array in result.update.items()
        }
        return ArrayRecord(arrays), MetricRecord({**metrics, **counts_of(result)})

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        contents: dict[ClientId, RecordDict] = {}
        for reply in replies:
            try:
                contents[reply.metadata.src_node_id] = _content_of(reply)
            except Malformed as fault:
                log(WARNING, "aggregate_evaluate: node %d %s", reply.metadata.src_node_id, fault)
        return self._average(self.evaluate_metrics_aggr_fn, contents)

    def _num_examples(self, content: RecordDict) -> object:
        key = self.weighted_by_key
        return next((record[key] for record in content.metric_records.values() if key in record), None)

    def _average(
        self, average: Callable[..., MetricRecord], contents: Mapping[ClientId, RecordDict]
    ) -> MetricRecord | None:
        claims = consistent_claims(
            Claim(contents[node], self._num_examples(contents[node]), _metrics_in(contents[node]))
            for node in sorted(contents)
        )
        if len(claims) < len(contents):
            text = "Left out the metrics of %d nodes, which lack a positive %r or the others' finite metrics"
            log(WARNING, text, len(contents) - len(claims), self.weighted_by_key)
        return try_averaging(average, list(map(_with_metrics, claims)), self.weighted_by_key)


def _content_of(reply: Message) -> RecordDict:
    if reply.has_error():
        raise Malformed(f"failed with error {reply.error.code}: {brief(reply.error.reason)}")
    return reply.content


def _weights_in(content: RecordDict) -> dict[str, np.ndarray]:
    records = list(content.array_records.values())
    if len(records) != 1:
        raise Malformed(f"sent {len(records)} ArrayRecords, expected 1")
    return _decode_record(records[0])


def _decode_record(record: ArrayRecord) -> dict[str, np.ndarray]:
    return {name: decode(name, array.data) for name, array in record.items()}


def _metrics_in(content: RecordDict) -> dict[tuple[str, str], Any]:
    return {
        (name, key): value for name, record in content.metric_records.items() for key, value in record.items()
    }


def _with_metrics(claim: Claim) -> RecordDict:
    """The client's reply with only the claim's metrics."""
    metric_records: dict[str, MetricRecord] = {}
    for (name, key), value in claim.metrics.items():
        metric_records.setdefault(name, MetricRecord())[key] = value
    return RecordDict({**claim.client.array_records, **claim.client.config_records, **metric_records})
