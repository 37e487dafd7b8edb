"""The certificate that `fleet.listen` serves: the cluster file's, or one that the head signs itself."""

import ipaddress
import ssl
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from rayfleet.errors import InvalidInput
from rayfleet.specs.listen import ListenSettings
from rayfleet.storage.files import replace_file
from rayfleet_actors.head.access.secrets import keys_folder

_LIFETIME = timedelta(days=3650)


class Certificate(NamedTuple):
    cert: Path
    key: Path
    fingerprint: str | None  # of a self-signed one, which tokens carry; others are checked by their issuer

    def server_context(self) -> ssl.SSLContext:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            context.load_cert_chain(self.cert, self.key, password="")  # never ask at a terminal
        except OSError as error:
            raise InvalidInput(
                f"provider.fleet.listen: cannot use {self.cert} with {self.key} ({error.strerror}). "
                "Put a PEM certificate and its unencrypted key on the head, as with file_mounts."
            ) from None
        return context


def certificate(listen: ListenSettings, state: Path) -> Certificate:
    if listen.cert and listen.key:
        return Certificate(Path(listen.cert).expanduser(), Path(listen.key).expanduser(), None)
    cert = keys_folder(state) / "tls.crt"
    key = keys_folder(state) / "tls.key"
    if not (cert.exists() and key.exists()):
        _sign(listen, cert, key)
    fingerprint = x509.load_pem_x509_certificate(cert.read_bytes()).fingerprint(hashes.SHA256())
    return Certificate(cert, key, fingerprint.hex())


def _sign(listen: ListenSettings, cert: Path, key: Path) -> None:
    private = ec.generate_private_key(ec.SECP256R1())
    now = datetime.now(UTC)
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "rayfleet")])
    names = dict.fromkeys(["localhost", "127.0.0.1", listen.host, listen.name or "localhost"])
    signed = (
        x509.CertificateBuilder(subject, subject, private.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + _LIFETIME)
        .add_extension(x509.SubjectAlternativeName([_alternative(name) for name in names]), critical=False)
        .sign(private, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    secret = private.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    replace_file(key, secret, durable=True)
    replace_file(cert, signed.public_bytes(pem), durable=True)


def _alternative(name: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(name))
    except ValueError:
        return x509.DNSName(name)
