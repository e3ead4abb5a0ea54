"""HTTPS requests to a loopback provider whose certificate is signed by a private certificate authority."""

import datetime
import ipaddress
import ssl
from pathlib import Path
from types import SimpleNamespace

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from agsdk_notebook import ModelError
from agsdk_notebook.providers import tls
from tests.support.provider import MockProvider

BUNDLE_VARIABLES = ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"]


def create_certificate(name, key, issuer_key, extension):
    """Return a PEM certificate for `key`, issued by "Test CA"."""
    now = datetime.datetime.now(datetime.UTC)
    builder = x509.CertificateBuilder(
        issuer_name=x509.Name.from_rfc4514_string("CN=Test CA"),
        subject_name=x509.Name.from_rfc4514_string(f"CN={name}"),
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - datetime.timedelta(days=1),
        not_valid_after=now + datetime.timedelta(days=1),
    )
    certificate = builder.add_extension(extension, critical=True).sign(issuer_key, hashes.SHA256())
    return certificate.public_bytes(serialization.Encoding.PEM)


@pytest.fixture(params=["linux", "darwin"], ids=["openssl", "truststore"])
def start_tls_provider(request, provider, monkeypatch):
    """Return a function that starts a provider with a certificate for `address`, and writes its root to ca.pem."""
    monkeypatch.setattr(tls, "sys", SimpleNamespace(platform=request.param))
    tls._create_context.cache_clear()
    for variable in BUNDLE_VARIABLES:
        monkeypatch.delenv(variable, raising=False)

    def start_provider(address="127.0.0.1"):
        ca_key = ec.generate_private_key(ec.SECP256R1())
        key = ec.generate_private_key(ec.SECP256R1())
        Path("ca.pem").write_bytes(create_certificate("Test CA", ca_key, ca_key, x509.BasicConstraints(True, None)))
        names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(address))])
        key_pem = key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        Path("server.pem").write_bytes(key_pem + create_certificate("server", key, ca_key, names))
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain("server.pem")
        server = MockProvider(ssl_context=context)
        request.addfinalizer(server.close)
        monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
        return server

    return start_provider


@pytest.mark.parametrize("variable", BUNDLE_VARIABLES)
async def test_bundle_set_after_certificate_error_is_trusted(start_tls_provider, chat, monkeypatch, variable):
    server = start_tls_provider()
    with pytest.raises(ModelError, match=r"TLS certificate of 127\.0\.0\.1.*SSL_CERT_FILE or REQUESTS_CA") as raised:
        await chat.ask("Hi")
    assert raised.value.is_systemic
    assert not raised.value.retryable
    assert server.requests == []

    monkeypatch.setenv(variable, "ca.pem")
    turn = await chat.ask("Hi")
    assert turn.text == "re: Hi"


async def test_certificate_for_another_address_is_rejected(start_tls_provider, chat, monkeypatch):
    server = start_tls_provider("127.0.0.2")
    monkeypatch.setenv("SSL_CERT_FILE", "ca.pem")
    with pytest.raises(ModelError, match="mismatch"):
        await chat.ask("Hi")
    assert server.requests == []


async def test_missing_bundle_is_named_and_is_loaded_once_it_exists(start_tls_provider, chat, monkeypatch):
    start_tls_provider()
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", "company.pem")
    with pytest.raises(ModelError, match=r"REQUESTS_CA_BUNDLE is company\.pem, which is not a readable PEM"):
        await chat.ask("Hi")

    Path("ca.pem").rename("company.pem")
    turn = await chat.ask("Hi")
    assert turn.text == "re: Hi"


async def test_env_file_cannot_add_root_certificate(start_tls_provider, chat):
    start_tls_provider()
    Path(".env").write_text("SSL_CERT_FILE=ca.pem\nREQUESTS_CA_BUNDLE=ca.pem")
    with pytest.raises(ModelError, match="TLS certificate"):
        await chat.ask("Hi")
