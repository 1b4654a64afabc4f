ALTER TABLE event
    ADD original_code text,
    ADD restated boolean NOT NULL DEFAULT false, -- From a summary, which the next one may repeat.
    -- Its source gave no time. It has its visit's, or else lies in the year 9000, out of sight.
    ADD undated boolean NOT NULL DEFAULT false;
CREATE INDEX ON event (subject_id) WHERE undated;
CREATE INDEX ON event (code) WHERE system = 'fhir:Medication';

-- FHIR's Medication resources, which name the drug of an order that only refers to one.
CREATE TABLE drug (
    reference text PRIMARY KEY,
    system text,
    code text,
    title text
);

-- Of an HL7 visit and its parts. It outlives their events, to tell two visits of one number apart.
ALTER TABLE record ADD visit_began timestamptz;

ALTER TABLE demographics ADD sender text;

-- Set where the link is a merge: the one of its two ends that was replaced.
ALTER TABLE link ADD retired_id bigint;

CREATE TABLE retention (
    salt bytea NOT NULL,
    pruned_before timestamptz
);
INSERT INTO retention VALUES (uuid_send(gen_random_uuid()));

-- Salted hashes of erased identifiers and messages, so that a replay can't bring them back.
CREATE TABLE erased (
    fingerprint bytea PRIMARY KEY,
    person uuid NOT NULL -- Shared by one patient's, which a readmission lifts together.
);
CREATE INDEX ON erased (person);

CREATE TABLE feed (
    name text PRIMARY KEY,
    stale_after interval NOT NULL,
    quiet_after interval,
    last_message_at timestamptz NOT NULL DEFAULT now()
);

CREATE TABLE feed_part (
    feed text REFERENCES feed ON DELETE CASCADE,
    part text, -- A topic's partition.
    lag bigint, -- Messages that wait.
    current_at timestamptz NOT NULL DEFAULT now(), -- All that was sent before this is stored.
    PRIMARY KEY (feed, part)
);

-- A feed's messages of which something was rejected, kept whole for a replay.
CREATE TABLE set_aside (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    received_at timestamptz NOT NULL DEFAULT now(),
    feed text NOT NULL,
    topic text NOT NULL,
    position text NOT NULL,
    reason text NOT NULL,
    reading jsonb NOT NULL, -- The issuer, zone and mapping that the feed read it with.
    payload bytea NOT NULL,
    digest bytea NOT NULL,
    subject_ids bigint[] NOT NULL, -- The patients that it is known to speak of.
    unattributed boolean NOT NULL, -- It may speak of others.
    disputed_ids bigint[] NOT NULL, -- It gave these identifiers to someone else.
    UNIQUE (feed, digest)
);
CREATE INDEX ON set_aside USING gin (disputed_ids) WITH (fastupdate = off);
