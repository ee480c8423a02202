import pytest


@pytest.fixture
def site(ray_site):
    return ray_site
