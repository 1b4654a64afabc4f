-- The FHIR server whose resource ids are stored under each issuer: the first one that was loaded.
CREATE TABLE fhir_server (
    issuer text PRIMARY KEY,
    base_url text NOT NULL
);
