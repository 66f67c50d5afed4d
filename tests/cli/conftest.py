from tests.train.conftest import files  # noqa: F401
