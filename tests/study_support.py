"""Helpers for tests that run studies and the command line."""

import subprocess

import hedgerow
from support import CLI_COMMAND


def make_small_study(study, paths=30_000, stress_paths=0, **training):
    """Return `study` with reduced update and path counts. `training` overrides its training settings."""
    return hedgerow.load_study(study) | {
        "training": {"updates": 300, "batch_paths": 512, "validation_paths": 8000} | training,
        "assessment": {"paths": paths, "stress": {"paths": stress_paths}},
    }


def run_cli(*arguments, cwd=None):
    """Run `hedgerow` with `arguments` and return the completed process, with its output as text."""
    return subprocess.run([*CLI_COMMAND, *map(str, arguments)], cwd=cwd, capture_output=True, text=True)
