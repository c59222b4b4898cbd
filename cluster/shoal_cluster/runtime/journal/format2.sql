-- Turns format 1 into format 2.

-- A process that opened the file in format 1 fails on the new name, opens the file again, and is refused.
ALTER TABLE models RENAME COLUMN clock TO now;
ALTER TABLE models ADD COLUMN logs INTEGER NOT NULL DEFAULT 0;  -- The size of its sequences' records.
ALTER TABLE models ADD COLUMN notes INTEGER NOT NULL DEFAULT 0;
ALTER TABLE models ADD COLUMN behind INTEGER;  -- How far `now` is behind its server's clock.

ALTER TABLE sequences ADD COLUMN number INTEGER NOT NULL DEFAULT 0;
ALTER TABLE sequences ADD COLUMN strikes INTEGER NOT NULL DEFAULT 0;
ALTER TABLE sequences ADD COLUMN calling INTEGER;  -- When its uncommitted step first called another sequence.
ALTER TABLE sequences ADD COLUMN calling_key BLOB NOT NULL DEFAULT x'';
ALTER TABLE sequences ADD COLUMN calling_fingerprint BLOB NOT NULL DEFAULT x'';
ALTER TABLE sequences ADD COLUMN ends INTEGER NOT NULL DEFAULT 0;  -- How far End has raised the position.
ALTER TABLE sequences ADD COLUMN log INTEGER NOT NULL DEFAULT 0;  -- The size of its records.
ALTER TABLE sequences ADD COLUMN log_id INTEGER NOT NULL DEFAULT 0;  -- The `log` of its records.
ALTER TABLE sequences ADD COLUMN dropped INTEGER NOT NULL DEFAULT 0;  -- Whether its records were deleted for room.
ALTER TABLE sequences ADD COLUMN began INTEGER NOT NULL DEFAULT 0;  -- The wall's time at its opening or its START.
ALTER TABLE sequences ADD COLUMN ended INTEGER NOT NULL DEFAULT 0;  -- The wall's time at its end.
ALTER TABLE sequences ADD COLUMN start_position INTEGER NOT NULL DEFAULT 0;

-- The clock of each server's name. It dates `calling` and the first lease of a key.
CREATE TABLE servers (name TEXT PRIMARY KEY, now INTEGER NOT NULL, wall INTEGER NOT NULL) WITHOUT ROWID;

-- Deleting a long log writes more than a full disk can take at once, so it is first only listed here.
CREATE TABLE discarded (log INTEGER PRIMARY KEY);
ALTER TABLE records RENAME COLUMN sequence TO log;

CREATE TABLE notes (
    id INTEGER PRIMARY KEY,  -- It rises with each write.
    model INTEGER NOT NULL,
    scope BLOB NOT NULL,
    data BLOB NOT NULL,
    UNIQUE (model, scope)
);
CREATE INDEX notes_by_age ON notes (model, id);

CREATE TRIGGER note_added AFTER INSERT ON notes BEGIN
    UPDATE models SET notes = notes + 1 WHERE id = new.model;
END;
CREATE TRIGGER note_deleted AFTER DELETE ON notes BEGIN
    UPDATE models SET notes = notes - 1 WHERE id = old.model;
END;
CREATE TRIGGER log_changed AFTER UPDATE OF log ON sequences WHEN new.log != old.log BEGIN
    UPDATE models SET logs = logs + new.log - old.log WHERE id = new.model;
END;
CREATE TRIGGER log_replaced AFTER UPDATE OF log_id ON sequences WHEN old.log BEGIN
    INSERT INTO discarded VALUES (old.log_id);
END;
DROP TRIGGER sequence_ended_or_reopened;
CREATE TRIGGER sequence_ended_or_reopened AFTER UPDATE OF reason ON sequences BEGIN
    UPDATE models SET tombstones = tombstones + (new.reason != '') - (old.reason != '') WHERE id = new.model;
    UPDATE sequences SET log = 0, log_id = random(), ended = (SELECT wall FROM models WHERE id = new.model)
    WHERE id = new.id;
    DELETE FROM callables WHERE sequence = new.id;
END;

UPDATE sequences SET number = steps - started + 1 WHERE started;
UPDATE sequences SET start_position = CASE WHEN started THEN started ELSE position END;
UPDATE sequences SET log_id = id, log = (SELECT total(length(data)) FROM records WHERE records.log = sequences.id);

-- In format 1, the key "n" + KEY said that the request KEY had called a sequence. A stateless request that did so from
-- a shared batch cannot run again, because it would derive other keys. A step's such key never had an answer.
INSERT INTO keys
SELECT model, scope, substr(key, 2), 0, 0, '', 0, expires, due, 1, x'', 1, x'' FROM keys
WHERE substr(key, 1, 1) = x'6e' AND NOT sequence AND answer IN (CAST('shared' AS BLOB), x'')
ON CONFLICT (model, scope, key) DO UPDATE
SET holder = '', lease = 0, expires = excluded.expires, due = excluded.due, fingerprint = x'', applied = 1
WHERE NOT applied;
DELETE FROM keys WHERE substr(key, 1, 1) = x'6e';
