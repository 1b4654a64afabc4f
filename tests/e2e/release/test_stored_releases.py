"""Releases of format 1 open in every later version. Never make these files again.

`0.1.0/models.tar.xz` is the whole model repository of commit d00478a after `aida train lexical`
and `aida train longformer --precision fp32` on 600 synthetic cases, the second from a BERT of width
16 with random weights. `answers.json` is what that commit's gateway answered.
"""

import json
import tarfile

from google.protobuf.json_format import ParseDict

from aida_cli.demo.reference_answers import is_same_answer
from aida_cli.local.cluster import start_cluster
from aida_client import PredictRequest, PredictResponse
from aida_core import settings
from aida_registry.connections import open_rollout
from aida_release.names import ReleaseName
from support import ROOT

STORED = ROOT / "tests" / "fixtures" / "0.1.0"
LEXICAL, LONGFORMER = ReleaseName("lexical", 1), ReleaseName("longformer", 1)


def test_they_give_their_recorded_answers_after_an_upgrade_and_after_a_promotion():
    recorded = json.loads((STORED / "answers.json").read_bytes())
    with start_cluster(gateways=1, tritons=1) as servers, open_rollout() as rollout:
        with tarfile.open(STORED / "models.tar.xz") as archive:
            archive.extractall(repository := settings.get_repository_directory(), filter="data")
        configs = {path: path.read_bytes() for path in repository.glob("*_1_*/config.pbtxt")}

        def check():
            with servers.gateways[0].create_client() as client:
                for call in recorded:
                    actual = client.predict(ParseDict(call["request"], PredictRequest()))
                    expected = ParseDict(call["response"], PredictResponse())
                    assert actual.release == expected.release
                    assert is_same_answer(actual, expected, tolerance=1e-3), (actual, expected)

        # As an upgrade finds them: live, with that version's `model.py` in each step.
        for release in (LEXICAL, LONGFORMER):
            rollout.connection.execute(
                "INSERT INTO release (kind, version, state, manifest) VALUES (%s, %s, 'live', %s)",
                [*release, (release.get_directory(repository) / "release.json").read_text()],
            )
        check()
        model_files = [path.read_text() for path in repository.glob("*/1/model.py")]
        assert len(model_files) == 4 and all("get_model_class" in text for text in model_files)

        rollout.connection.execute("UPDATE release SET state = 'ready'")
        rollout.unload_idle()
        for release in (LEXICAL, LONGFORMER):
            rollout.promote(release)
        check()
        assert len(configs) == 5 and all(
            path.read_bytes() == content for path, content in configs.items()
        )
