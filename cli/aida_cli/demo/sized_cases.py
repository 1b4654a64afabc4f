"""Synthetic cases of a given length, for load tests and benchmarks."""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta
from random import Random

from aida_cli.demo.cohort import generate_complaints
from aida_cli.demo.conditions import CONDITIONS, Condition
from aida_preprocess.schema.cases import Case
from aida_preprocess.schema.events import Event, Kind

_AS_OF = datetime(2025, 1, 1, tzinfo=UTC)
_MAX_ROUNDS = 40
"""Bounds the loop, since a release may truncate its input below `min_length`."""


def generate_case_of_length(
    min_length: float,
    measure_length: Callable[[Case], int],
    random: Random,
    *,
    history: bool,
    conditions: Sequence[Condition] = CONDITIONS,
) -> Case:
    """Build a case just over `min_length`, adding visits if `history`, else complaints."""

    def sample_complaints() -> str:
        return generate_complaints(random.choice(conditions), random)

    case = Case(
        complaints=sample_complaints(), age=random.randint(18, 90), sex="female", as_of=_AS_OF
    )
    part_count = 1
    for _ in range(_MAX_ROUNDS):
        if (current_length := measure_length(case)) >= min_length:
            break
        for _ in range(1 + int(part_count * (min_length / max(current_length, 1) - 1) / 2)):
            part_count += 1
            if history:
                time = _AS_OF - timedelta(days=part_count)
                event = Event(
                    kind=Kind.VISIT, occurred_at=time, known_at=time, text=sample_complaints()
                )
                case.history.append(event)
            else:
                case.complaints += f". {sample_complaints()}"
    return case
