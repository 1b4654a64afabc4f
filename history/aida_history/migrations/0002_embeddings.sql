-- Embeddings of stored texts. A record's correction, retraction or erasure deletes its row in
-- the ledger, and these go with it.
CREATE TABLE embedding (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, -- The lowest are evicted first.
    subject_id bigint NOT NULL,
    record uuid NOT NULL REFERENCES record ON DELETE CASCADE,
    encoder text NOT NULL,
    text_key bytea NOT NULL,
    vector bytea NOT NULL, -- float32, little-endian
    UNIQUE (record, encoder, text_key)
);
CREATE INDEX ON embedding (subject_id, encoder);
-- Inline and uncompressed: floats don't compress, and a read should be one fetch.
ALTER TABLE embedding ALTER vector SET STORAGE MAIN, SET (toast_tuple_target = 8160);

-- Patients with recent events, whose texts are worth encoding before they are asked about.
CREATE TABLE active_patient (
    subject_id bigint PRIMARY KEY REFERENCES identifier ON DELETE CASCADE,
    touched_at timestamptz NOT NULL DEFAULT now(),
    warmed_for text NOT NULL DEFAULT '' -- An encoder.
);
CREATE INDEX ON active_patient (warmed_for);
