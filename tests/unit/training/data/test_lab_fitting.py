import csv
import gzip
from collections import Counter

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from aida_preprocess.labs.units import convert_to_quantity
from aida_preprocess.schema.events import Kind
from aida_training.data.lab_bins import MIN_VALUES, fit_bins, fit_lab_bins
from support import build_history_event, require_public_data


def is_valid(bins):
    return (
        3 <= len(bins.edges) + 1 <= 30 and (np.diff([bins.low, *bins.edges, bins.high]) > 0).all()
    )


@settings(max_examples=30)
@given(st.lists(st.integers(-1000, 10**6).map(lambda n: n / 10), min_size=MIN_VALUES, max_size=200))
def test_any_values_get_3_to_30_ranges(values):
    assert is_valid(fit_bins(np.array(values)))


def test_a_mistyped_value_is_an_outlier_and_flattens_nothing():
    bins = fit_bins(np.append(np.random.default_rng(0).normal(140, 3, 1000), 14_000))
    assert 130 < bins.low < 136 < 144 < bins.high < 150


def test_one_patients_private_test_gets_no_bins():
    labs = [build_history_event(Kind.LAB, code="rare", value=float(value)) for value in range(100)]
    assert fit_lab_bins(("p", lab) for lab in labs).scales == {}


def test_every_real_analyte_with_enough_values_gets_3_to_30_ranges():
    [path] = require_public_data("mimic-iv-demo").rglob("labevents.csv.gz")
    with gzip.open(path, "rt") as file:
        rows = [row for row in csv.DictReader(file) if row["valuenum"]]
    labs = [
        (
            r["subject_id"],
            build_history_event(
                Kind.LAB, code=r["itemid"], unit=r["valueuom"], value=float(r["valuenum"])
            ),
        )
        for r in rows
    ]
    values = Counter(convert_to_quantity(lab).scale for _, lab in labs)
    patients = Counter(
        scale for _, scale in {(who, convert_to_quantity(lab).scale) for who, lab in labs}
    )
    scales = fit_lab_bins(labs).scales
    assert set(scales) == {
        scale for scale in values if values[scale] >= MIN_VALUES and patients[scale] >= 3
    }
    assert len(scales) > 100
    assert all(map(is_valid, scales.values()))
