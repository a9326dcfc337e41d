import pytest
from hypothesis import settings

from mitrain import InputError

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture
def refused():
    """`with refused("code", field=value):` expects an InputError whose notice has that code and those fields."""

    def expecting(code, **fields):
        return pytest.raises(InputError, check=lambda e: e.code == code and fields.items() <= e.args[0].fields.items())

    return expecting
