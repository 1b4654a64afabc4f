ALTER TABLE feed_part
    ADD next_offset bigint, -- Every earlier Kafka offset is stored. It outlives the broker's copy.
    -- Kafka offsets that were deleted unread. Not null until an operator accepts the gap.
    ADD lost_offsets bigint;

ALTER TABLE feed
    -- The silence after last_message_at that the sender's past activity explains.
    ADD learned_quiet_after interval NOT NULL DEFAULT '4 days',
    ADD silence_accepted_until timestamptz;

-- The five-minute slots in which a feed received a message.
CREATE TABLE feed_activity (
    feed text REFERENCES feed ON DELETE CASCADE,
    slot timestamptz,
    PRIMARY KEY (feed, slot)
);
