-- The CDS clients' tokens that have been used. It holds nothing of a patient.
CREATE TABLE cds_token (
    digest bytea PRIMARY KEY, -- Of the issuer and the token's `jti`.
    expires_at timestamptz NOT NULL
);
CREATE INDEX ON cds_token (expires_at);

-- What a clinician did with a card. It is erased and pruned with the card's prediction.
CREATE TABLE cds_feedback (
    prediction_id uuid REFERENCES prediction ON DELETE CASCADE,
    acted_at timestamptz,
    outcome text CHECK (outcome IN ('accepted', 'overridden')),
    reason text, -- The override reason's code.
    PRIMARY KEY (prediction_id, acted_at, outcome)
);
