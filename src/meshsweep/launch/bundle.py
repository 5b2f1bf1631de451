"""The package as one zip file, so that a job needs nothing installed and an upgrade cannot change a queued job."""

import hashlib
import io
import zipfile
from pathlib import Path

import meshsweep
from meshsweep.files import write_atomic

_MAIN = "from meshsweep.launch.inside import main\n\nmain()\n"


def write_bundle(folder: Path) -> Path:
    package = Path(meshsweep.__file__).parent
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as bundle:
        bundle.writestr(zipfile.ZipInfo("__main__.py"), _MAIN)
        for path in sorted(package.rglob("*.py")):
            bundle.writestr(zipfile.ZipInfo(str(path.relative_to(package.parent))), path.read_bytes())
    path = folder / f"meshsweep-{hashlib.sha256(content.getvalue()).hexdigest()[:10]}.pyz"
    if not path.exists():
        write_atomic(path, content.getvalue())
    return path.absolute()
