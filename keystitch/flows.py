"""What Prefect runs. Deployments name this module, so it may not move."""

import subprocess
import sys

from prefect import flow, get_run_logger

from keystitch.errors import KeystitchError


@flow(name="keystitch-retrain")
def retrain(arguments: list[str], folder: str) -> None:
    command = [sys.executable, "-m", "keystitch", *arguments]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as program:
        try:
            for line in program.stdout or ():
                get_run_logger().info(line.rstrip())
        finally:
            if sys.exception():  # cancelled
                program.terminate()
    if program.returncode:
        raise KeystitchError(f"keystitch {arguments[0]} ended with status {program.returncode}")
