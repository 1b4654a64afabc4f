-- `record` gets one row for each version of a source record, and `event` keeps the events of all
-- of them. `valid_from` and `valid_until` are derived from those rows and `link`: see versions.py.
ALTER TABLE record RENAME visit_began TO clinical_time;
-- On a migrated row: the digests of all its versions, in order. Only the last one's content exists.
ALTER TABLE record RENAME digests TO migrated_digests;
ALTER TABLE record
    ALTER migrated_digests DROP NOT NULL,
    ADD revision integer, -- Counts the versions of one key from 1.
    ADD digest bigint,
    ADD received_at timestamptz NOT NULL DEFAULT now(),
    ADD batch_index integer NOT NULL DEFAULT 0, -- Orders the versions of one `received_at`.
    ADD sequence_role smallint NOT NULL DEFAULT 0,
    ADD updated_until timestamptz,
    ADD shared_id bigint, -- A hash of its name without the patient's identifier.
    ADD scope_id bigint, -- A hash of the visit or list that it belongs to.
    ADD time_tolerance interval,
    ADD kind text, -- Of its first event.
    ADD known_at timestamptz, -- Of its first event.
    ADD content_hash bigint, -- Of an undated version: its first event, without the times.
    ADD details json, -- The demographics, merges or snapshot that it states.
    ADD is_deletion boolean NOT NULL DEFAULT false, -- A retraction that names no patient.
    ADD is_migrated boolean NOT NULL DEFAULT true, -- Until its source record is loaded again.
    ADD is_reconverted boolean NOT NULL DEFAULT false, -- Another row is a new conversion of it.
    ADD valid_from timestamptz,
    ADD valid_until timestamptz; -- Null for a current version.
ALTER TABLE record ALTER is_migrated SET DEFAULT false;

ALTER TABLE event
    ADD rank smallint,
    ADD valid_from timestamptz,
    ADD valid_until timestamptz,
    ADD in_progress boolean, -- Of a visit. Null if its source does not say.
    ADD diagnosis_links json, -- Of a visit: [[record, rank, provisional], ...].
    ADD source_values json; -- The original values of the columns that completing.py has set.
UPDATE event SET source_values = json_build_object(
    'occurred_at', '9000-01-01T00:00:00+00:00', 'known_at', '9000-01-01T00:00:00+00:00'
) WHERE undated AND known_at < '9000-01-01Z';
CREATE INDEX ON event (subject_id) WHERE undated OR diagnosis_links IS NOT NULL
    OR source_values IS NOT NULL OR (kind = 'note' AND code = '8661-1');
DO $$
BEGIN
    EXECUTE (
        SELECT format('DROP INDEX %s', indexrelid::regclass) FROM pg_index
        WHERE indrelid = 'event'::regclass AND pg_get_expr(indpred, indrelid) = 'undated'
    );
END $$;

CREATE TEMPORARY TABLE record_summary ON COMMIT DROP AS
SELECT record AS key, min(kind) AS kind, min(occurred_at) AS occurred_at,
       min(known_at) FILTER (WHERE NOT undated) AS known_at, min(encounter_id) AS encounter_id,
       bool_or(restated OR undated OR kind = 'allergy') AS has_no_clinical_time
FROM event GROUP BY record;
ANALYZE record_summary;

-- Earlier releases deleted the events of a record that lost to one under a merged identifier.
-- Without its row, loading the source again restores it.
DELETE FROM record WHERE key IN (
    SELECT key FROM record WHERE standing <> 3
    EXCEPT SELECT key FROM record_summary
    EXCEPT SELECT record FROM demographics
    EXCEPT SELECT record FROM link
) AND substr(uuid_send(key), 1, 8) IN (
    SELECT substr(uuid_send(key), 1, 8) FROM record GROUP BY 1 HAVING count(*) > 1
);

ALTER TABLE embedding DROP CONSTRAINT embedding_record_fkey, ADD revision integer;
ALTER TABLE record DROP CONSTRAINT record_pkey;
DROP INDEX record_subject_id_idx;

UPDATE record SET
    revision = cardinality(record.migrated_digests),
    batch_index = cardinality(record.migrated_digests),
    digest = record.migrated_digests[cardinality(record.migrated_digests)],
    shared_id = ('x' || left(replace(record.key::text, '-', ''), 16))::bit(64)::bigint,
    scope_id = CASE WHEN record.clinical_time IS NOT NULL THEN
        ('x' || left(encode(sha256(convert_to(E'visit\x1f' || summary.encounter_id, 'UTF8')),
                            'hex'), 16))::bit(64)::bigint END,
    time_tolerance = CASE WHEN record.clinical_time IS NOT NULL THEN interval '7 days' END,
    clinical_time = coalesce(
        record.clinical_time,
        CASE WHEN NOT summary.has_no_clinical_time THEN summary.occurred_at END
    ),
    kind = summary.kind,
    known_at = summary.known_at,
    -- An HL7 result's sequence is four times its result time in seconds. Ignore a far-future one.
    sequence_role = CASE WHEN record.sequence / 4 BETWEEN extract(epoch FROM now()) + 86400
        AND extract(epoch FROM timestamptz '2500-01-01Z') THEN 2 ELSE 0 END,
    is_deletion = record.subject_id IN (SELECT id FROM identifier WHERE value = ''),
    details = CASE WHEN demographics.record IS NOT NULL OR links.record IS NOT NULL THEN
        json_build_object(
            'person', CASE WHEN demographics.record IS NOT NULL THEN json_build_object(
                'source', source, 'sender', sender, 'sex', sex, 'birth_date', birth_date,
                'alias_ids', coalesce(alias_ids, '[]'), 'unverified_ids', '[]'::json
            ) END,
            'merges', coalesce(merges, '[]')
        ) END
FROM record AS original
LEFT JOIN record_summary AS summary USING (key)
LEFT JOIN demographics ON demographics.record = original.key
LEFT JOIN (
    SELECT record, json_agg(other_id ORDER BY other_id) FILTER (WHERE retired_id IS NULL),
           json_agg(ARRAY[other_id, retired_id]) FILTER (WHERE retired_id IS NOT NULL)
    FROM link GROUP BY record
) AS links (record, alias_ids, merges) ON links.record = original.key
WHERE original.key = record.key;

ALTER TABLE record ALTER digest SET NOT NULL, ADD PRIMARY KEY (key, revision);
CREATE INDEX ON record (subject_id, shared_id);
CREATE INDEX ON record (subject_id, scope_id) WHERE scope_id IS NOT NULL;

UPDATE embedding SET revision = record.revision FROM record WHERE key = embedding.record;
ALTER TABLE embedding
    ALTER revision SET NOT NULL,
    ADD FOREIGN KEY (record, revision) REFERENCES record ON DELETE CASCADE;

-- Aliases that may not be record numbers. links.py copies those that are in effect to `link`.
CREATE TABLE unverified_alias (
    record uuid NOT NULL,
    subject_id bigint NOT NULL REFERENCES identifier ON DELETE CASCADE,
    other_id bigint NOT NULL REFERENCES identifier ON DELETE CASCADE,
    PRIMARY KEY (subject_id, record, other_id)
);
CREATE INDEX ON unverified_alias (other_id);

ALTER TABLE retention ADD has_migrated_records boolean NOT NULL DEFAULT false;
UPDATE retention SET has_migrated_records = EXISTS (SELECT FROM record);
