ALTER TABLE release
    ADD share double precision, -- Of patients, while it is a canary.
    ADD succeeds integer; -- The version that was live before it.
UPDATE release SET succeeds = (
    SELECT version FROM release AS old WHERE old.kind = release.kind AND old.state = 'previous'
) WHERE state = 'live';
CREATE UNIQUE INDEX ON release (kind, state) WHERE state IN ('previous', 'canary', 'shadow');

CREATE TABLE release_event (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    at timestamptz NOT NULL DEFAULT now(),
    release text NOT NULL,
    action text NOT NULL,
    actor text NOT NULL,
    detail text NOT NULL
);

ALTER TABLE prediction
    ALTER uncertainty DROP NOT NULL, -- Only Predict has one.
    ADD doctor_system text,
    ADD shown boolean, -- To the doctor, before they decide. Null where nobody has said.
    ADD caller text;
CREATE INDEX ON prediction (encounter_id) WHERE encounter_id IS NOT NULL;

CREATE TABLE shadow_prediction (
    prediction_id uuid REFERENCES prediction ON DELETE CASCADE,
    release text,
    code text, -- Null for an abstention.
    PRIMARY KEY (prediction_id, release)
);

-- What RecordDiagnosis was told, of an encounter or else of one prediction. The newest holds.
CREATE TABLE outcome (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    created_at timestamptz NOT NULL DEFAULT now(),
    subject_id bigint REFERENCES identifier ON DELETE CASCADE,
    encounter_id text,
    prediction_id uuid REFERENCES prediction ON DELETE CASCADE,
    codes jsonb NOT NULL, -- [[system, code], ...]
    shown boolean,
    caller text NOT NULL,
    CHECK (encounter_id IS NOT NULL OR prediction_id IS NOT NULL)
);
-- None on the encounter alone: where every patient has an encounter 1, it would find them all.
CREATE INDEX ON outcome (subject_id, encounter_id);
CREATE INDEX ON outcome (prediction_id);

-- Reads of a patient that left no row in `prediction`, such as a refused call's.
CREATE TABLE patient_read (
    created_at timestamptz NOT NULL DEFAULT now(),
    subject_id bigint REFERENCES identifier ON DELETE CASCADE, -- Null for a read of many.
    caller text NOT NULL,
    action text NOT NULL
);
CREATE INDEX ON patient_read (subject_id);

-- Monitoring finds an encounter's final diagnoses without reading the patient's other events.
CREATE INDEX ON event (subject_id) WHERE kind IN ('visit', 'diagnosis');
