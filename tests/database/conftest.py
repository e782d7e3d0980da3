import ipaddress
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from sqlalchemy import make_url

from tests.database.support import RewritingProxy
from tests.support.servers import HOST, MySQLServer


@pytest.fixture
def backend():
    return "mysql"


@pytest.fixture
def proxy(mysql):
    with RewritingProxy(mysql.port) as proxy:
        yield proxy


@pytest.fixture
def proxied_url(proxy, database_url):
    return proxy.url(make_url(database_url).database)


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    """A folder with NAME.pem and NAME.key. `ca` has signed `server`, for 127.0.0.1 only, and `client`."""
    folder, keys, now = tmp_path_factory.mktemp("certificates"), {}, datetime.now(UTC)
    for name, issuer in {"ca": "ca", "stranger": "stranger", "server": "ca", "client": "ca"}.items():
        key = keys[name] = rsa.generate_private_key(65537, 2048)
        names = (x509.Name.from_rfc4514_string(f"CN={each}") for each in (issuer, name))
        day = timedelta(days=1)
        certificate = (
            x509.CertificateBuilder(
                *names, key.public_key(), x509.random_serial_number(), now - day, now + day
            )
            .add_extension(x509.BasicConstraints(ca=name == issuer, path_length=None), critical=True)
            .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(HOST))]), False)
            .sign(keys[issuer], hashes.SHA256())
        )
        pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
        (folder / f"{name}.pem").write_bytes(certificate.public_bytes(pem))
        (folder / f"{name}.key").write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain))
    return folder


@pytest.fixture(scope="session")
def other_mysql(certificates):
    """A second server, which offers TLS."""
    files = {"ca": "ca.pem", "cert": "server.pem", "key": "server.key"}
    options = [f"--ssl-{option}={certificates / name}" for option, name in files.items()]
    with MySQLServer([*options, "--server-id=2"]) as server:
        yield server
