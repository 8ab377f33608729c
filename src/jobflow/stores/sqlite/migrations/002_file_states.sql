-- The new names also stop a process of format 1 that is still connected from reading or writing.
ALTER TABLE jobflow_notes RENAME COLUMN value TO body;
DROP INDEX jobflow_chores;
ALTER TABLE jobflow_records RENAME COLUMN parcel TO files;
ALTER TABLE jobflow_records RENAME COLUMN chore_at TO finalize_at;
ALTER TABLE jobflow_records ADD COLUMN file_state TEXT;
ALTER TABLE jobflow_records ADD COLUMN waits_for TEXT;
ALTER TABLE jobflow_records ADD COLUMN parent TEXT;
ALTER TABLE jobflow_records ADD COLUMN journal TEXT;
UPDATE jobflow_records SET waits_for = CASE
    WHEN files LIKE '%"unsettled_since":%' THEN 'not_ready'
    WHEN reason LIKE 'its last attempt failed with %' THEN 'retry_delay'
END WHERE phase = 2;
CREATE INDEX jobflow_finalizing ON jobflow_records (origin, finalize_at) WHERE finalize_at IS NOT NULL;
CREATE INDEX jobflow_parts ON jobflow_records (parent, seq) WHERE parent IS NOT NULL;
CREATE INDEX jobflow_open_parts ON jobflow_records (parent)
WHERE parent IS NOT NULL AND (phase < 5 OR file_state IN ('filing', 'publishing'));

ALTER TABLE jobflow_records ADD COLUMN entered REAL;
UPDATE jobflow_records SET entered = due WHERE phase < 5 AND job <> origin;

-- The records of an ordered job that have one value of its tag form a line. The one with the place 0 has the
-- turn, and the others wait in the phase -1. Triggers keep this, apart from passing on the turn.
ALTER TABLE jobflow_records ADD COLUMN line TEXT;
ALTER TABLE jobflow_records ADD COLUMN place INTEGER;
CREATE INDEX jobflow_in_line ON jobflow_records (line, place) WHERE line IS NOT NULL;
CREATE TABLE jobflow_orders (job TEXT PRIMARY KEY, tag TEXT NOT NULL) WITHOUT ROWID;
-- The lines that somebody has joined or left, and in which the turn may have to pass.
CREATE TABLE jobflow_stirred_lines (line TEXT PRIMARY KEY) WITHOUT ROWID;

-- The line that each record belongs in.
CREATE VIEW jobflow_lines AS
SELECT seq, json_array(orders.job, orders.tag, tag.type, tag.atom) AS line
FROM jobflow_records AS record CROSS JOIN jobflow_orders AS orders CROSS JOIN json_each(record.tags) AS tag
WHERE phase < 6 AND orders.job = coalesce(failed_in, record.job) AND tag.key = orders.tag
AND waits_for IS NOT 'original';

CREATE TRIGGER jobflow_line_added AFTER INSERT ON jobflow_records
WHEN new.tags <> '{}' AND coalesce(new.failed_in, new.job) IN (SELECT job FROM jobflow_orders) BEGIN
    UPDATE jobflow_records SET (line, place, phase) = (
        SELECT own.line, coalesce(new.place, (SELECT max(place) + 1 FROM jobflow_records WHERE line = own.line), 1),
            CASE WHEN new.phase <= 2 AND new.place IS NOT 0 THEN -1 ELSE new.phase END
        FROM jobflow_lines AS own WHERE own.seq = new.seq
    ) WHERE seq = new.seq AND EXISTS (SELECT 1 FROM jobflow_lines WHERE seq = new.seq);
END;

CREATE TRIGGER jobflow_line_updated AFTER UPDATE OF phase ON jobflow_records
WHEN (new.line IS NOT NULL OR new.tags <> '{}' AND coalesce(new.failed_in, new.job) IN (SELECT job FROM jobflow_orders))
AND new.phase NOT IN (-1, 3) BEGIN
    UPDATE jobflow_records SET (line, place) = (
        SELECT own.line, coalesce((SELECT max(place) + 1 FROM jobflow_records WHERE line = own.line), 1)
        FROM jobflow_lines AS own WHERE own.seq = new.seq
    ) WHERE seq = new.seq AND line IS NOT (SELECT line FROM jobflow_lines WHERE seq = new.seq);
    UPDATE jobflow_records SET phase = -1 WHERE seq = new.seq AND line IS NOT NULL AND place > 0 AND phase + 0 <= 2;
END;

CREATE TRIGGER jobflow_line_changed AFTER UPDATE OF line ON jobflow_records BEGIN
    INSERT OR IGNORE INTO jobflow_stirred_lines VALUES (old.line), (new.line);
END;

CREATE TRIGGER jobflow_line_deleted AFTER DELETE ON jobflow_records WHEN old.line IS NOT NULL BEGIN
    INSERT OR IGNORE INTO jobflow_stirred_lines VALUES (old.line);
END;

-- These read the phase anew, since the triggers above may have changed it.
DROP TRIGGER jobflow_tag_added;
CREATE TRIGGER jobflow_tag_added AFTER INSERT ON jobflow_records
WHEN new.tags <> '{}' AND (SELECT phase FROM jobflow_records WHERE seq = new.seq) IN (0, 1) BEGIN
    INSERT OR IGNORE INTO jobflow_ready_tags
    SELECT length(new.job) || ':' || new.job || length(key) || ':' || key
        || CASE type WHEN 'text' THEN '"' || atom WHEN 'integer' THEN atom ELSE type END, new.seq
    FROM json_each(new.tags);
END;

DROP TRIGGER jobflow_tag_updated;
CREATE TRIGGER jobflow_tag_updated AFTER UPDATE OF phase ON jobflow_records
WHEN old.tags <> '{}' AND old.phase IN (0, 1) OR new.tags <> '{}' AND new.phase IN (0, 1) BEGIN
    DELETE FROM jobflow_ready_tags WHERE seq = old.seq;
    INSERT INTO jobflow_ready_tags
    SELECT length(new.job) || ':' || new.job || length(key) || ':' || key
        || CASE type WHEN 'text' THEN '"' || atom WHEN 'integer' THEN atom ELSE type END, new.seq
    FROM json_each(new.tags) WHERE (SELECT phase FROM jobflow_records WHERE seq = new.seq) IN (0, 1);
END;

ALTER TABLE jobflow_records ADD COLUMN initial TEXT;
ALTER TABLE jobflow_records ADD COLUMN names TEXT;
DROP INDEX jobflow_keys;
CREATE UNIQUE INDEX jobflow_keys ON jobflow_records (key, origin) WHERE key IS NOT NULL;
CREATE INDEX jobflow_created ON jobflow_records (created);
CREATE INDEX jobflow_held ON jobflow_records (job, priority DESC) WHERE phase = 4;

-- An index of the tags and names of all records, which triggers keep.
CREATE TABLE jobflow_search (
    term TEXT NOT NULL,
    record INTEGER NOT NULL,
    PRIMARY KEY (term, record)
) WITHOUT ROWID;
INSERT INTO jobflow_search
SELECT '0:' || length(tag.key) || ':' || tag.key
    || CASE type WHEN 'text' THEN '"' || atom WHEN 'integer' THEN atom ELSE type END, seq
FROM jobflow_records, json_each(tags) AS tag;

CREATE TRIGGER jobflow_search_added AFTER INSERT ON jobflow_records
WHEN new.tags <> '{}' OR new.names IS NOT NULL BEGIN
    INSERT INTO jobflow_search
    SELECT '0:' || length(key) || ':' || key
        || CASE type WHEN 'text' THEN '"' || atom WHEN 'integer' THEN atom ELSE type END, new.seq
    FROM json_each(new.tags) UNION SELECT atom, new.seq FROM json_each(new.names);
END;

CREATE TRIGGER jobflow_search_updated AFTER UPDATE OF tags, names ON jobflow_records
WHEN old.tags <> new.tags OR old.names IS NOT new.names BEGIN
    DELETE FROM jobflow_search WHERE record = old.seq AND term IN (
    SELECT '0:' || length(key) || ':' || key
        || CASE type WHEN 'text' THEN '"' || atom WHEN 'integer' THEN atom ELSE type END
    FROM json_each(old.tags) UNION SELECT atom FROM json_each(old.names));
    INSERT INTO jobflow_search
    SELECT '0:' || length(key) || ':' || key
        || CASE type WHEN 'text' THEN '"' || atom WHEN 'integer' THEN atom ELSE type END, new.seq
    FROM json_each(new.tags) UNION SELECT atom, new.seq FROM json_each(new.names);
END;

CREATE TRIGGER jobflow_search_deleted AFTER DELETE ON jobflow_records
WHEN old.tags <> '{}' OR old.names IS NOT NULL BEGIN
    DELETE FROM jobflow_search WHERE record = old.seq AND term IN (
    SELECT '0:' || length(key) || ':' || key
        || CASE type WHEN 'text' THEN '"' || atom WHEN 'integer' THEN atom ELSE type END
    FROM json_each(old.tags) UNION SELECT atom FROM json_each(old.names));
END;
