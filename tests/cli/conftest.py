import pytest
from command_line import Folder


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path)
