import subprocess


def write_certificate(folder):
    """A new self-signed certificate for 127.0.0.1. Returns its key's path, and its own."""
    key, certificate = folder / "key.pem", folder / "cert.pem"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test"
    make += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-keyout", key, "-out", certificate], check=True)
    return key, certificate
