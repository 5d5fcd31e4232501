import pytest

from counterprobe.codes import read_sequences
from tests.codes import generated


@pytest.fixture(scope="session")
def corpus():
    return generated.families()


@pytest.fixture
def records(corpus, tmp_path):
    return generated.write_records(tmp_path / "rna.jsonl", *corpus)


@pytest.fixture(scope="session")
def rna_encoder(tmp_path_factory):
    return generated.esm_folder(tmp_path_factory.mktemp("models") / "rna", "ACGU")


@pytest.fixture(scope="session")
def rfam(real_data):
    return read_sequences(real_data / "rna" / "rfam.jsonl")
