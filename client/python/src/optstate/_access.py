"""Tokens and TLS: every channel is made here, so that each has them under the same rules."""

import ipaddress
import os
import re
import ssl
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import grpc

from optstate.errors import InvalidArgument, blame

File = str | os.PathLike[str] | None


class Access:
    """How to prove oneself to a server, and how to check it."""

    def __init__(self, token: str = "", tls: Any = None) -> None:
        self._token = token
        self._tls = tls

    @classmethod
    def read(cls, token: str | None, tls: bool | None, ca: File, cert: File, key: File) -> "Access":
        """Takes what the arguments leave open from the variables that the optstate command reads."""
        if token is None:
            token = _token_from_environment()
        if not isinstance(token, str) or not re.fullmatch(r"[!-~]*", token := token.strip()):
            raise InvalidArgument("that is not a token; give the one line that `optstate token create` printed")
        if tls is False:
            if ca or cert or key:
                raise InvalidArgument("ca, cert and key need TLS, but tls is False")
            return cls(token)
        ca, cert, key = ca or _variable("CA"), cert or _variable("CERT"), key or _variable("KEY")
        if tls or ca or cert or key or _switch("TLS"):
            return cls(token, _credentials(ca, cert, key))
        return cls(token)

    def channel(self, address: str, options: Sequence[tuple[str, int]]) -> Any:
        is_unix = address.startswith("unix:")
        is_local = is_unix or _is_loopback(address)
        options = [*options, ("grpc.enable_http_proxy", int(not is_local))]
        if self._tls and not is_unix:
            channel = grpc.secure_channel(address, self._tls, options)
        elif self._token and not is_local:
            raise InvalidArgument(f"refusing to send a token to {address} in clear text; pass tls=True or ca=...")
        else:
            channel = grpc.insecure_channel(address, options)
        return grpc.intercept_channel(channel, _Bearer(self._token)) if self._token else channel


def _variable(name: str) -> str:
    return os.environ.get(f"OPTSTATE_{name}", "").strip()


def _switch(name: str) -> bool:
    value = _variable(name).lower()
    if value not in ("", "0", "f", "false", "1", "t", "true"):
        raise InvalidArgument(f"OPTSTATE_{name} is {value!r}; write true or false")
    return value in ("1", "t", "true")


def _token_from_environment() -> str:
    token, path = _variable("TOKEN"), _variable("TOKEN_FILE")
    if token and path:
        raise InvalidArgument("both OPTSTATE_TOKEN and OPTSTATE_TOKEN_FILE are set; unset one")
    if path and not (token := _read(path).strip()):
        raise InvalidArgument(f"{path} is empty, and should hold a token")
    return token


def _read(path: str | os.PathLike[str]) -> str:
    with blame(f"cannot read {path} as UTF-8 text"):
        return Path(path).expanduser().read_text("utf-8-sig")


def _credentials(ca: File, cert: File, key: File) -> Any:
    if bool(cert) != bool(key):
        raise InvalidArgument("a client certificate and its key go together")
    roots, chain, secret = (_read(path).encode() if path else None for path in (ca, cert, key))
    # gRPC would report a bad file only as a connection that fails.
    check = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if roots is not None:
        with blame(f"{ca} holds no certificate in PEM form"):
            check.load_verify_locations(cadata=roots.decode("ascii", "ignore") or " ")
    if cert and key:
        with blame(f"{cert} and {key} are not a certificate and its unencrypted key in PEM form"):
            check.load_cert_chain(Path(cert).expanduser(), Path(key).expanduser(), password="")
    return grpc.ssl_channel_credentials(roots or _system_roots(), secret, chain)


def _system_roots() -> bytes | None:
    """gRPC's own list lacks the authorities that a site has installed."""
    path = ssl.get_default_verify_paths().cafile
    return Path(path).read_bytes() if path else None


def _is_loopback(address: str) -> bool:
    host = address.rpartition(":")[0]
    try:
        return host == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False


class _Bearer(
    grpc.UnaryUnaryClientInterceptor,
    grpc.UnaryStreamClientInterceptor,
    grpc.StreamUnaryClientInterceptor,
    grpc.StreamStreamClientInterceptor,
):
    """Adds the token to each call. gRPC's call credentials would need TLS even on loopback."""

    def __init__(self, token: str) -> None:
        self._header = ("authorization", f"Bearer {token}")

    def _intercept(self, proceed: Callable[[Any, Any], Any], details: Any, request: Any) -> Any:
        return proceed(details._replace(metadata=[*(details.metadata or ()), self._header]), request)

    intercept_unary_unary = intercept_unary_stream = _intercept  # type: ignore[assignment]
    intercept_stream_unary = intercept_stream_stream = _intercept  # type: ignore[assignment]
