import os
import subprocess

import pytest


@pytest.fixture
def nest(tmp_path):
    """Makes folders one inside the other, without jobflow, and gives the path of the last."""
    root = tmp_path / "deep"
    root.mkdir()

    def make(names):
        folder = os.open(root, os.O_RDONLY)
        for name in names:
            os.mkdir(name, dir_fd=folder)
            parent, folder = folder, os.open(name, os.O_RDONLY, dir_fd=folder)
            os.close(parent)
        os.close(folder)
        return "/".join([str(root), *names])

    yield make
    subprocess.run(["rm", "-rf", root], check=True)  # pytest's own clean-up recurses, and would overflow
