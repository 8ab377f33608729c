-- The new names also stop a process of format 1 that is still connected from reading or writing.
ALTER TABLE jobflow_notes RENAME COLUMN value TO body;
DROP INDEX jobflow_chores;
ALTER TABLE jobflow_records RENAME COLUMN parcel TO files;
ALTER TABLE jobflow_records RENAME COLUMN chore_at TO finalize_at;
ALTER TABLE jobflow_records ADD COLUMN file_state TEXT;
ALTER TABLE jobflow_records ADD COLUMN waits_for TEXT;
ALTER TABLE jobflow_records ADD COLUMN parent TEXT;
ALTER TABLE jobflow_records ADD COLUMN progress TEXT;
UPDATE jobflow_records SET waits_for = CASE
    WHEN files LIKE '%"unsettled_since":%' THEN 'not_ready'
    WHEN reason LIKE 'its last attempt failed with %' THEN 'retry_delay'
END WHERE phase = 2;
CREATE INDEX jobflow_finalizing ON jobflow_records (origin, finalize_at) WHERE finalize_at IS NOT NULL;
CREATE INDEX jobflow_parts ON jobflow_records (parent, seq) WHERE parent IS NOT NULL;
CREATE INDEX jobflow_open_parts ON jobflow_records (parent)
WHERE parent IS NOT NULL AND (phase < 5 OR file_state IN ('filing', 'publishing'));
