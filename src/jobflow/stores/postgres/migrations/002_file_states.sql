-- The new names also stop a process of format 1 that is still connected from reading or writing.
ALTER TABLE jobflow_notes RENAME COLUMN value TO body;
ALTER TABLE jobflow_records RENAME COLUMN parcel TO files;
ALTER TABLE jobflow_records RENAME COLUMN chore_at TO finalize_at;
ALTER TABLE jobflow_records ADD COLUMN file_state text;
ALTER TABLE jobflow_records ADD COLUMN waits_for text;
ALTER TABLE jobflow_records ADD COLUMN parent text COLLATE "C";
ALTER TABLE jobflow_records ADD COLUMN journal text;
UPDATE jobflow_records SET waits_for = CASE
    WHEN files LIKE '%"unsettled_since":%' THEN 'not_ready'
    WHEN reason LIKE 'its last attempt failed with %' THEN 'retry_delay'
END WHERE phase = 2;
ALTER INDEX jobflow_chores RENAME TO jobflow_finalizing;
CREATE INDEX jobflow_parts ON jobflow_records (parent, seq) WHERE parent IS NOT NULL;
CREATE INDEX jobflow_open_parts ON jobflow_records (parent)
WHERE parent IS NOT NULL AND (phase < 5 OR file_state IN ('filing', 'publishing'));
ALTER TABLE jobflow_records ADD COLUMN entered float8;
UPDATE jobflow_records SET entered = due WHERE phase < 5 AND job <> origin;

-- The records of an ordered job that have one value of its tag form a line. The one with the place 0 has the
-- turn, and the others wait in the phase -1. Triggers keep this, apart from passing on the turn. A record
-- that is done or cancelled has left its line, and is not written again to say so.
ALTER TABLE jobflow_records ADD COLUMN line uuid;
ALTER TABLE jobflow_records ADD COLUMN place bigint;
CREATE INDEX jobflow_in_line ON jobflow_records (line, place, seq) WHERE line IS NOT NULL AND phase < 6;
CREATE TABLE jobflow_orders (job text COLLATE "C" PRIMARY KEY, tag text NOT NULL);
-- The lines that somebody has joined or left, and in which the turn may have to pass. Each transaction has
-- rows of its own, so that none waits for another, such as a long one of the host's.
CREATE TABLE jobflow_stirred_lines (
    line uuid, writer xid8 DEFAULT pg_current_xact_id(), PRIMARY KEY (line, writer)
) WITH (vacuum_truncate = false);

-- The line that each record belongs in. It is hashed, since the longest values would not fit in an index entry.
CREATE VIEW jobflow_lines AS
SELECT seq, encode(substr(sha256(convert_to(
    jsonb_build_array(orders.job, tag, tags::jsonb->tag)::text, 'UTF8'
)), 1, 16), 'hex')::uuid AS line
FROM jobflow_records AS record JOIN jobflow_orders AS orders ON orders.job = coalesce(failed_in, record.job)
WHERE phase + 0 < 6 AND tags::jsonb ? tag AND waits_for IS DISTINCT FROM 'original';

CREATE FUNCTION jobflow_line_up() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    own uuid := (SELECT line FROM jobflow_lines WHERE seq = new.seq);
    spot bigint := new.place;
    has_moved boolean := own IS DISTINCT FROM new.line OR coalesce(old.phase >= 6, false);
BEGIN
    IF has_moved AND own IS NOT NULL AND (TG_OP = 'UPDATE' OR spot IS NULL) THEN
        spot := 1 + coalesce(
            (SELECT place FROM jobflow_records WHERE line = own AND phase < 6 ORDER BY place DESC LIMIT 1), 0
        );
    END IF;
    IF has_moved OR own IS NOT NULL AND spot > 0 AND new.phase <= 2 THEN
        UPDATE jobflow_records SET line = own, place = spot,
            phase = CASE WHEN own IS NOT NULL AND spot > 0 AND phase <= 2 THEN -1 ELSE phase END
        WHERE seq = new.seq;
    END IF;
    RETURN NULL;
END $$;

CREATE FUNCTION jobflow_stir() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    IF old.line IS NOT NULL THEN
        INSERT INTO jobflow_stirred_lines VALUES (old.line) ON CONFLICT DO NOTHING;
    END IF;
    IF new.line IS NOT NULL AND new.line IS DISTINCT FROM old.line THEN
        INSERT INTO jobflow_stirred_lines VALUES (new.line) ON CONFLICT DO NOTHING;
    END IF;
    RETURN NULL;
END $$;

CREATE FUNCTION jobflow_is_ordered(step text) RETURNS boolean LANGUAGE plpgsql STABLE
SET search_path FROM CURRENT AS $$
BEGIN
    RETURN EXISTS (SELECT FROM jobflow_orders WHERE job = step);
END $$;

-- Triggers fire in the order of their names, and the tags must be indexed before these change the phase.
CREATE TRIGGER then_line_added AFTER INSERT ON jobflow_records FOR EACH ROW
WHEN (new.tags <> '{}' AND jobflow_is_ordered(coalesce(new.failed_in, new.job))) EXECUTE FUNCTION jobflow_line_up();
CREATE TRIGGER then_line_updated AFTER UPDATE OF phase ON jobflow_records FOR EACH ROW
WHEN (
    new.phase IN (0, 1, 2, 4, 5) AND (old.phase <> -1 OR new.place > 0 OR new.version > old.version)
    AND (new.line IS NOT NULL OR new.tags <> '{}' AND jobflow_is_ordered(coalesce(new.failed_in, new.job)))
) EXECUTE FUNCTION jobflow_line_up();
CREATE TRIGGER line_changed AFTER UPDATE ON jobflow_records FOR EACH ROW
WHEN (coalesce(old.line, new.line) IS NOT NULL AND (old.line IS DISTINCT FROM new.line OR (old.phase < 6) <> (new.phase < 6)))
EXECUTE FUNCTION jobflow_stir();
CREATE TRIGGER line_deleted AFTER DELETE ON jobflow_records FOR EACH ROW
WHEN (old.line IS NOT NULL AND old.phase < 6) EXECUTE FUNCTION jobflow_stir();

CREATE OR REPLACE FUNCTION jobflow_index_tags() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    IF old.phase IN (0, 1) THEN
        DELETE FROM jobflow_ready_tags WHERE seq = old.seq;
    END IF;
    IF new.phase IN (0, 1) THEN
        INSERT INTO jobflow_ready_tags SELECT term, new.seq FROM jobflow_terms(new.job, new.tags) AS term;
    END IF;
    RETURN NULL;
END $$;

-- Returns whether a record got a turn. It waits for no lock, and leaves stirred what it could not do.
CREATE FUNCTION jobflow_pass_turns(now float8) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    passed boolean;
BEGIN
    IF (SELECT 1 FROM jobflow_stirred_lines LIMIT 1) IS NULL THEN
        RETURN false;
    ELSIF NOT pg_try_advisory_xact_lock('jobflow_orders'::regclass::oid::integer, 0) THEN
        RETURN false;
    END IF;
    WITH stirred AS (
        DELETE FROM jobflow_stirred_lines RETURNING line
    ), firsts AS MATERIALIZED (
        SELECT line, first.ctid FROM (SELECT DISTINCT line FROM stirred) AS lines, LATERAL (
            SELECT ctid, place FROM jobflow_records WHERE line = lines.line AND phase < 6 ORDER BY place, seq LIMIT 1
        ) AS first WHERE first.place > 0
    ), given AS (
        UPDATE jobflow_records SET place = 0, phase = CASE
            WHEN phase <> -1 THEN phase WHEN due > now THEN 2 WHEN crashes < 2 THEN 0 ELSE 1 END
        WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM jobflow_records WHERE ctid = ANY (ARRAY(SELECT ctid FROM firsts))
            FOR NO KEY UPDATE SKIP LOCKED
        ))
        RETURNING line
    ), again AS (
        INSERT INTO jobflow_stirred_lines
        SELECT line, '0'::xid8 FROM (SELECT line FROM firsts EXCEPT SELECT line FROM given) AS rest
    )
    SELECT count(*) > 0 INTO passed FROM given;
    RETURN passed;
END $$;

ALTER TABLE jobflow_records ADD COLUMN initial text;
ALTER TABLE jobflow_records ADD COLUMN names text;
DROP INDEX jobflow_keys;
CREATE UNIQUE INDEX jobflow_keys ON jobflow_records (key, origin) WHERE key IS NOT NULL;
CREATE INDEX jobflow_created ON jobflow_records (created, seq);
CREATE INDEX jobflow_held ON jobflow_records (job, priority DESC, seq) WHERE phase = 4;

-- An index of the tags and names of all records, which triggers keep.
CREATE TABLE jobflow_search (term text COLLATE "C" NOT NULL, record bigint NOT NULL, PRIMARY KEY (term, record));
INSERT INTO jobflow_search SELECT jobflow_terms('', tags), seq FROM jobflow_records WHERE tags <> '{}';

CREATE FUNCTION jobflow_index_search() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    IF old.seq IS NOT NULL THEN
        DELETE FROM jobflow_search WHERE record = old.seq AND term = ANY (
            ARRAY(SELECT jobflow_terms('', old.tags) UNION ALL SELECT jsonb_array_elements_text(old.names::jsonb))
        );
    END IF;
    IF new.seq IS NOT NULL THEN
        INSERT INTO jobflow_search
        SELECT jobflow_terms('', new.tags), new.seq
        UNION ALL SELECT jsonb_array_elements_text(new.names::jsonb), new.seq ON CONFLICT DO NOTHING;
    END IF;
    RETURN NULL;
END $$;

CREATE TRIGGER search_added AFTER INSERT ON jobflow_records FOR EACH ROW
WHEN (new.tags <> '{}' OR new.names IS NOT NULL) EXECUTE FUNCTION jobflow_index_search();
CREATE TRIGGER search_updated AFTER UPDATE OF tags, names ON jobflow_records FOR EACH ROW
WHEN (old.tags <> new.tags OR old.names IS DISTINCT FROM new.names) EXECUTE FUNCTION jobflow_index_search();
CREATE TRIGGER search_deleted AFTER DELETE ON jobflow_records FOR EACH ROW
WHEN (old.tags <> '{}' OR old.names IS NOT NULL) EXECUTE FUNCTION jobflow_index_search();

DROP FUNCTION jobflow_exchange, jobflow_write_notes;

-- Each write below is one call, so that no lock is held while the server waits for its client.
-- `seq = ANY (ARRAY[x])` allows only an index look-up, whatever the statistics of a young table say.

-- Records arrive as a JSON object with an array for each field. A field that is null in all is left out.
CREATE TYPE jobflow_columns AS (
    place integer[], phase integer[], id text[], origin text[], created float8[], priority integer[],
    key text[], slot float8[], trace text[], job text[], state text[], due float8[], data text[], tags text[],
    attempt integer[], failures integer[], crashes integer[], error text[], reason text[], failed_in text[],
    station text[], started float8[], deadline float8[], ended float8[], files text[], file_state text[],
    finalize_at float8[], waits_for text[], history text[], parent text[], journal text[], entered float8[],
    initial text[], names text[], seq bigint[], version bigint[]
);

CREATE OR REPLACE FUNCTION jobflow_insert(records jsonb) RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    c jobflow_columns := jsonb_populate_record(NULL::jobflow_columns, records);
    seqs bigint[];
BEGIN
    WITH inserted AS (
        INSERT INTO jobflow_records (
            phase, id, origin, created, priority, key, slot, trace, job, state, due, data, tags, attempt,
            failures, crashes, error, reason, failed_in, station, started, deadline, ended, files, file_state,
            finalize_at, waits_for, history, parent, journal, entered, initial, names
        )
        SELECT
            unnest(c.phase), unnest(c.id), unnest(c.origin), unnest(c.created), unnest(c.priority),
            unnest(c.key), unnest(c.slot), unnest(c.trace), unnest(c.job), unnest(c.state), unnest(c.due),
            unnest(c.data), unnest(c.tags), unnest(c.attempt), unnest(c.failures), unnest(c.crashes),
            unnest(c.error), unnest(c.reason), unnest(c.failed_in), unnest(c.station), unnest(c.started),
            unnest(c.deadline), unnest(c.ended), unnest(c.files), unnest(c.file_state), unnest(c.finalize_at),
            unnest(c.waits_for), unnest(c.history), unnest(c.parent), unnest(c.journal), unnest(c.entered),
            unnest(c.initial), unnest(c.names)
        ON CONFLICT DO NOTHING
        RETURNING seq
    )
    SELECT array_agg(seq) INTO seqs FROM inserted;
    RETURN seqs;
END $$;

-- Each row answers for the next records: with the seqs of those inserted, or with the holder of one.
-- It carries its own settings, since it also runs on the host's connections.
CREATE OR REPLACE FUNCTION jobflow_add(records jsonb, reuse_keys_before float8)
RETURNS TABLE (seqs bigint[], holder jobflow_records) LANGUAGE plpgsql
SET search_path FROM CURRENT SET enable_seqscan = off SET jit = off AS $$
DECLARE
    total integer := jsonb_array_length(records->'id');
    singles jsonb[] := ARRAY[records];
    r jsonb;
BEGIN
    IF total > 1 THEN
        BEGIN
            seqs := jobflow_insert(records);
            IF cardinality(seqs) = total THEN
                PERFORM jobflow_notify();
                RETURN NEXT;
                RETURN;
            END IF;
            RAISE unique_violation;
        EXCEPTION WHEN unique_violation THEN
            NULL; -- undone, to be done one by one
        END;
        singles := ARRAY(
            SELECT jsonb_object_agg(key, jsonb_build_array(member))
            FROM jsonb_each(records), jsonb_array_elements(value) WITH ORDINALITY AS members (member, place)
            GROUP BY place ORDER BY place
        );
    END IF;

    FOREACH r IN ARRAY singles LOOP
        IF reuse_keys_before IS NOT NULL THEN
            UPDATE jobflow_records SET key = NULL
            WHERE origin = r->'origin'->>0 AND key = r->'key'->>0 AND phase + 0 IN (6, 7)
            AND ended < reuse_keys_before AND NOT EXISTS (SELECT FROM jobflow_records WHERE id = r->'id'->>0);
        END IF;
        holder := NULL;
        LOOP -- again, if the holder is deleted between two statements
            seqs := jobflow_insert(r);
            IF seqs IS NOT NULL THEN
                PERFORM jobflow_notify(CASE WHEN total = 1 THEN r->'job'->>0 END);
                EXIT;
            END IF;
            SELECT * INTO holder FROM jobflow_records WHERE id = r->'id'->>0;
            EXIT WHEN FOUND;
            SELECT * INTO holder FROM jobflow_records WHERE origin = r->'origin'->>0 AND key = r->'key'->>0;
            EXIT WHEN FOUND;
        END LOOP;
        RETURN NEXT;
    END LOOP;
END $$;

-- A note without a value is to be deleted. The others get the revision `number` above the store's last.
CREATE TYPE jobflow_note_change AS (
    place integer, scope text, name text, value text, revision bigint, number integer
);

-- Transitions arrive in rounds. No round names a record or a note twice, so each can be applied in bulk.
-- A round has `updates`, `added` and `notes`, whose members carry the `place` of their transition.
-- Returns the places that were refused and, if notes were named, the store's last revision before the call.
CREATE FUNCTION jobflow_commit(
    rounds jsonb, now float8, OUT refused integer[], OUT base bigint, OUT changed boolean
) LANGUAGE plpgsql AS $$
DECLARE
    c jobflow_columns;
    added jsonb;
    notes jsonb;
    applied integer[];
    latest bigint;
    parents text[] := '{}';
BEGIN
    refused := '{}';
    changed := false;
    FOR turn IN 0 .. jsonb_array_length(rounds) - 1 LOOP
        c := jsonb_populate_record(NULL::jobflow_columns, rounds->turn->'updates');
        added := rounds->turn->'added';
        notes := rounds->turn->'notes';
        IF rounds->turn ? 'parents' THEN
            parents := parents || ARRAY(SELECT jsonb_array_elements_text(rounds->turn->'parents'));
        END IF;

        IF notes <> '[]' THEN
            -- The lock lasts until the commit, so revisions become visible in order and nobody else creates
            -- a note. Deleting one does not need it, so the notes are locked as well.
            IF base IS NULL THEN
                SELECT revision INTO base FROM jobflow_meta FOR NO KEY UPDATE;
            END IF;
            refused := refused || ARRAY(
                SELECT n.place FROM jsonb_populate_recordset(NULL::jobflow_note_change, notes) AS n
                WHERE n.revision <> coalesce(
                    (SELECT revision FROM jobflow_notes WHERE scope = n.scope AND name = n.name FOR UPDATE), 0
                )
            );
        END IF;

        IF c.place IS NOT NULL THEN
            WITH updated AS (
                UPDATE jobflow_records AS stored SET
                    version = stored.version + 1, phase = r.phase, job = r.job, state = r.state, due = r.due,
                    data = r.data, tags = r.tags, attempt = r.attempt, failures = r.failures,
                    crashes = r.crashes, error = r.error, reason = r.reason, failed_in = r.failed_in,
                    station = r.station, started = r.started, deadline = r.deadline, ended = r.ended,
                    files = r.files, file_state = r.file_state, finalize_at = r.finalize_at,
                    waits_for = r.waits_for, history = r.history, parent = r.parent,
                    journal = r.journal, entered = r.entered, initial = r.initial, names = r.names
                FROM (
                    SELECT
                        unnest(c.place) AS place, unnest(c.seq) AS seq, unnest(c.version) AS version,
                        unnest(c.phase) AS phase, unnest(c.job) AS job, unnest(c.state) AS state,
                        unnest(c.due) AS due, unnest(c.data) AS data, unnest(c.tags) AS tags,
                        unnest(c.attempt) AS attempt, unnest(c.failures) AS failures,
                        unnest(c.crashes) AS crashes, unnest(c.error) AS error, unnest(c.reason) AS reason,
                        unnest(c.failed_in) AS failed_in, unnest(c.station) AS station,
                        unnest(c.started) AS started, unnest(c.deadline) AS deadline,
                        unnest(c.ended) AS ended, unnest(c.files) AS files,
                        unnest(c.file_state) AS file_state, unnest(c.finalize_at) AS finalize_at,
                        unnest(c.waits_for) AS waits_for, unnest(c.history) AS history,
                        unnest(c.parent) AS parent, unnest(c.journal) AS journal, unnest(c.entered) AS entered,
                        unnest(c.initial) AS initial, unnest(c.names) AS names
                ) AS r
                WHERE stored.seq = ANY (ARRAY[r.seq]) AND stored.version = r.version
                AND r.place <> ALL (refused)
                RETURNING r.place
            )
            SELECT coalesce(array_agg(place), '{}') INTO applied FROM updated;
            changed := changed OR applied <> '{}';
            IF cardinality(applied) < cardinality(c.place) THEN
                refused := refused || ARRAY(SELECT unnest(c.place) EXCEPT SELECT unnest(applied));
            END IF;
        END IF;

        IF added <> '[]' THEN
            SELECT changed OR count(jobflow_insert(records)) > 0 INTO changed
            FROM jsonb_to_recordset(added) AS a (place integer, records jsonb) WHERE place <> ALL (refused);
        END IF;

        IF notes <> '[]' THEN
            WITH accepted AS (
                SELECT * FROM jsonb_populate_recordset(NULL::jobflow_note_change, notes)
                WHERE place <> ALL (refused)
            ), written AS (
                INSERT INTO jobflow_notes (scope, name, revision, body)
                SELECT scope, name, base + number, value FROM accepted WHERE value IS NOT NULL
                ON CONFLICT (scope, name) DO UPDATE SET revision = excluded.revision, body = excluded.body
            ), deleted AS (
                DELETE FROM jobflow_notes WHERE ctid = ANY (ARRAY(
                    SELECT (SELECT ctid FROM jobflow_notes WHERE scope = n.scope AND name = n.name)
                    FROM accepted AS n WHERE n.value IS NULL
                ))
            )
            SELECT greatest(latest, base + max(number)), changed OR count(*) > 0 INTO latest, changed
            FROM accepted;
        END IF;
    END LOOP;
    IF parents <> '{}' THEN
        -- Two transactions may each close one of the last two parts. The lock lets the later one see both.
        PERFORM FROM jobflow_records WHERE id = ANY (parents) ORDER BY id FOR NO KEY UPDATE;
        UPDATE jobflow_records AS whole SET phase = 0, due = now
        WHERE id = ANY (parents) AND phase + 0 = 2 AND waits_for = 'parts' AND (
            SELECT 1 FROM jobflow_records WHERE parent = whole.id
            AND parent IS NOT NULL AND (phase < 5 OR file_state IN ('filing', 'publishing')) LIMIT 1
        ) IS NULL;
    END IF;
    IF latest IS NOT NULL THEN
        UPDATE jobflow_meta SET revision = latest;
    END IF;
END $$;

-- Commits, then claims. Returns the claimed records, after rows without an id that tell of the commit:
-- one with each refused place as its seq, and one with the base of the revisions as its version.
CREATE FUNCTION jobflow_exchange(rounds jsonb, claims jsonb, claimer text, now float8, announce boolean)
RETURNS SETOF jobflow_records LANGUAGE plpgsql AS $$
DECLARE
    outcome record;
    refusal jobflow_records;
    revisions jobflow_records;
    claim jsonb;
    lock_key integer;
    room bigint;
    timeout float8;
    changed boolean := false;
BEGIN
    IF rounds <> '[]' THEN
        outcome := jobflow_commit(rounds, now);
        changed := outcome.changed;
        FOREACH refusal.seq IN ARRAY outcome.refused LOOP
            RETURN NEXT refusal;
        END LOOP;
        IF outcome.base IS NOT NULL THEN
            revisions.version := outcome.base;
            RETURN NEXT revisions;
        END IF;
    END IF;

    changed := jobflow_pass_turns(now) OR changed;

    IF claims <> '[]' AND (SELECT expires FROM jobflow_leases WHERE station = claimer) > jobflow_clock() THEN
        -- One station at a time counts and claims a limited job. Taking the locks in a fixed order, after
        -- the last statement that can wait for a row, rules out deadlocks.
        FOR lock_key IN
            SELECT hashtext(c->>'job') FROM jsonb_array_elements(claims) AS c
            WHERE c->'concurrency' <> 'null' ORDER BY 1
        LOOP
            PERFORM pg_advisory_xact_lock('jobflow_records'::regclass::oid::integer, lock_key);
        END LOOP;

        FOR position IN 0 .. jsonb_array_length(claims) - 1 LOOP
            claim := claims->position;
            room := (claim->'limit')::bigint;
            timeout := claim->>'timeout';
            IF claim->'concurrency' <> 'null' THEN
                SELECT least(room, (claim->'concurrency')::bigint - count(*)) INTO room
                FROM jobflow_records WHERE phase = 3 AND job = claim->>'job';
            END IF;
            CONTINUE WHEN room <= 0;
            RETURN QUERY
                UPDATE jobflow_records SET
                    phase = 3, state = 'running', attempt = attempt + 1, version = version + 1,
                    station = claimer, started = now, deadline = now + timeout
                WHERE ctid = ANY (ARRAY(
                    SELECT ctid FROM jobflow_records
                    WHERE phase <= 1 AND phase = (claim->'suspects')::boolean::integer AND job = claim->>'job'
                    ORDER BY priority DESC, seq LIMIT room FOR NO KEY UPDATE SKIP LOCKED
                ))
                RETURNING *;
            changed := changed OR FOUND;
        END LOOP;
    END IF;

    IF changed AND announce THEN
        PERFORM jobflow_notify();
    END IF;
END $$;
