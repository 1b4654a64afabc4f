-- The codes that came with an abstention, likeliest first. Null where there was no shortlist.
ALTER TABLE prediction ADD shortlist text[];
