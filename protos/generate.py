"""Generate hedgerow_protos/v1 from the .proto files. With --check, fail if the generated files are out of date."""

import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent
DESTINATION = ROOT / "hedgerow_protos" / "v1"


def generate_modules() -> dict[str, str]:
    """Run protoc and return the text of each generated file by name."""
    with tempfile.TemporaryDirectory() as directory:
        plugin = Path(sysconfig.get_path("scripts")) / "protoc-gen-mypy"
        sources = sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("hedgerow/v1/*.proto"))
        options = ["-I.", f"--plugin={plugin}", f"--python_out={directory}", f"--mypy_out=quiet:{directory}"]
        subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *options, *sources], cwd=ROOT, check=True)
        # The Python package `hedgerow` is the client, so the messages live under another name.
        return {
            path.name: path.read_text().replace("from hedgerow.v1 import", "from hedgerow_protos.v1 import")
            for path in Path(directory).glob("hedgerow/v1/*")
        }


if __name__ == "__main__":
    for name, text in generate_modules().items():
        if "--check" not in sys.argv:
            (DESTINATION / name).write_text(text)
        elif (DESTINATION / name).read_text() != text:
            sys.exit(f"{name} is out of date: run make protos")
