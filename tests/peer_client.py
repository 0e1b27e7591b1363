"""Calls the functions of peer.py in PyTorch's own environment."""

import os
import pickle
import subprocess
from pathlib import Path

from support import ROOT


class Peer(subprocess.Popen):
    def __init__(self):
        python = ROOT / os.environ.get("TORCH_VENV", ".venv-torch") / "bin" / "python"
        super().__init__([python, Path(__file__).with_name("peer.py")], stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def __call__(self, function, *arguments, **options):
        pickle.dump((os.getcwd(), function, arguments, options), self.stdin)
        self.stdin.flush()
        result, failure = pickle.load(self.stdout)
        assert not failure, failure
        return result
