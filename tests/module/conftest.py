import pytest
from support.functions import build_functions, every_kind_of_step


@pytest.fixture(scope="session")
def steps_module():
    return build_functions(every_kind_of_step)


@pytest.fixture(scope="session")
def steps_folder(steps_module, tmp_path_factory):
    """Tests only read it."""
    folder = tmp_path_factory.mktemp("steps")
    steps_module.save(folder)
    return folder
