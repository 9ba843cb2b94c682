import pytest

from graftwork_server.contract import DEFAULT_ROUTES
from graftwork_server.testing import RoutesContract


class TestDefaultRoutes(RoutesContract):
    @pytest.fixture(autouse=True, params=DEFAULT_ROUTES)
    def _choose(self, request):
        self.provider = request.param
