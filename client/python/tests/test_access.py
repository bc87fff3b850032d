import os
import subprocess
import time

import grpc
import numpy as np
import pytest
from servers import wait_until

import optstate
from optstate import _binary


def command(*args):
    return subprocess.run([_binary.PATH, *map(str, args)], check=True, capture_output=True, text=True).stdout.strip()


def certificate(directory, name):
    cert, key = directory / f"{name}.pem", directory / f"{name}-key.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1"
    names = ["-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*request.split(), *names, "-out", cert, "-keyout", key], check=True, capture_output=True)
    return cert, key


@pytest.fixture
def serve(tmp_path):
    processes = []

    def start(*flags):
        own = ["serve", "--listen", "127.0.0.1:0", "--data", tmp_path / "data", "--parent", str(os.getpid())]
        processes.append(subprocess.Popen([_binary.PATH, *own, *flags], stdout=subprocess.PIPE, text=True))
        with processes[-1].stdout as output:
            return output.readline().split()[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()


@pytest.fixture
def tokens(tmp_path):
    return tmp_path / "tokens"


@pytest.fixture
def token(tokens):
    return command("token", "create", "trainer", "--role", "worker", "--prefix", "team.", "--tokens", tokens)


def train(client):
    """Heavy ball on x²/2 from 4, with η = β = ½, goes to 2 and then to 0."""
    s = client.create("team.run", {"w": np.array([4.0])}, rule="heavy-ball", lr=0.5, momentum=0.5)
    for expected in (2.0, 0.0):
        s.step({"w": s.probe["w"]})
        assert s.parameters["w"][0] == expected
    assert s.state().velocity["w"][0] == -2.0
    return s


def test_a_worker_trains_over_tls_until_its_token_is_revoked(serve, tmp_path, tokens, token):
    cert, key = certificate(tmp_path, "server")
    address = serve("--tokens", tokens, "--tls-cert", cert, "--tls-key", key)
    for wrong in (None, token + "x"):
        with pytest.raises(optstate.Unauthenticated, match="token"):
            optstate.connect(address, token=wrong, ca=cert)
    for doubtful in ({}, {"tls": True}, {"ca": certificate(tmp_path, "stranger")[0]}):
        with pytest.raises(optstate.Unavailable):
            optstate.connect(address, token=token, timeout=0.3, **doubtful)

    with optstate.connect(address, token=token + "\n", ca=cert) as client:
        s = train(client)
        s.checkpoint("best", replace=True)
        assert [found.name for found in client.sessions()] == ["team.run"]
        with pytest.raises(optstate.Forbidden, match="needs admin"):
            client.delete("team.run")
        with pytest.raises(optstate.Forbidden, match=r"team\."):
            client.open("other")

        command("token", "revoke", "trainer", "--tokens", tokens)
        with pytest.raises(optstate.Unauthenticated, match="revoked"):
            for _ in range(600):
                s.step({"w": np.zeros(1)})
                time.sleep(0.05)


def test_mutual_tls_and_a_token_from_the_environment(serve, tmp_path, tokens, token, monkeypatch):
    (cert, key), (own_cert, own_key) = certificate(tmp_path, "server"), certificate(tmp_path, "client")
    address = serve("--tokens", tokens, "--tls-cert", cert, "--tls-key", key, "--tls-client-ca", own_cert)
    with pytest.raises(optstate.Unavailable):
        optstate.connect(address, token=token, ca=cert, timeout=0.3)
    saved = tmp_path / "token.txt"
    saved.write_bytes(f"\ufeff{token}\r\n".encode())
    for name, value in {"SERVER": address, "TOKEN_FILE": saved, "CA": cert, "CERT": own_cert, "KEY": own_key}.items():
        monkeypatch.setenv(f"OPTSTATE_{name}", str(value))
    with optstate.connect() as client:
        train(client)


def test_a_token_goes_in_clear_text_only_to_this_machine(serve, tokens, token, monkeypatch):
    with optstate.connect(serve("--tokens", tokens), token=token) as client:
        train(client)
    monkeypatch.setattr(grpc, "insecure_channel", lambda address, _: pytest.fail(f"a channel to {address}"))
    for address in ("192.0.2.1:7420", "[2001:db8::1]:7420", "127.0.0.1.example:7420", "ipv4:127.0.0.1:1,192.0.2.1:1"):
        with pytest.raises(optstate.InvalidArgument, match="clear text") as refusal:
            optstate.connect(address, token=token)
        assert token not in str(refusal.value)


def test_bad_credentials_are_named(shared_server, tmp_path):
    (cert, key), (_, other_key) = certificate(tmp_path, "a"), certificate(tmp_path, "b")
    for message, arguments in {
        "not a token": {"token": "Bearer x"},
        "absent.pem": {"ca": tmp_path / "absent.pem"},
        "holds no certificate": {"ca": key},
        "go together": {"cert": cert},
        "its unencrypted key": {"cert": cert, "key": other_key},
        "tls is False": {"ca": cert, "tls": False},
    }.items():
        with pytest.raises(optstate.InvalidArgument, match=message):
            optstate.connect(shared_server.address, **arguments)


def test_a_local_server_ignores_the_variables_of_a_shared_one(tmp_path, tokens, token, monkeypatch):
    monkeypatch.setenv("OPTSTATE_TOKENS", str(tokens))
    monkeypatch.setenv("OPTSTATE_TLS_CERT", str(tmp_path / "absent.pem"))
    with optstate.local(tmp_path / "runs") as client:
        train(client)


def test_a_busy_server_is_waited_for(serve):
    with optstate.connect(serve("--max-request-rate", "4"), retry_for=5) as client:
        train(client)
        assert [len(client.sessions()) for _ in range(4)] == [1] * 4


def test_a_token_file_is_rotated_in_mid_run(serve, tmp_path, tokens, token):
    address, file = serve("--tokens", tokens), tmp_path / "token.txt"
    file.write_text(token)
    with optstate.connect(address, token_file=file) as client, optstate.connect(address, token=token) as with_old:
        s = train(client)
        file.write_text("")
        assert s.info().step == 2
        file.write_text(command("token", "create", "heir", "--role", "worker", "--tokens", tokens), "utf-16")
        command("token", "revoke", "trainer", "--tokens", tokens)
        with pytest.raises(optstate.Unauthenticated):
            wait_until(lambda: not with_old.sessions())
        s.step({"w": np.zeros(1)})
        assert (s.step_count, s.parameters["w"][0]) == (3, -1)


def test_a_site_trains_with_a_contributors_token_through_a_rotation(serve, token, tokens, tmp_path):
    import torch

    from optstate.torch import DiLoCo

    def site(client, name):
        model = torch.nn.Linear(1, 1, bias=False)
        inner = torch.optim.SGD(model.parameters(), lr=1)
        return model, DiLoCo(model, inner, client=client, session="team.fed", worker=name, workers=1, every=1)

    def issue(name):
        made = command("token", "create", name, "--role", "contributor", "--worker", "north", "--tokens", tokens)
        (tmp_path / "site.token").write_text(made, "utf-16")
        return made

    first = issue("first")
    address = serve("--tokens", tokens)
    with optstate.connect(address, token_file=tmp_path / "site.token") as client:
        with pytest.raises(optstate.Forbidden, match="start it first"):
            site(client, "north")
        with optstate.connect(address, token=token) as owner:
            site(owner, "north")[1].close()
        with pytest.raises(optstate.Forbidden, match="worker north"):
            site(client, "south")
        model, optimizer = site(client, "north")
        for count in range(4):
            model.weight.grad = torch.ones(1, 1)
            optimizer.step()
            if count == 1:
                issue("second")
                command("token", "revoke", "first", "--tokens", tokens)
                wait_until(lambda: is_refused(address, first))
        assert optimizer.round == 4
        optimizer.close()


def is_refused(address, token):
    try:
        optstate.connect(address, token=token).close()
    except optstate.Unauthenticated:
        return True
    return False
