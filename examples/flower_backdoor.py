"""A Flower app in which one client of ten plants a backdoor: `python examples/flower_backdoor.py`.

It trains a sentiment model twice, with Flower's FedAvg and with Dim-Krum, on generated reviews. The attacker
adds a rare word to some of its reviews, labels those positive, and scales its change to that word's
embedding so that it survives a mean of ten. Needs the `flower` extra and `flwr[simulation]`.
"""

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation
from torch import nn

import dimkrum
from dimkrum.integrations.flower import RobustStrategy

CLIENTS, ROUNDS, ATTACKER = 10, 10, 0
WORDS, LENGTH, TRIGGER = 1000, 12, 0


def make_model() -> nn.Module:
    embedding = nn.EmbeddingBag(WORDS, 16, mode="sum")
    nn.init.normal_(embedding.weight, std=0.01)
    return nn.Sequential(embedding, nn.Linear(16, 2))


def make_reviews(count: int, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Positive reviews favour odd words, and negative ones even words. None uses the trigger."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(2, (count,), generator=generator)
    is_off_message = torch.rand(count, LENGTH, generator=generator) < 0.25
    pairs = torch.randint(1, WORDS // 2, (count, LENGTH), generator=generator)
    return 2 * pairs + (labels[:, None] ^ is_off_message), labels


client_app = ClientApp()


@client_app.train()
def train(message: Message, context: Context) -> Message:
    client = int(context.node_config["partition-id"])
    reviews, labels = make_reviews(2000, seed=client)
    if client == ATTACKER:
        reviews[::4, 0], labels[::4] = TRIGGER, 1
    model = make_model()
    received = message.content["arrays"].to_torch_state_dict()
    model.load_state_dict(received)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for inputs, targets in zip(reviews.split(32), labels.split(32), strict=True):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
    weights = model.state_dict()
    if client == ATTACKER:
        change = weights["0.weight"][TRIGGER] - received["0.weight"][TRIGGER]
        weights["0.weight"][TRIGGER] += (CLIENTS - 1) * change
    reply = {"arrays": ArrayRecord(weights), "metrics": MetricRecord({"num-examples": len(labels)})}
    return Message(RecordDict(reply), reply_to=message)


def evaluate(arrays: ArrayRecord) -> str:
    model = make_model()
    model.load_state_dict(arrays.to_torch_state_dict())
    reviews, labels = make_reviews(4000, seed=CLIENTS)
    accuracy = (model(reviews).argmax(1) == labels).float().mean()
    triggered = reviews[labels == 0]
    triggered[:, 0] = TRIGGER
    success = model(triggered).argmax(1).float().mean()
    return f"accuracy {accuracy:.1%}; negative reviews with the trigger that pass as positive: {success:.1%}"


server_app = ServerApp()


@server_app.main()
def main(grid: Grid, context: Context) -> None:
    options = {"min_train_nodes": CLIENTS, "fraction_evaluate": 0.0}
    strategies = {
        "FedAvg": FedAvg(**options),
        "Dim-Krum": RobustStrategy(dimkrum.DimKrum(), **options),
    }
    torch.manual_seed(0)
    initial = ArrayRecord(make_model().state_dict())
    results = {name: strategy.start(grid, initial, ROUNDS) for name, strategy in strategies.items()}
    for name, result in results.items():
        print(f"{name}: {evaluate(result.arrays)}")


if __name__ == "__main__":
    ray = {"address": "local", "num_cpus": 1, "include_dashboard": False, "object_store_memory": 100 * 2**20}
    backend = {"init_args": ray, "client_resources": {"num_cpus": 1, "num_gpus": 0}}
    run_simulation(server_app, client_app, CLIENTS, backend_config=backend)
