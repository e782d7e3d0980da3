"""The TLS options of a database URL, which every client and cloud console spells in its own way."""

import re
import ssl
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sqlalchemy import URL

from ...errors import ConfigurationError
from .faults import UnusableUrl

_Wishes = dict[str, bool]


def _switch(on: _Wishes, off: _Wishes) -> dict[str, _Wishes]:
    return dict.fromkeys(("true", "1", "yes", "on"), on) | dict.fromkeys(("false", "0", "no", "off"), off)


_ANY: _Wishes = {}
_PLAIN, _ENCRYPTED, _UNVERIFIED = {"encrypt": False}, {"encrypt": True}, {"check_ca": False}
_CA, _HOST = {"check_ca": True}, {"check_ca": True, "check_host": True}
_MODES: dict[str, _Wishes] = {
    **dict.fromkeys(("disabled", "disable"), _PLAIN),
    **dict.fromkeys(("preferred", "prefer"), _ANY),
    **dict.fromkeys(("required", "require"), _ENCRYPTED),
    "verifyca": _CA,
    **dict.fromkeys(("verifyidentity", "verifyfull"), _HOST),
}
_NODE = {"rejectunauthorizedtrue": _HOST, "rejectunauthorizedfalse": _UNVERIFIED}
# Names and values are compared without case or punctuation: ssl-mode, ssl_mode and sslMode are one.
_SWITCHES: dict[str, dict[str, _Wishes]] = {
    "sslmode": _MODES,
    "ssl": _switch(_ENCRYPTED, _PLAIN) | _MODES | _NODE,
    # PyMySQL and SQLAlchemy
    "ssldisabled": _switch(_PLAIN, _ANY),
    "sslverifycert": _switch(_CA, _UNVERIFIED),
    "sslverifyidentity": _switch(_HOST, {"check_host": False}),
    "sslcheckhostname": _switch(_HOST, {"check_host": False}),
    # JDBC, Go and Prisma
    "usessl": _switch(_ENCRYPTED, _PLAIN),
    "requiressl": _switch(_ENCRYPTED, _ANY),
    "verifyservercertificate": _switch(_CA, _UNVERIFIED),
    "tls": _switch(_HOST, _PLAIN) | {"skipverify": _UNVERIFIED, "preferred": _ANY},
    "sslaccept": {"strict": _HOST, "acceptinvalidcerts": _UNVERIFIED},
}
_VALUES = {f"ssl{name}": name for name in ("ca", "capath", "cert", "key", "cipher")} | {
    "sslrootcert": "ca",
    "sslkeypassword": "password",
}


@dataclass(frozen=True, repr=False)
class Tls:
    mode: str  # As MySQL's own client names them.
    values: dict[str, str]

    @classmethod
    def take_from(cls, url: URL) -> tuple["Tls", URL]:
        """What the URL asks for, and the URL without those options."""
        wishes: set[tuple[str, bool]] = set()
        values: dict[str, str] = {}
        for name, one_or_more in url.query.items():  # `normalized_query` raises in SQLAlchemy 2.0.0.
            given = (one_or_more,) if isinstance(one_or_more, str) else one_or_more
            if choices := _SWITCHES.get(_bare(name)):
                for value in given:
                    if _bare(value) not in choices:
                        raise ConfigurationError(
                            f"database_url has {name}={value}, which is not understood. Write "
                            "ssl-mode=DISABLED, PREFERRED, REQUIRED, VERIFY_CA or VERIFY_IDENTITY, and give "
                            "a CA's file as ssl_ca."
                        )
                    wishes.update(choices[_bare(value)].items())
            elif _bare(name) in _VALUES:
                values[_VALUES[_bare(name)]] = given[-1]
        taken = [name for name in url.query if _bare(name) in _SWITCHES or _bare(name) in _VALUES]
        return cls(_mode(wishes, values), values), url.difference_update_query(taken)

    def connect(self, driver: str, connect: Callable[..., Any]) -> Any:
        connection = connect(**self._arguments(driver))
        # Built on MariaDB's C library, mysqlclient goes on in plain text if the server offers no TLS.
        if driver == "mysqldb" and self.mode == "REQUIRED":
            (cursor := connection.cursor()).execute("SHOW SESSION STATUS LIKE 'Ssl_cipher'")
            if not cursor.fetchone()[1]:
                connection.close()
                raise UnusableUrl(
                    "database_url requires TLS, but the session is not encrypted. Check that the server "
                    "offers TLS. If a proxy ends the encryption, use a mysql:// URL for PyMySQL."
                )
        return connection

    def _arguments(self, driver: str) -> dict[str, Any]:
        """Made for each new connection, so that a renewed certificate is picked up."""
        if self.mode == "PREFERRED":
            return {}
        if self.mode == "DISABLED":
            return {"ssl_disabled": True} if driver == "pymysql" else {"ssl_mode": self.mode}
        context = self._context()  # For mysqlclient too, which would not say which file is at fault.
        if driver == "pymysql":
            return {"ssl": context}
        return {"ssl_mode": self.mode} | ({"ssl": self.values} if self.values else {})

    def _context(self) -> ssl.SSLContext:
        context, values = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), self.values
        context.check_hostname = self.mode == "VERIFY_IDENTITY"
        reading = ["ca", "capath"]
        try:
            if self.mode == "REQUIRED":
                context.verify_mode = ssl.CERT_NONE
            elif "ca" in values or "capath" in values:
                context.load_verify_locations(values.get("ca"), values.get("capath"))
            else:
                context.load_default_certs()
            reading = ["cert", "key"]
            if "cert" in values:  # With no password at all, OpenSSL would prompt for one.
                context.load_cert_chain(values["cert"], values.get("key"), values.get("password", ""))
            reading = ["cipher"]
            if "cipher" in values:
                context.set_ciphers(values["cipher"])
        except OSError as error:
            options = " and ".join(f"ssl_{name}={values[name]}" for name in reading if name in values)
            raise UnusableUrl(
                f"database_url has {options}, which cannot be used: {error}. Certificates and keys are "
                "given as the paths of PEM files that this process may read."
            ) from None
        return context


def _mode(wishes: set[tuple[str, bool]], values: dict[str, str]) -> str:
    wanted, has_ca = dict(wishes), "ca" in values or "capath" in values
    if len(wanted) < len(wishes) or (wanted.get("encrypt") is False and wanted.get("check_ca")):
        raise ConfigurationError("The TLS options in database_url contradict each other. Keep only ssl-mode.")
    if not wanted.get("encrypt", bool(wanted or values)):
        return "DISABLED" if wanted else "PREFERRED"
    if wanted.get("check_host", has_ca and not wanted):
        return "VERIFY_IDENTITY"
    return "VERIFY_CA" if wanted.get("check_ca", has_ca) else "REQUIRED"


def _bare(word: str) -> str:
    return re.sub(r"[\W_]", "", word).lower()
