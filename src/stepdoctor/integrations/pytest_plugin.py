"""pytest loads this in every project, so it does nothing until `--stepdoctor` is given."""

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("stepdoctor").addoption(
        "--stepdoctor",
        action="store_true",
        help="Watch each test's PyTorch training, and fail the test on an error finding.",
    )


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("stepdoctor"):
        from stepdoctor.integrations.watched_tests import WatchedTests

        config.pluginmanager.register(WatchedTests(config), "stepdoctor-watch")
