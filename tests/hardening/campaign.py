"""A coverage-guided run over one parser. It needs atheris, and takes libFuzzer's flags:

python -m tests.hardening.campaign hostfile CORPUS_FOLDER -max_total_time=60
"""

import sys
from pathlib import Path

import atheris

if __name__ == "__main__":
    with atheris.instrument_imports(include=["halay", "yaml", "gzip"]):
        from tests.hardening.parsers import PARSERS

    (check, samples), corpus = PARSERS[sys.argv[1]], Path(sys.argv[2])
    corpus.mkdir(parents=True, exist_ok=True)
    for number, sample in enumerate(samples):
        (corpus / f"sample{number}").write_bytes(sample)
    atheris.Setup([sys.argv[0], f"-artifact_prefix={corpus}/", "-timeout=10", *sys.argv[2:]], check)
    atheris.Fuzz()
