"""Which torchtitan a checkout holds."""

from pathlib import Path
from typing import Literal

from meshsweep.trainers.templates import template

Version = Literal["0.2", "0.4"]

# Between releases the repository keeps the last one's number, so a file that only this version has must be there too.
_TELLTALES: dict[Version, str] = {"0.2": "config/job_config.py", "0.4": "training_engine.py"}

_CHECK = template(__file__, "version_check")


def version_of(checkout: str) -> Version:
    """0.2 unless the checkout can be read from here and shows otherwise. It may exist only in the job's container."""
    try:
        return "0.4" if Path(checkout, "torchtitan", _TELLTALES["0.4"]).is_file() else "0.2"
    except OSError:
        return "0.2"


def version_check(planned: Version) -> str:
    """Python source for `Needs.check`. It looks at files, since importing torchtitan imports torch."""
    return _CHECK.replace("= ...", f"= {planned!r}, {_TELLTALES!r}")
