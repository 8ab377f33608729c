CREATE TABLE jobflow_meta (
    id TEXT NOT NULL,
    version INTEGER NOT NULL,
    revision INTEGER NOT NULL -- the last one given to a note
);
INSERT INTO jobflow_meta VALUES (lower(hex(randomblob(4))), 0, 0);

-- Phases: 0 ready, 1 suspect, 2 delayed, 3 running, 4 held, 5 failed, 6 cancelled, 7 done.
-- The columns that can be long come last, so that the others are read without them.
CREATE TABLE jobflow_records (
    seq INTEGER PRIMARY KEY AUTOINCREMENT,
    version INTEGER NOT NULL DEFAULT 0,
    phase INTEGER NOT NULL,
    id TEXT NOT NULL UNIQUE,
    origin TEXT NOT NULL,
    created REAL NOT NULL,
    priority INTEGER NOT NULL,
    key TEXT,
    slot REAL,
    job TEXT NOT NULL,
    state TEXT NOT NULL,
    due REAL NOT NULL,
    attempt INTEGER NOT NULL,
    failures INTEGER NOT NULL,
    crashes INTEGER NOT NULL,
    failed_in TEXT,
    station TEXT,
    started REAL,
    deadline REAL,
    ended REAL,
    chore_at REAL,
    tags TEXT NOT NULL,
    trace TEXT,
    reason TEXT,
    error TEXT,
    parcel TEXT,
    data TEXT NOT NULL,
    history TEXT NOT NULL
);
CREATE INDEX jobflow_ready ON jobflow_records (phase, job, priority DESC) WHERE phase <= 1;
CREATE INDEX jobflow_delayed ON jobflow_records (due) WHERE phase = 2;
CREATE INDEX jobflow_open ON jobflow_records (phase, job, seq, due) WHERE phase < 7;
CREATE INDEX jobflow_ended ON jobflow_records (phase, job, ended) WHERE phase >= 5;
CREATE INDEX jobflow_chores ON jobflow_records (origin, chore_at) WHERE chore_at IS NOT NULL;
CREATE UNIQUE INDEX jobflow_keys ON jobflow_records (origin, key) WHERE key IS NOT NULL;

-- An index of the tags of ready records, which triggers keep.
CREATE TABLE jobflow_ready_tags (
    term TEXT NOT NULL,
    seq INTEGER NOT NULL,
    PRIMARY KEY (term, seq)
) WITHOUT ROWID;
CREATE INDEX jobflow_ready_tags_by_seq ON jobflow_ready_tags (seq);

CREATE TRIGGER jobflow_tag_added AFTER INSERT ON jobflow_records
WHEN new.tags <> '{}' AND new.phase <= 1 BEGIN
    INSERT INTO jobflow_ready_tags
    SELECT length(new.job) || ':' || new.job || length(key) || ':' || key
        || CASE type WHEN 'text' THEN '"' || atom WHEN 'integer' THEN atom ELSE type END, new.seq
    FROM json_each(new.tags);
END;

CREATE TRIGGER jobflow_tag_updated AFTER UPDATE OF phase ON jobflow_records
WHEN old.tags <> '{}' OR new.tags <> '{}' BEGIN
    DELETE FROM jobflow_ready_tags WHERE seq = old.seq;
    INSERT INTO jobflow_ready_tags
    SELECT length(new.job) || ':' || new.job || length(key) || ':' || key
        || CASE type WHEN 'text' THEN '"' || atom WHEN 'integer' THEN atom ELSE type END, new.seq
    FROM json_each(new.tags) WHERE new.phase <= 1;
END;

CREATE TRIGGER jobflow_tag_deleted AFTER DELETE ON jobflow_records
WHEN old.tags <> '{}' BEGIN
    DELETE FROM jobflow_ready_tags WHERE seq = old.seq;
END;

CREATE TABLE jobflow_notes (
    scope TEXT NOT NULL,
    name TEXT NOT NULL,
    revision INTEGER NOT NULL,
    value TEXT NOT NULL,
    PRIMARY KEY (scope, name)
);
-- The condition always holds. It keeps a look-up by name from choosing this index.
CREATE INDEX jobflow_notes_by_revision ON jobflow_notes (scope, revision) WHERE revision > 0;

CREATE TABLE jobflow_leases (
    station TEXT PRIMARY KEY,
    renewed REAL NOT NULL,
    expires REAL NOT NULL
) WITHOUT ROWID;
