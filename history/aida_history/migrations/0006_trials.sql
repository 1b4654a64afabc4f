-- A case that someone tried in the console. It is logged like any other, and is no visit.
ALTER TABLE prediction ADD trial boolean NOT NULL DEFAULT false;
