"""A party's identity: a private key, and a self-signed certificate that the others pin."""

import datetime
from typing import Any

from cospan.support.errors import FormatError
from cospan.support.extras import require

SERVER_NAME = "cospan-party"
"""The host name in every certificate. A party is known by its very certificate, wherever it runs."""

_LIFETIME = datetime.timedelta(days=365)
_CLOCK_SKEW = datetime.timedelta(days=1)


def _crypto(module: str) -> Any:
    return require(f"cryptography.{module}", extra="mpc")


def new_identity(name: str) -> tuple[bytes, bytes]:
    """A P-256 key and its certificate, both as PEM."""
    x509, curves = _crypto("x509"), _crypto("hazmat.primitives.asymmetric.ec")
    formats, hashes = _crypto("hazmat.primitives.serialization"), _crypto("hazmat.primitives.hashes")
    key, now = curves.generate_private_key(curves.SECP256R1()), datetime.datetime.now(datetime.UTC)
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    certificate = (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(now + _LIFETIME)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(SERVER_NAME)]), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .sign(key, hashes.SHA256())
    )
    private = key.private_bytes(formats.Encoding.PEM, formats.PrivateFormat.PKCS8, formats.NoEncryption())
    return private, certificate.public_bytes(formats.Encoding.PEM)


def read_certificate(pem: bytes, source: str) -> bytes:
    """The certificate in one standard spelling, so that equal ones have equal bytes."""
    try:
        certificate = _crypto("x509").load_pem_x509_certificate(pem)
    except ValueError:
        raise FormatError(f"{source} is not a certificate in PEM") from None
    if certificate.not_valid_after_utc < datetime.datetime.now(datetime.UTC):
        raise FormatError(f"{source} expired on {certificate.not_valid_after_utc:%Y-%m-%d}")
    return bytes(certificate.public_bytes(_crypto("hazmat.primitives.serialization").Encoding.PEM))


def read_key(pem: bytes, certificate: bytes, source: str) -> bytes:
    """The private key in one standard spelling, if it belongs to the certificate."""
    formats = _crypto("hazmat.primitives.serialization")
    try:
        key = formats.load_pem_private_key(pem, None)
    except (ValueError, TypeError):
        raise FormatError(f"{source} is not a private key in PEM without a password") from None
    if key.public_key() != _crypto("x509").load_pem_x509_certificate(certificate).public_key():
        raise FormatError(f"{source} is not the key of this party's certificate")
    return bytes(key.private_bytes(formats.Encoding.PEM, formats.PrivateFormat.PKCS8, formats.NoEncryption()))
