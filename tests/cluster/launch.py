"""`make test-cluster`: installs a wheel of the working tree, then runs these tests in namespaces of their own.

Their network has no way out, and the machine's own is not touched. Whatever they start ends with them.
"""

import glob
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).parents[2]
PROGRAMS = {"unshare": "util-linux", "nsenter": "util-linux", "ip": "iproute2", "ss": "iproute2"}
PROGRAMS |= {"weed": "SeaweedFS", "initdb": "PostgreSQL", "postgres": "PostgreSQL"}
UNSHARE = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]


def refuse(reason):
    sys.exit(f"No cluster test has run: {reason}")


def check_machine():
    """Returns the command that enters the namespaces."""
    if sys.platform != "linux":
        refuse("the hosts are made of Linux's namespaces.")
    debians = ["/usr/sbin", *sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True)]
    os.environ["PATH"] = os.pathsep.join([os.environ["PATH"], *debians])
    if missing := [f"{name} ({package})" for name, package in PROGRAMS.items() if not shutil.which(name)]:
        refuse(f"PATH lacks {', '.join(missing)}.")
    unshare = [*UNSHARE, *(["--user", "--map-root-user"] if os.geteuid() else [])]
    trial = "ip link add name bridge0 type bridge && ip link add type veth && unshare --user --map-user=1 true"
    if (result := subprocess.run([*unshare, "sh", "-c", trial], capture_output=True, text=True)).returncode:
        refuse(f"this machine allows no private network with a bridge ({result.stderr.strip()}).")
    return unshare


def install(folder):
    """An environment with the wheel and PostgreSQL's driver, and links to this one's other packages."""
    source, linked = folder / "source", folder / "linked"
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", ":!tests"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, source / name)
    venv.create(folder / "venv", symlinks=True)
    python = folder / "venv/bin/python"
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-deps"]
    subprocess.run([*pip, source, "psycopg2-binary"], check=True)
    linked.mkdir()
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "keystitch" not in entry.name:
            (linked / entry.name).symlink_to(entry)
    [own] = folder.glob("venv/lib/*/site-packages")
    (own / "linked.pth").write_text(f"import site; site.addsitedir({str(linked)!r})\n")
    for name in ("ray", "mlflow"):
        script = Path(sys.executable).with_name(name).read_text().partition("\n")[2]
        python.with_name(name).write_text(f"#!{python}\n{script}")
        python.with_name(name).chmod(0o755)
    return python.parent


def main():
    unshare = check_machine()
    with tempfile.TemporaryDirectory(prefix="ks") as folder:  # short, since Ray's sockets lie in it
        programs = install(Path(folder))
        variables = {"KEYSTITCH_TEST_SITE": folder, "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
        pytest = [sys.executable, "-m", "pytest", "tests/cluster", "--verbose", *sys.argv[1:]]
        command = [*unshare, "sh", "-c", '"$@"; exit $?', "sh", *pytest]  # the shell is there to collect orphans
        status = subprocess.run(command, cwd=ROOT, env=os.environ | variables).returncode
        if status:
            kept = ROOT / ".cache/cluster-logs"
            shutil.rmtree(kept, ignore_errors=True)
            for log in Path(folder, "s").rglob("*.log"):
                (copy := kept / log.relative_to(Path(folder, "s"))).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(log, copy)
            print(f"The hosts' and servers' logs are in {kept}")
    sys.exit(status)


if __name__ == "__main__":
    main()
