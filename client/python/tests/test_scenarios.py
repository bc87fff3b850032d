"""Runs client/scenarios/scenarios.toml, which explains its own form, against both clients."""

import json
import os
import subprocess
import tomllib
from pathlib import Path

import numpy as np
import pytest
from middleman import Middleman
from servers import Server

import optstate

SCENARIOS = Path(__file__).parents[2] / "scenarios"
TENSORS = ("gradients", "parameters", "buffers", "add", "add_buffers")
CAUSES = {
    "damaged": optstate.Damaged,
    "disk_full": optstate.DiskFull,
    "displaced": optstate.Displaced,
    "forbidden": optstate.Forbidden,
    "limit": optstate.LimitExceeded,
    "not_found": optstate.SessionNotFound,
    "stale": optstate.StaleStep,
    "timeline_changed": optstate.TimelineChanged,
    "unauthenticated": optstate.Unauthenticated,
    "unavailable": optstate.Unavailable,
}


class GoDriver:
    def __init__(self, directory):
        command = ["go", "build", "-ldflags=-s", "-o", directory / "driver", "./driver"]
        like_the_server = {**os.environ, "CGO_ENABLED": "0"}  # The two then share their compiled packages.
        subprocess.run(command, cwd=SCENARIOS, env=like_the_server, check=True)
        self.process = subprocess.Popen(directory / "driver", stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def __call__(self, call):
        print(json.dumps(call), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def close(self):
        self.process.communicate()


class PythonDriver:
    def __init__(self, directory):
        self.directory = directory
        self.clients, self.handles = {}, {}

    def __call__(self, call):
        try:
            return self.do(**call) or {}
        except optstate.Error as error:
            cause = next((name for name, kind in CAUSES.items() if isinstance(error, kind)), None)
            return {"message": str(error), "unknown": isinstance(error, optstate.OutcomeUnknown), "error": cause}

    def close(self):
        for client in self.clients.values():
            client.close()

    def do(self, call, by, address, session, copy, **given):
        client, s = self.clients.get(by), self.handles.get(by)
        changes = {key: given[key] for key in ("parameters", "buffers", "remove") if key in given}
        if "extra" in given:
            changes["extra"] = given["extra"].encode()
        if "add" in given or "add_buffers" in given:
            changes["add"] = optstate.State(given.get("add", {}), given.get("add_buffers", {}))
        group = {"lr": 0.5, "momentum": 0.5}
        state = optstate.State(given.get("parameters"), rule=given.get("rule", "heavy-ball"), groups=[group])
        match call:
            case "create" | "open":
                if client:
                    client.close()
                client = self.clients[by] = optstate.connect(address, retry_for=0 if given.get("once") else 60)
                options = {key: given[key] for key in ("wire", "worker", "workers", "quorum") if key in given}
                opened = client.open(session, **options) if call == "open" else client.create(session, state, **options)
                self.handles[by] = opened
            case "step":
                result = s.step(given["gradients"], **changes)
                return {"repeated": result.repeated, "late": result.late}
            case "amend":
                s.amend(**changes)
            case "refresh":
                s.refresh()
            case "rewind":
                s.rewind(step=given["step"])
            case "upload":
                s.upload(state)
            case "checkpoint":
                s.checkpoint("best")
            case "delete":
                client.delete(session)
            case "fork":
                self.handles[by] = s.fork(copy)
            case "import":
                s.export(self.directory / copy)
                self.handles[by] = client.import_file(copy, self.directory / copy)
            case "view":
                tensors = {name: array.tolist() for name, array in {**s.parameters, **s.buffers}.items()}
                probe = {name: array.tolist() for name, array in s.probe.items()}
                return {"step": s.step_count, "extra": (s.extra or b"").decode(), "tensors": tensors, "probe": probe}
        return None


@pytest.fixture(scope="module", params=[PythonDriver, GoDriver], ids=["python", "go"])
def driver(request, tmp_path_factory):
    driver = request.param(tmp_path_factory.mktemp("driver"))
    yield driver
    driver.close()


@pytest.fixture(scope="module")
def mortal(binary, tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("scenarios") / "data")
    yield server
    server.kill()


@pytest.fixture(scope="module")
def middleman(mortal):
    middleman = Middleman(mortal)
    yield middleman
    middleman.close()


def filled(value, row):
    if isinstance(value, dict):
        return {key: filled(inner, row) for key, inner in value.items()}
    if isinstance(value, list):
        return [filled(inner, row) for inner in value]
    return row[value[1:]] if isinstance(value, str) and value.startswith("$") else value


def scripts():
    for title, scenario in tomllib.loads((SCENARIOS / "scenarios.toml").read_text()).items():
        for number, row in enumerate(scenario.get("each", [{}])):
            yield pytest.param(filled(scenario["script"], row), row.get("repeat", 1), id=f"{title} {number}")


@pytest.mark.parametrize(("script", "repeat"), list(scripts()))
def test_scenario(driver, mortal, middleman, name, script, repeat):
    middleman.faults.clear()
    middleman.newer = False
    wire = {}

    def stretched(values):
        return np.repeat(np.array(values, float), repeat).tolist()

    def call(call, by="main", copy=False, **given):
        address = middleman.address if by == "main" else mortal.address
        given |= {key: {n: stretched(v) for n, v in given[key].items()} for key in TENSORS if key in given}
        names = {"session": name + "-copy" * copy, "copy": name + "-copy"}
        return driver({"call": call, "by": by, "address": address, **names, **given})

    def check(expect=None, error=None, unknown=False, **line):
        if line["call"] == "create":
            line.setdefault("parameters", {"w": [4]})
            wire.update({"wire": line["wire"]} if "wire" in line else {})
        result = call(**line)
        assert ("message" in result, result.get("unknown", False)) == (bool(error or unknown), unknown), (line, result)
        assert not error or result.get("error") == error, (line, result)
        if expect:
            view = call("view", line.get("by", "main"))
            shown = result | view | view["tensors"]
            wanted = {key: stretched(value) if isinstance(value, list) else value for key, value in expect.items()}
            assert {key: shown.get(key) for key in expect} == wanted, line

    for line in script:
        if "on" in line:
            middleman.faults[line["on"]] += line["faults"]
        elif line.get("server") == "newer":
            middleman.newer = True
        elif line.get("server") == "start":
            mortal.start()
        elif line["call"] == "compare":
            check(call="open", by="fresh", **wire)
            assert call("view") == call("view", "fresh")
        else:
            check(**line)
    assert not any(middleman.faults.values()), "a fault was never met"
