"""Builds the programs that the scripts here time."""
import json
import subprocess
from pathlib import Path


def built_program(package: str, binary: str) -> Path:
    """Cargo is asked where it put the release build, since the target folder can be anywhere."""
    command = ["cargo", "build", "--release", "-p", package, "--bin", binary, "--message-format", "json"]
    messages = subprocess.run(command, cwd=Path(__file__).parent, check=True, stdout=subprocess.PIPE, text=True).stdout
    return Path(next(path for line in messages.splitlines() if (path := json.loads(line).get("executable"))))
