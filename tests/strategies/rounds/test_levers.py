import numpy as np
import pytest
from bench import Bench, flat, recorded, timed_fleet
from safetensors.numpy import load_file

SLOW = {"fleet": "synthetic", "num-clients": 12, "cohort-size": 6, "deadline-s": 20.0}
KINDS = ["fedavg", "oort", "fedbuff", "pisces", "FedAvg"]


@pytest.mark.parametrize("strategy", KINDS)
def test_every_device_takes_the_same_steps(tmp_path, strategy):
    values = {"fleet": "ideal", "num-clients": 6, "partition": "dirichlet", "local-steps": 3}
    clients = recorded(tmp_path, values | {"strategy": strategy, "num-server-rounds": 1}).clients
    assert set(clients.local_steps) == {3}


@pytest.mark.parametrize("strategy", KINDS)
def test_a_device_stops_in_time_rather_than_miss_the_deadline(tmp_path, strategy):
    fleet = timed_fleet(tmp_path, [0.5, 0.5])
    (path := tmp_path / "fleet.csv").write_text(path.read_text().replace("1e4", "1e-3"))
    values = {
        **fleet,
        "strategy": strategy,
        "deadline-s": 10.0,
        "local-steps": 100,
        "num-server-rounds": 1,
    }
    clients = recorded(tmp_path, values | {"stop-in-time": True}).clients
    assert set(clients.outcome) == {"completed"}
    assert (clients.duration_s.between(7, 10) & (clients.local_steps < 100)).all()


def test_the_average_is_saved_and_evaluated_while_devices_train_the_newest(tmp_path):
    values = {"strategy": "fedavg", "fleet": "ideal", "num-clients": 4, "num-server-rounds": 3}
    first, second, third = (flat(event.arrays) for event in Bench(values).run(3))
    bench = Bench(values | {"averaging": 1.0})
    *_, last = bench.run(3)
    assert (flat(last.arrays) == third).all()
    shown = bench.strategy.shown(last.arrays)
    assert flat(shown) == pytest.approx((first + 2 * second + 3 * third) / 6, abs=1e-6)

    run = recorded(tmp_path, values | {"averaging": 1.0})
    saved = load_file(run.folder / "model.safetensors")
    assert all(np.allclose(saved[name], own, atol=1e-6) for name, own in shown.items())
    data = bench.experiment.data
    first_w, first_b, last_w, last_b = shown.values()
    hidden = np.maximum(np.reshape(data.x_test, (len(data.y_test), -1)) @ first_w.T + first_b, 0)
    right = (hidden @ last_w.T + last_b).argmax(1) == data.y_test
    assert run.summary["final_accuracy"] == pytest.approx(right.mean())


@pytest.mark.parametrize("strategy", ["oort", "fedbuff"])
def test_a_run_with_every_lever_resumes_exactly(tmp_path, strategy):
    values = {**SLOW, "strategy": strategy, "fedbuff.buffer": 2, "deadline-s": 1.3}
    values |= {"local-steps": 40, "stop-in-time": True, "averaging": 0.5}
    whole = recorded(tmp_path, values | {"num-server-rounds": 5})
    part = recorded(tmp_path, values | {"num-server-rounds": 2})
    resumed = recorded(tmp_path, values | {"num-server-rounds": 5, "resume": str(part.folder)})
    assert whole.clients.local_steps.min() < 40
    assert resumed.clients.equals(whole.clients)
    assert resumed.rounds.loss.equals(whole.rounds.loss)
