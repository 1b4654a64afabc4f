"""Moving traffic between releases. Each test begins with FIRST live, and no canary or shadow."""

import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import count

import pytest
from onnxscript import ir

from aida_cli.arguments import build_parser
from aida_cli.commands import releases as commands
from aida_cli.commands.demo import load_lines
from aida_cli.demo.reference_answers import compute_reference_answers, is_same_answer
from aida_cli.demo.tiny_releases import (
    build_tiny_release,
    sample_complaint_texts,
    write_tiny_release,
)
from aida_cli.local.cluster import start_cluster
from aida_client import AidaClientError, FailedPreconditionError, PredictRequest, UnavailableError
from aida_client.v1 import release_pb2 as pb
from aida_core import errors, settings
from aida_core.errors import (
    AlreadyExistsError,
    DamagedReleaseError,
    InvalidInputError,
    NotFoundError,
    RolloutStateError,
)
from aida_export.diagnosis.builder import finalize_release
from aida_export.onnx_files import save_model
from aida_history.database.connections import connect, fetch_scalar
from aida_history.database.release_states import read_release_events
from aida_registry.connections import open_rollout
from aida_release.manifest import compute_checksums, read_manifest
from aida_release.names import ReleaseName, ShadowName
from aida_release.triton.pool import RecentLoadFailureError, TritonPool
from support import SCRIPTS, Store, build_event_line, wait_until

FIRST, SECOND = ReleaseName("longformer", 1), ReleaseName("longformer", 2)
TEXTS = sample_complaint_texts(10)
UNUSED_NAMES = (ReleaseName("longformer", version) for version in count(100, 10))


@pytest.fixture(scope="module")
def servers():
    """The gateway knows of two Triton servers, and the second is down."""
    with start_cluster(gateways=1, tritons=2) as servers, pytest.MonkeyPatch.context() as patch:
        patch.setattr("aida_registry.rollout.DRAIN_SECONDS", 0)
        servers.tritons[1].kill()
        patch.setenv("AIDA_TRITON_URL", servers.tritons[0].address)
        assert [build_tiny_release(0), build_tiny_release(1)] == [FIRST, SECOND]
        with open_rollout() as rollout:
            for release in (FIRST, SECOND):  # They then load once, and not in each test.
                rollout.pin_release(release)
            yield servers


@pytest.fixture
def rollout(servers):
    with open_rollout(actor="tester") as rollout:
        rollout.connection.execute(
            "UPDATE release SET state = 'ready', share = NULL, succeeds = NULL"
        )
        rollout.promote(FIRST)
        yield rollout


@pytest.fixture
def client(servers, rollout):
    with servers.gateways[0].create_client() as client:
        yield client


@pytest.fixture
def aida(rollout, capsys):
    """`aida release …`, in this process."""

    def run(*argv):
        arguments = build_parser().parse_args(["release", *map(str, argv), "--json"])
        getattr(commands, arguments.run.partition(":")[2])(arguments)
        return json.loads(capsys.readouterr().out)

    return run


def get_release_directory(release):
    return release.get_directory(settings.get_repository_directory())


def copy_release(release):
    shutil.copytree(
        get_release_directory(release), get_release_directory(copy := next(UNUSED_NAMES))
    )
    return copy


def get_state(rollout, release):
    return rollout.summarize_release(release)["state"]


def is_loaded(rollout, release):
    return bool(rollout.fleet.filter_loaded({release.ensemble}))


def list_audit_events(rollout, limit):
    return [
        (event.release, event.action, event.detail)
        for event in read_release_events(rollout.connection, limit)
    ]


def assert_answered_by(client, release):
    for text, expected in compute_reference_answers(release, TEXTS).items():
        actual = client.predict(PredictRequest(complaints=text))
        assert actual.release == str(release) and is_same_answer(actual, expected)


def test_two_releases_give_different_answers(servers):
    first, second = (
        compute_reference_answers(release, TEXTS).values() for release in (FIRST, SECOND)
    )
    assert not any(map(is_same_answer, first, second))


def truncate_network(directory):
    os.truncate(directory / "network" / "model.onnx", 500)


def truncate_network_and_update_checksums(directory):
    truncate_network(directory)
    read_manifest(directory).model_copy(update={"checksums": compute_checksums(directory)}).write(
        directory
    )


def replace_tokenizer(directory):
    shutil.copy(
        FIRST.get_directory(directory.parents[1]) / "prepare" / "tokenizer.json",
        directory / "prepare",
    )


def delete_score_step(directory):
    shutil.rmtree(directory / "score")


def delete_manifest(directory):
    (directory / "release.json").unlink()


def corrupt_probe(directory):
    manifest = read_manifest(directory)
    manifest.probes[-1].probabilities.reverse()
    manifest.write(directory)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (truncate_network, "network/model.onnx has changed"),
        (truncate_network_and_update_checksums, "not a whole ONNX file"),
        (replace_tokenizer, "tokenizer.json has changed"),
        (delete_score_step, "score/.* is missing"),
        (delete_manifest, "release.json: No such file"),
        (corrupt_probe, "answers differently"),
    ],
)
def test_a_damaged_release_changes_nothing_and_the_next_one_loads(rollout, client, damage, cause):
    damage(get_release_directory(broken := copy_release(SECOND)))
    with pytest.raises(errors.FailedPreconditionError, match=cause) as refusal:
        rollout.promote(broken)
    assert list_audit_events(rollout, 1) == [(str(broken), "promote failed", str(refusal.value))]
    assert not is_loaded(rollout, broken)
    assert_answered_by(client, FIRST)
    intact = copy_release(SECOND)
    assert get_state(rollout, intact) == "found"
    rollout.promote(intact)
    assert_answered_by(client, intact)


def test_a_promotion_killed_inside_its_transaction_changes_nothing(rollout, client):
    waiting = "SELECT count(*) FROM pg_locks WHERE NOT granted AND locktype = 'transactionid'"
    with connect(settings.get_database_url()) as blocker, blocker.transaction():
        blocker.execute("SELECT FROM release WHERE state = 'live' FOR UPDATE")
        command = [SCRIPTS / "aida", "release", "promote", str(killed := copy_release(SECOND))]
        with subprocess.Popen(command) as process:
            try:
                wait_until(lambda: fetch_scalar(rollout.connection, waiting))
            finally:
                process.kill()
    assert_answered_by(client, FIRST)
    rollout.promote(SECOND)
    assert_answered_by(client, SECOND)
    assert (get_state(rollout, killed), is_loaded(rollout, killed)) == ("ready", False)


def test_a_registered_release_cannot_be_changed_in_place(rollout):
    rollout.register(copy := copy_release(SECOND))
    shutil.copytree(get_release_directory(FIRST), get_release_directory(copy), dirs_exist_ok=True)
    with pytest.raises(DamagedReleaseError, match="needs a new version"):
        rollout.promote(copy)


def test_steps_copied_from_another_release_are_regenerated_and_an_edit_stays(rollout):
    copy, repository = copy_release(SECOND), rollout.repository
    for step in ("prepare", "network", "score"):  # This turns the link into a file.
        shutil.copytree(
            repository / FIRST.get_step_model_name(step),
            repository / copy.get_step_model_name(step),
        )
    rollout.register(copy)
    network = repository / copy.get_step_model_name("network")
    assert (network / "1" / "model.onnx").samefile(
        get_release_directory(copy) / "network" / "model.onnx"
    )
    config = (network / "config.pbtxt").read_text()
    assert config == (
        repository / SECOND.get_step_model_name("network") / "config.pbtxt"
    ).read_text().replace(SECOND.ensemble, copy.ensemble)
    (network / "config.pbtxt").write_text(config.replace("count: 1", "count: 2"))
    rollout.register(copy)
    assert "count: 2" in (network / "config.pbtxt").read_text()


def test_a_release_that_failed_is_not_tried_again_by_every_call(rollout):
    manifest = rollout.register(broken := copy_release(SECOND))
    (rollout.repository / broken.ensemble / "config.pbtxt").write_text("half")
    with pytest.raises(RecentLoadFailureError, match="could not load"):
        rollout.fleet.infer(broken, manifest, {"case": manifest.probes[0].case.encode()})


def test_a_release_that_is_pinned_stays_loaded(rollout):
    rollout.verify(SECOND)  # The module's fixture holds it, as `aida evaluate` would.
    assert (get_state(rollout, SECOND), is_loaded(rollout, SECOND)) == ("ready", True)


def test_a_release_that_needs_another_input_is_promoted_only_by_force(aida, rollout, client):
    copy = copy_release(SECOND)
    changes = {"required_inputs": frozenset({"complaints", "age"})}
    read_manifest(get_release_directory(copy)).model_copy(update=changes).write(
        get_release_directory(copy)
    )
    with pytest.raises(RolloutStateError, match="needs age"):
        rollout.start_canary(copy, 0.1)
    with pytest.raises(
        RolloutStateError, match=r"needs age, which the live longformer:1 .* --force"
    ):
        aida("promote", copy)
    with pytest.raises(FailedPreconditionError, match="needs age"):
        client.manage(pb.PromoteReleaseRequest(release=str(copy)))
    assert get_state(rollout, FIRST) == "live"
    # With `force` the RPC gets as far as the fixture's second Triton server, which is down.
    with pytest.raises(UnavailableError, match="Triton does not answer"):
        client.manage(pb.PromoteReleaseRequest(release=str(copy), force=True))
    assert aida("promote", copy, "--force")["state"] == "live"
    assert list_audit_events(rollout, 1)[0][2].startswith(f"forced: {copy} needs age")


def test_a_release_goes_live_by_itself_only_if_no_kind_answers_its_rpc(rollout):
    rollout.connection.execute("UPDATE release SET state = 'ready'")
    rollout.connection.execute(
        "INSERT INTO release (kind, version, state, manifest) VALUES ('lexical', 7, 'live', '{}')"
    )
    try:
        rollout.promote_if_unserved(SECOND)
        assert get_state(rollout, SECOND) == "ready"
    finally:
        rollout.connection.execute("DELETE FROM release WHERE kind = 'lexical'")
    rollout.promote_if_unserved(SECOND)
    assert get_state(rollout, SECOND) == "live"


def test_a_synthetic_release_refuses_stored_patients_except_the_demos(rollout, client, tmp_path):
    def predict(patient, **fields):
        request = PredictRequest(patient={"value": patient}, complaints=TEXTS[0], **fields)
        return client.predict(request)

    load_lines(rollout.connection, [build_event_line("note", patient="demo-1", text="Seen")])
    notes = [
        build_event_line("note", patient=patient, text="Seen again")
        for patient in ("site-1", "demo-1")
    ]
    Store(rollout.connection, tmp_path).load(*notes)
    for fields in ({}, {"model": str(SECOND)}, {"first_visit": True}):
        with pytest.raises(FailedPreconditionError, match="trained on synthetic patients"):
            predict("site-1", **fields)
    assert predict("demo-1").synthetic
    assert predict("not-stored", first_visit=True).synthetic


def test_a_canary_answers_a_stable_fraction_of_patients(aida, rollout, client):
    def get_canary_patients():
        def predict_release(number):
            patient = {"value": f"canary-{number}"}
            request = PredictRequest(patient=patient, first_visit=True, complaints=TEXTS[0])
            return client.predict(request).release

        return {number for number in range(100) if predict_release(number) == str(SECOND)}

    assert aida("canary", SECOND, "--share", "20%")["share"] == 0.2
    small_cohort = get_canary_patients()
    assert 10 <= len(small_cohort) <= 30 and get_canary_patients() == small_cohort
    aida("canary", SECOND, "--share", "60%")
    large_cohort = get_canary_patients()
    assert small_cohort < large_cohort and 47 <= len(large_cohort) <= 73
    assert_answered_by(client, FIRST)  # Those with no patient and no encounter.
    assert aida("rollback")["release"] == str(FIRST)
    assert not get_canary_patients()


def test_a_shadow_is_recorded_and_a_broken_one_fails_no_call(servers, aida, rollout, client):
    def read_shadow_codes():
        query = "SELECT prediction_id::text, code FROM shadow_prediction WHERE release = %s"
        return dict(rollout.connection.execute(query, [str(shadow)]).fetchall())

    shadow = copy_release(SECOND)
    assert aida("shadow", shadow)["state"] == "shadow"
    expected = {
        client.predict(PredictRequest(complaints=text)).prediction_id: alone.diagnosis.code or None
        for text, alone in compute_reference_answers(SECOND, TEXTS).items()
    }
    wait_until(lambda: len(read_shadow_codes()) == len(expected))
    assert read_shadow_codes() == expected

    (get_release_directory(shadow) / "release.json").unlink()
    rollout.fleet.unload({ShadowName(*shadow).ensemble})
    assert_answered_by(client, FIRST)
    log = servers.gateways[0].home / "logs" / "gateway.log"
    wait_until(lambda: f"could not load {shadow}" in log.read_text())
    assert_answered_by(client, FIRST)
    assert read_shadow_codes() == expected
    assert aida("stop", shadow)["state"] == "ready"


def test_rollbacks_walk_back_but_never_to_a_release_that_was_rolled_back(aida, rollout, client):
    with pytest.raises(RolloutStateError, match="no canary or previous"):
        aida("rollback")
    with pytest.raises(InvalidInputError, match="with no version"):
        aida("rollback", FIRST)
    for release in (SECOND, third := copy_release(FIRST), FIRST):
        aida("promote", release)
    assert [get_state(rollout, name) for name in (FIRST, third, SECOND)] == [
        "live",
        "previous",
        "ready",
    ]
    for release in (third, SECOND):
        assert aida("rollback", "longformer")["release"] == str(release)
        assert_answered_by(client, release)
    with pytest.raises(RolloutStateError, match="no canary or previous"):
        aida("rollback")


def test_the_previous_release_stays_the_rollback_target_through_a_trial(rollout):
    rollout.promote(SECOND)
    rollout.start_canary(FIRST, 0.1)
    rollout.stop(FIRST)
    assert get_state(rollout, FIRST) == "previous"
    rollout.start_shadow(FIRST)
    assert rollout.roll_back(None) == FIRST
    assert not is_loaded(rollout, ShadowName(*FIRST))


def test_a_promotion_ends_the_canary_of_another_release(rollout):
    rollout.register(other := copy_release(FIRST))
    query = "UPDATE release SET state = 'canary', share = 0.1 WHERE version = %s"
    rollout.connection.execute(query, [other.version])
    rollout.promote(SECOND)
    assert list_audit_events(rollout, 2) == [
        (str(other), "stop", "ends its canary"),
        (str(SECOND), "promote", f"replaces {FIRST}"),
    ]
    assert rollout.roll_back(None) == FIRST


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_a_network_with_external_data_is_packed_verified_and_served(
    precision, aida, client, tmp_path, monkeypatch
):
    def finish_with_external_data(directory, plan, fitted, **options):
        model_path = directory / "network" / "model.onnx"
        save_model(ir.load(model_path), model_path)
        plan = replace(plan, options=replace(plan.options, precision=precision))
        return finalize_release(directory, plan, fitted, **options)

    monkeypatch.setattr("aida_export.onnx_files.MAX_INLINE_BYTES", 0)
    monkeypatch.setattr("aida_export.quantization.MAX_INLINE_INT8_BYTES", 0)
    monkeypatch.setattr("aida_cli.demo.tiny_releases.finalize_release", finish_with_external_data)
    original = next(UNUSED_NAMES)
    get_release_directory(original).mkdir(parents=True)
    manifest = write_tiny_release(get_release_directory(original))
    assert manifest.precision == precision
    onnx_files = [name for name in manifest.checksums if ".onnx" in name]
    assert onnx_files == ["network/model.onnx", "network/model.onnx.data"]

    aida("pack", original, pack_path := tmp_path / "release.tar")
    shutil.rmtree(get_release_directory(original).parent)
    added = ReleaseName.parse(aida("add", pack_path)["release"])
    aida("promote", added)
    assert_answered_by(client, added)

    damaged = copy_release(added)
    os.truncate(get_release_directory(damaged) / "network" / "model.onnx.data", 100)
    with pytest.raises(DamagedReleaseError, match=r"model\.onnx\.data has changed"):
        aida("promote", damaged)


def test_a_packed_release_is_added_once_promoted_and_retired(
    servers, aida, rollout, client, tmp_path
):
    external = copy_release(SECOND)
    manifest = read_manifest(get_release_directory(external))
    manifest.model_copy(update={"training": {"on": "another machine"}}).write(
        get_release_directory(external)
    )
    aida("pack", external, pack := tmp_path / "release.tar")
    with pytest.raises(AlreadyExistsError, match="exists"):
        aida("pack", SECOND, pack)
    shutil.rmtree(get_release_directory(external).parent)
    added = ReleaseName.parse(aida("add", pack)["release"])
    assert aida("add", pack)["release"] == str(added)
    aida("promote", added)
    assert_answered_by(client, added)
    with pytest.raises(RolloutStateError, match="is live"):
        aida("retire", added)
    aida("promote", FIRST)
    started = {
        process: process.as_dict(["cmdline"]) for process in servers.tritons[0].list_processes()
    }
    steps = [
        process for process, command in started.items() if f"/{added.ensemble}_" in str(command)
    ]
    assert len(steps) >= 3
    assert aida("retire", added)["state"] == "retired"
    wait_until(lambda: not any(process.is_running() for process in steps))
    with pytest.raises(AidaClientError, match="is retired"):
        client.predict(PredictRequest(complaints=TEXTS[0], model=str(added)))
    with pytest.raises(RolloutStateError, match="no canary or previous"):
        aida("rollback")
    events = [event for event in aida("log") if event["release"] == str(added)]
    assert [event["action"] for event in events] == [
        "register",
        "promote",
        "retire failed",
        "retire",
    ]
    assert {event["actor"] for event in events} == {settings.get_user_name()}


def test_concurrent_promotions_are_serialized(rollout):
    def promote(release):
        with open_rollout() as thread_rollout:
            thread_rollout.promote(release)

    with ThreadPoolExecutor() as threads:
        list(threads.map(promote, [SECOND, FIRST] * 3))
    assert {get_state(rollout, FIRST), get_state(rollout, SECOND)} == {"live", "previous"}
    with pytest.raises(NotFoundError):
        rollout.promote(ReleaseName("longformer", 99))


def test_a_server_that_joins_or_restarts_gets_its_releases(servers, rollout, client):
    def is_ready(node, *releases):
        with TritonPool([f"dns:///{node.address}"], None) as fleet:
            return all(map(fleet.healthy_servers[0].triton.is_loaded, releases))

    old, new = servers.tritons
    new.kill()
    rollout.promote(SECOND)
    with TritonPool([old.address, new.address], settings.get_triton_key()) as both:
        alone, rollout.fleet = rollout.fleet, both
        with pytest.raises(errors.UnavailableError, match=new.address):
            rollout.promote(FIRST)
        assert rollout.roll_back(None) == FIRST
    rollout.fleet = alone
    rollout.promote(SECOND)

    new.start()
    wait_until(lambda: is_ready(new, SECOND, FIRST))
    old.kill()
    assert_answered_by(client, SECOND)
    old.start()
    wait_until(lambda: is_ready(old, SECOND, FIRST))
    assert_answered_by(client, SECOND)


def test_the_admin_service_does_the_same(servers, aida, rollout, client, tmp_path):
    def get_states():
        return {
            item.release: item.state for item in client.manage(pb.ListReleasesRequest()).releases
        }

    if not servers.tritons[1].list_processes():  # The gateway verifies on all that it knows.
        servers.tritons[1].start()
    aida("pack", SECOND, pack := tmp_path / "release.tar")
    second = {"release": str(SECOND)}
    for request, release, expected in [
        (pb.AddReleaseRequest(chunk=pack.read_bytes()), SECOND, "ready"),
        (pb.VerifyReleaseRequest(**second), SECOND, "ready"),
        (pb.CanaryReleaseRequest(**second, share=0.5), SECOND, "canary"),
        (pb.PromoteReleaseRequest(**second), SECOND, "live"),
        (pb.RollBackReleaseRequest(), FIRST, "live"),
        (pb.RetireReleaseRequest(**second), SECOND, "retired"),
    ]:
        answer = client.manage(request).release
        assert (answer.release, answer.state) == (str(release), expected)
    for request, status in [
        (pb.AddReleaseRequest(chunk=b"half"), "INVALID_ARGUMENT"),
        (pb.CanaryReleaseRequest(**second, share=float("nan")), "INVALID_ARGUMENT"),
        (pb.PromoteReleaseRequest(release="../longformer:1"), "INVALID_ARGUMENT"),
        (pb.PromoteReleaseRequest(release="lexical:9"), "NOT_FOUND"),
        (pb.ShadowReleaseRequest(release=str(FIRST)), "FAILED_PRECONDITION"),
        (pb.StopReleaseRequest(**second), "FAILED_PRECONDITION"),
    ]:
        with pytest.raises(AidaClientError) as refusal:
            client.manage(request)
        assert refusal.value.code.name == status
    assert get_states() == {row["release"]: row["state"] for row in aida("list")}
    last = client.manage(pb.ListReleaseEventsRequest()).events[-1]
    assert (last.release, last.action, last.actor) == (
        str(SECOND),
        "stop failed",
        settings.get_user_name(),
    )
