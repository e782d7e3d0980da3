"""A URL as a cloud console prints it connects as safely as it says, or the error names the fix."""

import contextlib
import shutil

import pytest
from sqlalchemy import text

from queuety_celery import ConfigurationError, Queuety, current_step, step
from tests.database.support import finish
from tests.support.servers import HOST, SCHEME

CLIENT_FILES = "ssl-cert={0}/client.pem&ssl-key={0}/client.key"


@step
def read_cipher(state):
    return {"cipher": current_step().connection.execute(text("SHOW STATUS LIKE 'Ssl_cipher'")).one()[1]}


@pytest.fixture(scope="module")
def connect(other_mysql, certificates):
    """The server's certificate does not name `localhost`. In `query`, {0} is the folder of certificates."""
    database = other_mysql.create_database("secured")
    for user, needs in {"anyone": "NONE", "encrypted": "SSL", "certified": "X509"}.items():
        for host in ("%", "localhost"):
            other_mysql.execute(f"CREATE USER {user}@'{host}' IDENTIFIED BY 's3cret' REQUIRE {needs}")
            other_mysql.execute(f"GRANT ALL ON {database}.* TO {user}@'{host}'")

    def connect(query, *, user="encrypted", host=HOST):
        url = f"{SCHEME}://{user}:s3cret@{host}:{other_mysql.port}/{database}?{query.format(certificates)}"
        return contextlib.closing(Queuety(database_url=url))

    return connect


def cipher(connecting):
    with connecting as queuety:
        return finish(queuety, queuety.workflow("w").then(read_cipher).dispatch())["cipher"]


def refusal(connecting):
    with pytest.raises(ConfigurationError) as raised, connecting as queuety:
        queuety.list_workflows()
    assert "s3cret" not in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize(
    "query",
    [
        *("ssl-mode=REQUIRED", "ssl=true", "sslmode=require", "tls=skip-verify", "ssl_disabled=false&ssl=1"),
        "useSSL=true&requireSSL=true&verifyServerCertificate=false",
        "sslaccept=accept_invalid_certs&reconnect=true",
        "ssl_ca={0}/ca.pem",
        "ssl_ca={0}/ca.pem&ssl_verify_cert=true",
        "ssl_ca={0}/ca.pem&ssl_verify_cert=true&ssl_verify_identity=true",
        "ssl-mode=VERIFY_IDENTITY&ssl-ca={0}/ca.pem",
    ],
)
def test_it_is_encrypted(connect, query):
    assert cipher(connect(query))


@pytest.mark.parametrize("query", ["ssl-mode=DISABLED", "ssl=false", "ssl_disabled=true", "useSSL=false"])
def test_it_is_not_encrypted(connect, query):
    assert cipher(connect(query, user="anyone")) == ""


def test_a_client_certificate_is_sent(connect):
    assert cipher(connect(f"ssl_ca={{0}}/ca.pem&ssl_verify_cert=true&{CLIENT_FILES}", user="certified"))
    assert "Access denied" in refusal(connect("ssl_ca={0}/ca.pem", user="certified"))


@pytest.mark.parametrize(
    "query",
    [
        "ssl_ca={0}/stranger.pem",
        "ssl_ca={0}/stranger.pem&ssl_verify_cert=true",
        "ssl_ca={0}/stranger.pem&ssl-mode=REQUIRED",
        *("ssl-mode=VERIFY_CA", "sslaccept=strict", "tls=true", 'ssl={{"rejectUnauthorized":true}}'),
    ],
)
def test_a_certificate_from_another_ca_is_refused(connect, query):
    assert "ssl_ca in database_url" in refusal(connect(query))


@pytest.mark.skipif(SCHEME != "mysql", reason="mysqlclient takes localhost for a Unix socket")
def test_the_host_name_is_checked_unless_the_url_says_otherwise(connect):
    for checking in ("", "&ssl-mode=VERIFY_IDENTITY", "&ssl_verify_identity=true"):
        assert "VERIFY_CA" in refusal(connect("ssl_ca={0}/ca.pem" + checking, host="localhost"))
    for lenient in ("&ssl-mode=VERIFY_CA", "&ssl_check_hostname=false"):
        assert cipher(connect("ssl_ca={0}/ca.pem" + lenient, host="localhost"))


@pytest.mark.parametrize(
    ("query", "advice"),
    [
        ("ssl_ca={0}/missing.pem", "missing.pem, which cannot be used"),
        ("ssl_ca={0}/ca.key", "ca.key, which cannot be used"),
        ("ssl_cert={0}/client.pem&ssl_key={0}/server.key", "server.key, which cannot be used"),
        ("ssl-mode=ALWAYS", "Write ssl-mode=DISABLED, PREFERRED, REQUIRED"),
        ("ssl-mode=REQUIRED&ssl_disabled=true", "contradict"),
        ("serverTimezone=UTC", "serverTimezone"),
        ("connect_timeout=soon", "an option that the driver cannot use"),
    ],
)
def test_a_bad_option_is_named(connect, query, advice):
    assert advice in refusal(connect(query))


def test_required_tls_never_falls_back_to_plain_text(mysql, proxy):
    database = mysql.create_database()
    queuety = Queuety(database_url=f"{SCHEME}://root@{HOST}:{proxy.port}/{database}?ssl-mode=REQUIRED")

    assert "the server offers TLS" in refusal(contextlib.closing(queuety))


def test_a_replaced_file_is_read_for_the_next_connection(connect, certificates, tmp_path):
    shutil.copy(certificates / "stranger.pem", tmp_path / "ca.pem")
    connecting = connect(f"ssl_ca={tmp_path}/ca.pem")
    assert "TLS" in refusal(connecting)

    shutil.copy(certificates / "ca.pem", tmp_path / "ca.pem")
    assert cipher(connecting)
