import os

# Before any library reads them. Two workers share the machine, and no test may look for real credentials.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="test",
    AWS_SECRET_ACCESS_KEY="test",
    AWS_DEFAULT_REGION="us-east-1",
)
os.environ.pop("MLFLOW_TRACKING_URI", None)
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

import logging
import sys
from types import SimpleNamespace

import dvc  # noqa: F401  Its log keeps the streams that it finds, which must not be those of one test.
import pytest
from hypothesis import Phase, settings

from threatscope.cli.main import main

# On its import, Prefect drops the root logger's handlers, with caplog's, unless it finds one that has a formatter.
_handler = logging.NullHandler()
_handler.setFormatter(logging.Formatter())
logging.getLogger().addHandler(_handler)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None, phases=[Phase.explicit, Phase.generate]
)
settings.load_profile("seeded")


def pytest_configure(config):
    if config.option.markexpr != "cuda":  # The other tests are of a machine without a GPU, wherever they run.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(scope="session", autouse=True)
def _private_decision_log(tmp_path_factory):
    """No server of a test writes into the user's own log."""
    os.environ["THREATSCOPE_LOG"] = str(tmp_path_factory.mktemp("decisions"))


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs the command in this process, which saves its imports."""

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["threatscope", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        if isinstance(stop.value.code, str):
            return SimpleNamespace(status=1, out=out, err=err + stop.value.code)
        return SimpleNamespace(status=stop.value.code, out=out, err=err)

    return run


@pytest.fixture
def s3_server(monkeypatch):
    """moto on loopback, for S3 and the rest of AWS."""
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://{}:{}".format(*server.get_host_and_port()))
    yield
    server.stop()


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A small GEMA with masks that has really learnt the sample's bags. Workers share one training."""
    from projects import train_once

    base = tmp_path_factory.getbasetemp()
    return train_once(base.parent if "PYTEST_XDIST_WORKER" in os.environ else base)
