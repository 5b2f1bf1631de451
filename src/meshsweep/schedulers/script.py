"""The shell script of a job. It is the same everywhere, but for its header and its launcher."""

import contextlib
import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from meshsweep.results.attempt import CANNOT_WRITE_CODE, EXIT_FILE, LOG_FILE, STATUS_FILE
from meshsweep.spec.secrets import referred_variable
from meshsweep.spec.settings.cluster import Cluster
from meshsweep.spec.tables.measurements import ATTEMPT_FILE

BATCH_FILE = "bench.slurm"
TOKEN_VARIABLE = "MESHSWEEP_ATTEMPT"

_BODY = f"""\
cd {{folder}} || exit
meshsweep() {{{{
  for python in {{pythons}}; do
    if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null; then
      "$python" {{bundle}} "$@"
      return
    fi
  done
  return 1
}}}}
# Submitted by hand, the script moves the earlier attempt to attempts/ and runs in its place.
attempt=${{{{1:-${{{{{TOKEN_VARIABLE}:-$(meshsweep begin {{inputs}})}}}}}}}}
unset {TOKEN_VARIABLE}
set --
is_current() {{{{ [ -n "$attempt" ] && grep -qF "$attempt" {ATTEMPT_FILE}; }}}}
is_current || exit 1
# A job that the scheduler has requeued is a new attempt too.
[ ! -s {EXIT_FILE} ] || meshsweep restart {{inputs}} || exit {CANNOT_WRITE_CODE}
exec >>{LOG_FILE} 2>&1
echo "started_at=$(date +%s.%N)" >{EXIT_FILE} || exit {CANNOT_WRITE_CODE}
echo running >.status && mv .status {STATUS_FILE}
finish() {{{{
  code=$?
  set +e
  cd {{folder}} && is_current || exit $code
  printf 'ended_at=%s\\ncode=%s\\n' "$(date +%s.%N)" $code >>{EXIT_FILE}
  meshsweep end
  exit $code
}}}}
trap finish EXIT
trap 'exit 143' TERM INT HUP
set -e
"""


# A launcher silently drops output that it cannot write, whereas `cat` fails. It ignores signals to copy the last lines.
_THROUGH_CAT = f"2>&1 | {{ trap '' TERM INT HUP; cat || exit {CANNOT_WRITE_CODE}; }}"


def needs_login_shell(cluster: Cluster) -> bool:
    """`module` is a shell function that only a login shell is sure to have."""
    return bool(cluster.modules or cluster.module_paths)


def origin_of(folder: Path) -> Path | None:
    """The folder that this one's job was submitted from, if this is a copy of it."""
    with contextlib.suppress(OSError):
        found = re.search(r"^cd (.*) \|\| exit$", (folder / BATCH_FILE).read_text(encoding="utf-8"), re.MULTILINE)
        origin = Path(shlex.split(found[1])[0]) if found else folder
        return None if origin.exists() and origin.samefile(folder) else origin
    return None


def _shell_value(value: str) -> str:
    source = referred_variable(value)
    return f'"${{{source}:?is not set, and cluster.env refers to it}}"' if source else shlex.quote(value)


def environment_lines(cluster: Cluster) -> list[str]:
    return [
        *(f"module use {shlex.quote(folder)}" for folder in cluster.module_paths),
        *(f"module load {shlex.join(modules.split())}" for modules in cluster.modules),
        cluster.setup.strip(),
        *(f"unset {name}" for name in cluster.unset_env),
        *(f"export {name}={_shell_value(value)}" for name, value in cluster.env.items()),
    ]


@dataclass(frozen=True)
class Script:
    folder: Path
    bundle: Path
    cluster: Cluster
    inputs: Sequence[str]  # the files that the job starts from
    shares_hosts: bool = False

    def text(
        self,
        header: Sequence[str],
        launcher: Sequence[str],
        worker_options: Sequence[str] = (),
        unset: Sequence[str] = (),
    ) -> str:
        """`unset` has variables that would mislead the launcher."""
        cluster = self.cluster
        python = cluster.python or sys.executable
        folder, bundle = shlex.quote(str(self.folder.absolute())), shlex.quote(str(self.bundle))
        command = [shlex.join(launcher), cluster.prefix.strip(), shlex.quote(python), bundle]
        command += [f'{folder}/config.yaml --attempt "$attempt"', *worker_options]
        command += [f"--master-addr {shlex.quote(cluster.master_addr)}"] if cluster.master_addr else []
        command += ["--bind-cores"] if cluster.bind_cores else []
        lines = [
            "#!/bin/bash -l" if needs_login_shell(cluster) else "#!/bin/bash",
            *header,
            _BODY.format(
                folder=folder,
                bundle=bundle,
                pythons=shlex.join(dict.fromkeys([sys.executable, python, "python3"])),
                inputs=shlex.join(self.inputs),
            ),
            f"unset {' '.join(unset)}" if unset else "",
            *environment_lines(cluster),
            "export MESHSWEEP_SHARED_HOST=1" if self.shares_hosts else "",
            "set -o pipefail",
            " ".join(filter(None, [*command, _THROUGH_CAT])),
        ]
        return "\n".join(filter(None, lines)) + "\n"
