"""FLTrust, the one rule that calls the server's own code, under each framework and from files."""

import json

import numpy as np
import pytest

import dimkrum
from dimkrum import files
from tests.integrations.models import initial_weights, trained
from tests.integrations.servers import under

START = {"weight": initial_weights()["0.weight"]}


class TrainOnServer:
    def __init__(self, client=0):
        self.client = client

    def __call__(self, weights):
        if isinstance(weights, list):
            return list(self(dict(zip(START, weights, strict=True))).values())
        return {name: own - weights[name] for name, own in trained(weights, self.client, 1).items()}


@under()
def test_a_round_equals_the_direct_api(serve):
    rule = dimkrum.FLTrust(TrainOnServer())
    run = serve(rule, START, lambda client, round_, weights: trained(weights, client, round_), rounds=1)
    expected = rule([trained(START, client, 1) for client in range(5)], None, START, "weights")
    assert 0 < len(run.reports[1].selected) == len(expected.selected) < 5
    np.testing.assert_allclose(run.weights["weight"], expected.update["weight"], atol=1e-7)


def test_an_nvflare_job_holds_a_callable_object(tmp_path):
    pytest.importorskip("nvflare")
    from nvflare import FedJob

    from dimkrum.integrations.nvflare import RobustAggregator

    job = FedJob("job")
    job.to_server(RobustAggregator(dimkrum.FLTrust(TrainOnServer(3))), id="aggregator")
    job.export_job(str(tmp_path))
    (component,) = json.loads(next(tmp_path.rglob("config_fed_server.json")).read_text())["components"]
    held = component["args"]["rule"]["args"]["train_on_server"]
    assert held == {"path": f"{__name__}.TrainOnServer", "args": {"client": 3}}


@pytest.mark.parametrize(
    ("name", "train"), [("fltrust", lambda weights: weights), ("arc+fltrust", TrainOnServer())]
)
def test_nvflare_refuses_what_a_job_cannot_hold(name, train):
    pytest.importorskip("nvflare")
    from dimkrum.integrations.nvflare import RobustAggregator

    with pytest.raises(ValueError, match="callable object"):
        RobustAggregator(dimkrum.make_rule(name, train_on_server=train))


def test_the_aggregate_command_refuses_it(cli, tmp_path):
    files.save(client := tmp_path / "client.npz", START)
    outcome = cli("aggregate", str(client), "--output", str(tmp_path / "out.npz"), "--rule", "fltrust")
    assert outcome.code == 1 and "fltrust trains on the server's own data" in outcome.err
