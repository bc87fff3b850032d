"""Tokens and TLS: every channel is made here, so that each has them under the same rules."""

import codecs
import ipaddress
import os
import re
import ssl
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import grpc

from optstate.errors import InvalidArgument, blame

File = str | os.PathLike[str] | None


class Access:
    """How to prove oneself to a server, and how to check it."""

    def __init__(self, token: str = "", tls: Any = None, token_file: Path | None = None) -> None:
        self._token = token
        self._tls = tls
        self._token_file = token_file
        self._tls_files: tuple[File, File, File] = (None, None, None)
        self.was_accepted = False

    def __reduce__(self) -> tuple[Any, ...]:
        """gRPC's credentials cannot be pickled, so another process reads their files again."""
        token = "" if self._token_file else self._token
        return Access.read, (token, self._tls is not None, *self._tls_files, self._token_file)

    @property
    def may_be_rotating(self) -> bool:
        """Whether a token that is refused could be one that is just being replaced."""
        return self.was_accepted and self._token_file is not None

    def current_token(self) -> str:
        # A pipe can be read only once, and a file is missing or empty for a moment while it is rewritten.
        if self._token_file and self._token_file.is_file():
            with suppress(InvalidArgument):
                self._token = _token_in(self._token_file)
        return self._token

    @classmethod
    def read(
        cls, token: str | None, tls: bool | None, ca: File, cert: File, key: File, token_file: File = None
    ) -> "Access":
        """Takes what the arguments leave open from the variables that the optstate command reads."""
        if token is None and token_file is None:
            token, token_file = _variable("TOKEN"), _variable("TOKEN_FILE")
            if token and token_file:
                raise InvalidArgument("both OPTSTATE_TOKEN and OPTSTATE_TOKEN_FILE are set; unset one")
        elif token and token_file:
            raise InvalidArgument("give token or token_file, not both")
        with blame("token_file"):
            path = Path(token_file).expanduser().absolute() if token_file else None
        token = _token_in(path) if path else _checked(token or "")
        if tls is False:
            if ca or cert or key:
                raise InvalidArgument("ca, cert and key need TLS, but tls is False")
            return cls(token, None, path)
        ca, cert, key = ca or _variable("CA"), cert or _variable("CERT"), key or _variable("KEY")
        if tls or ca or cert or key or _switch("TLS"):
            access = cls(token, _credentials(ca, cert, key), path)
            access._tls_files = ca, cert, key
            return access
        return cls(token, None, path)

    def channel(self, address: str, options: Sequence[tuple[str, int]]) -> Any:
        is_unix = address.startswith("unix:")
        is_local = is_unix or _is_loopback(address)
        options = [*options, ("grpc.enable_http_proxy", int(not is_local))]
        if is_unix and "," in address:
            raise InvalidArgument(f"gRPC cannot reach {address}, whose path has a comma; give the socket another name")
        if is_unix:  # gRPC reads an address as a URL, but a path may hold "#", "?" and "%".
            address = "unix:" + quote(os.fsencode(address.removeprefix("unix:")))
        if self._tls and not is_unix:
            channel = grpc.secure_channel(address, self._tls, options)
        elif self._token and not is_local:
            raise InvalidArgument(f"refusing to send a token to {address} in clear text; pass tls=True or ca=...")
        else:
            channel = grpc.insecure_channel(address, options)
        return grpc.intercept_channel(channel, _Bearer(self.current_token)) if self._token else channel


def _variable(name: str) -> str:
    return os.environ.get(f"OPTSTATE_{name}", "").strip()


def _switch(name: str) -> bool:
    value = _variable(name).lower()
    if value not in ("", "0", "f", "false", "1", "t", "true"):
        raise InvalidArgument(f"OPTSTATE_{name} is {value!r}; write true or false")
    return value in ("1", "t", "true")


def _checked(token: Any) -> str:
    if not isinstance(token, str) or not re.fullmatch(r"[!-~]*", token.strip()):
        raise InvalidArgument("that is not a token; give the one line that `optstate token create` printed")
    return token.strip()


def _token_in(path: Path) -> str:
    token = _checked(_read(path))
    if not token:
        raise InvalidArgument(f"{path} is empty, and should hold a token")
    return token


def _read(path: str | os.PathLike[str]) -> str:
    """Reads UTF-8, or the UTF-16 that Windows PowerShell's ">" writes."""
    with blame(f"cannot read {path} as text"):
        data = Path(path).expanduser().read_bytes()
        return data.decode("utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")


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

    def __init__(self, token: Callable[[], str]) -> None:
        self._token = token

    def _intercept(self, proceed: Callable[[Any, Any], Any], details: Any, request: Any) -> Any:
        header = ("authorization", f"Bearer {self._token()}")
        return proceed(details._replace(metadata=[*(details.metadata or ()), header]), request)

    intercept_unary_unary = intercept_unary_stream = _intercept  # type: ignore[assignment]
    intercept_stream_unary = intercept_stream_stream = _intercept  # type: ignore[assignment]
