"""A temporary certificate authority, for a scratch Kafka's TLS listeners."""

from pathlib import Path

from tools.machine import run_command

NEW_KEY_OPTIONS = ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes", "-days", "30")


def create_authority(output_directory: Path, name: str = "ca") -> Path:
    run_command(
        "openssl",
        "req",
        "-x509",
        *NEW_KEY_OPTIONS,
        "-subj",
        f"/CN={name}",
        "-keyout",
        f"{name}.key",
        "-out",
        f"{name}.crt",
        cwd=output_directory,
    )
    return output_directory / f"{name}.crt"


def issue_certificate(output_directory: Path, name: str) -> None:
    """Writes NAME.crt, NAME.key, and both as NAME.pem, for 127.0.0.1."""
    run_command(
        "openssl",
        "req",
        "-x509",
        *NEW_KEY_OPTIONS,
        "-subj",
        f"/CN={name}",
        "-CA",
        "ca.crt",
        "-CAkey",
        "ca.key",
        "-addext",
        "subjectAltName=IP:127.0.0.1",
        "-addext",
        "basicConstraints=critical,CA:FALSE",
        "-keyout",
        f"{name}.key",
        "-out",
        f"{name}.crt",
        cwd=output_directory,
    )
    key_file, certificate_file = output_directory / f"{name}.key", output_directory / f"{name}.crt"
    key_file.chmod(0o644)  # must be readable by the scratch server's OS user
    (output_directory / f"{name}.pem").write_text(key_file.read_text() + certificate_file.read_text())
