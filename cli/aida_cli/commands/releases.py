"""`aida release`."""

from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress

from aida_cli.output import format_percent, format_table, print_result
from aida_core import settings
from aida_core.errors import AlreadyExistsError, DamagedReleaseError, NotFoundError
from aida_core.terminal import print_stderr
from aida_gateway.inference.release_router import ReleaseRouter
from aida_history.database.connections import Connection
from aida_history.database.release_states import read_release_events
from aida_registry.connections import open_rollout
from aida_registry.rollout import Rollout
from aida_registry.states import get_rpc_kinds
from aida_release.archive import pack
from aida_release.names import ReleaseName

_ACTION_OPTIONS = ("share", "even_if_live", "force")
_ACTIONS: dict[str, tuple[Callable[..., None], str]] = {
    "verify": (Rollout.verify, "passed its checks on every Triton server"),
    "shadow": (Rollout.start_shadow, "is the shadow: see `aida monitor`"),
    "canary": (Rollout.start_canary, "answers for {share:.4g}% of the patients"),
    "promote": (Rollout.promote, "is live"),
    "stop": (Rollout.stop, "gets no more traffic"),
    "retire": (Rollout.retire, "is retired"),
}
"""Each subcommand's method and success message."""


def list_releases(arguments: Namespace) -> None:
    with open_rollout(triton=False) as rollout:
        rows = rollout.list_summaries()
    table_rows = [
        {
            "release": row["release"],
            "state": row["state"]
            + (f" {format_percent(row['share'])}" if row.get("share") else ""),
            **{key: row.get(key) for key in ("precision", "classes")},
            "target": format_percent(row.get("target_accuracy")),
            "answers": format_percent(row.get("coverage")),
            "with shortlists": format_percent(row.get("shortlist_coverage")),
            "trained": row.get("created_at", "")[:16].replace("T", " "),
            "on": "synthetic patients" if row.get("synthetic") else None,
        }
        for row in rows
    ]
    print_result(
        arguments, rows, format_table(table_rows) if rows else "No releases yet: see `aida train`."
    )


def apply_action(arguments: Namespace) -> None:
    release = ReleaseName.parse(arguments.release)
    options = {name: getattr(arguments, name) for name in _ACTION_OPTIONS if name in arguments}
    apply, template = _ACTIONS[arguments.action]
    with open_rollout() as rollout:
        apply(rollout, release, **options)
        if arguments.action in ("canary", "promote"):
            _report_default_release(rollout.connection, release)
        message = template.format(share=100 * options.get("share", 0))
        print_result(arguments, rollout.summarize_release(release), f"{release} {message}.")


def _report_default_release(connection: Connection, release: ReleaseName) -> None:
    """Tell the operator if calls that name no model go to another kind than that of `release`."""
    with suppress(DamagedReleaseError):  # Another kind's live release has an unreadable manifest.
        default = (
            ReleaseRouter().select_release(connection, "", get_rpc_kinds(release.kind)).release
        )
        if default.kind != release.kind:
            print_stderr(f"Calls that name no model go to {default}.")


def roll_back(arguments: Namespace) -> None:
    with open_rollout() as rollout:
        release = rollout.roll_back(arguments.kind)
        print_result(
            arguments, rollout.summarize_release(release), f"{release} answers for every patient."
        )


def pack_release(arguments: Namespace) -> None:
    release = ReleaseName.parse(arguments.release)
    if not (directory := release.get_directory(settings.get_repository_directory())).is_dir():
        raise NotFoundError(f"there is no release {release}: see `aida release list`")
    if arguments.file.exists():
        raise AlreadyExistsError(f"{arguments.file} exists; remove it, or name another file")
    with arguments.file.open("xb") as file:
        try:
            pack(directory, file)
        except BaseException:
            arguments.file.unlink()
            raise
    result = {"release": str(release), "file": str(arguments.file)}
    print_result(arguments, result, f"Wrote {arguments.file}. Take it in with `aida release add`.")


def add_release(arguments: Namespace) -> None:
    with open_rollout(triton=False) as rollout, arguments.file.open("rb") as file:
        release = rollout.add(file)
        print_result(arguments, rollout.summarize_release(release), f"It is {release} here.")


def print_log(arguments: Namespace) -> None:
    with open_rollout(triton=False) as rollout:
        rows = [event._asdict() for event in read_release_events(rollout.connection)]
    print_result(
        arguments, rows, format_table(rows) if rows else "Nothing has been done to any release."
    )
