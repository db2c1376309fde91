from tests.quotas.conftest import world  # noqa: F401
