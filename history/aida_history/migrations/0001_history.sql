-- An identifier as a source wrote it. Events hang on identifiers and never move. A patient is a
-- set of linked identifiers, so a merge is a link, and undoing it is deleting that link.
CREATE TABLE identifier (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    value text NOT NULL,
    issuer text NOT NULL,
    UNIQUE (value, issuer)
);

-- The ledger: one row for each source record, holding which version of it we keep. It outlives a
-- retraction, so a replayed message can't bring a record back.
CREATE TABLE record (
    key uuid PRIMARY KEY, -- A hash of the record's name in its source.
    subject_id bigint NOT NULL,
    sequence bigint,
    updated_at timestamptz,
    standing smallint NOT NULL, -- Preliminary, final, corrected or retracted.
    digests bigint[] NOT NULL -- Of every content seen, to tell a replay from a correction.
);
CREATE INDEX ON record (subject_id);

CREATE TABLE demographics (
    record uuid PRIMARY KEY,
    subject_id bigint NOT NULL REFERENCES identifier ON DELETE CASCADE,
    source text NOT NULL,
    sex text CHECK (sex IN ('female', 'male', 'other')),
    birth_date text -- YYYY, YYYY-MM or YYYY-MM-DD.
);
CREATE INDEX ON demographics (subject_id);

CREATE TABLE link (
    record uuid NOT NULL,
    subject_id bigint NOT NULL REFERENCES identifier ON DELETE CASCADE,
    other_id bigint NOT NULL REFERENCES identifier ON DELETE CASCADE,
    PRIMARY KEY (subject_id, record, other_id)
);
CREATE INDEX ON link (other_id);

-- Every identifier of one patient, in order. UNION ends the walk on a cycle.
CREATE FUNCTION linked(start bigint) RETURNS bigint[] LANGUAGE plpgsql STABLE STRICT AS $$
BEGIN
    RETURN ARRAY(
        WITH RECURSIVE reached (id) AS (
            SELECT start
            UNION
            SELECT near.id FROM reached, LATERAL (
                SELECT other_id FROM link WHERE subject_id = reached.id
                UNION ALL
                SELECT subject_id FROM link WHERE other_id = reached.id
            ) AS near (id)
        )
        SELECT id FROM reached ORDER BY id
    );
END $$;

-- The current version of each record, as events. No foreign keys and one index: this table is
-- bulk loaded, and read only by patient. Sixteen parts keep vacuums short at 300 million rows.
CREATE TABLE event (
    subject_id bigint NOT NULL,
    occurred_at timestamptz NOT NULL,
    known_at timestamptz NOT NULL CHECK (known_at >= occurred_at),
    value double precision,
    low double precision,
    high double precision,
    record uuid NOT NULL,
    revision integer NOT NULL, -- How many versions of the record have been kept, this included.
    provisional boolean NOT NULL,
    kind text NOT NULL,
    source text NOT NULL,
    encounter_id text,
    other_ids text[],
    system text,
    code text,
    title text,
    text text,
    anamnesis text,
    examination text,
    specialty text,
    comparator text,
    unit text,
    flag text
) PARTITION BY HASH (subject_id);
CREATE INDEX ON event (subject_id, known_at);

DO $$
BEGIN
    FOR part IN 0..15 LOOP
        EXECUTE format(
            'CREATE TABLE event_%s PARTITION OF event FOR VALUES WITH (MODULUS 16, REMAINDER %s)',
            part, part
        );
    END LOOP;
END $$;

CREATE TABLE release (
    kind text NOT NULL,
    version integer NOT NULL,
    state text NOT NULL,
    manifest text NOT NULL, -- As in the release's folder, which a gateway need not see.
    changed_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (kind, version)
);
CREATE UNIQUE INDEX one_live_release ON release (kind) WHERE state = 'live';

CREATE TABLE prediction (
    id uuid PRIMARY KEY,
    created_at timestamptz NOT NULL DEFAULT now(),
    request_id text UNIQUE,
    subject_id bigint REFERENCES identifier ON DELETE CASCADE,
    encounter_id text,
    release text NOT NULL,
    age smallint,
    sex text,
    uncertainty double precision NOT NULL,
    code text,
    abstention text,
    doctor_code text,
    request bytea NOT NULL, -- aida.v1.PredictRequest
    response bytea NOT NULL, -- aida.v1.PredictResponse
    CHECK ((code IS NULL) <> (abstention IS NULL))
);
CREATE INDEX ON prediction (subject_id);
CREATE INDEX ON prediction USING brin (created_at);
