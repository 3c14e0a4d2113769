"""A real Flower simulation with faulty clients. It saves who trained in each round, and the outcome."""

import sys
from dataclasses import asdict

import numpy as np
from flwr.app import Message
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.simulation import run_simulation

import dimkrum
from dimkrum.integrations.flower import RobustStrategy
from dimkrum.storage import save_state
from tests.integrations.flower_grid import content_of, to_record, to_weights
from tests.integrations.models import initial_weights, trained

NODES, ROUNDS, SAMPLED = 10, 6, 8
NAN, WRONG_SHAPE, CRASHING = 0, 1, 2

client_app, server_app = ClientApp(), ServerApp()


@client_app.train()
def train(message, context):
    client, round_ = context.node_config["partition-id"], message.content["config"]["server-round"]
    weights = trained(to_weights(message.content["arrays"]), client, round_)
    if client == NAN:
        weights["0.weight"][0, 0] = np.nan
    if client == WRONG_SHAPE:
        weights["0.weight"] = weights["0.weight"].T
    if client == CRASHING:
        raise RuntimeError("out of battery")
    return Message(content_of(weights), reply_to=message)


@client_app.evaluate()
def evaluate(message, context):
    client = context.node_config["partition-id"]
    metrics = {"num-examples": 1, "loss": np.nan if client == NAN else 0.5, f"extra{client}": 1}
    return Message(content_of({}, metrics), reply_to=message)


@client_app.query()
def identify(message, context):
    return Message(content_of({}, {"client": context.node_config["partition-id"]}), reply_to=message)


@server_app.main()
def main(grid, context):
    strategy = RobustStrategy(
        dimkrum.DimKrum(rho=0.1, noise=0.5, seed=0),
        fraction_train=SAMPLED / NODES,
        min_train_nodes=SAMPLED,
        min_available_nodes=NODES,
    )
    result = strategy.start(grid, to_record(initial_weights()), num_rounds=ROUNDS)
    queries = [
        Message(content_of({}), dst_node_id=node, message_type="query") for node in grid.get_node_ids()
    ]
    replies = grid.send_and_receive(queries)
    outcome = {
        "clients": {reply.metadata.src_node_id: reply.content["metrics"]["client"] for reply in replies},
        "reports": {round_: asdict(report) for round_, report in strategy.reports.items()},
        "losses": [metrics["loss"] for metrics in result.evaluate_metrics_clientapp.values()],
        "weights": result.arrays.to_torch_state_dict(),
    }
    save_state(sys.argv[1], outcome)


if __name__ == "__main__":
    ray = {"address": "local", "num_cpus": 1, "include_dashboard": False, "object_store_memory": 100 * 2**20}
    backend = {"init_args": ray, "client_resources": {"num_cpus": 1, "num_gpus": 0}}
    run_simulation(server_app, client_app, NODES, backend_config=backend)
