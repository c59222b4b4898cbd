-- Format 1 of the journal. A new file gets it, and then each later format. Times are in milliseconds of the model's clock.

CREATE TABLE models (
    id INTEGER PRIMARY KEY,
    name TEXT NOT NULL UNIQUE,
    clock INTEGER NOT NULL DEFAULT 0,
    wall INTEGER NOT NULL,  -- The time of the last batch, since 1970.
    keys INTEGER NOT NULL DEFAULT 0,  -- The keys that count toward the limit.
    bytes INTEGER NOT NULL DEFAULT 0,  -- The size of the stored answers.
    evicted INTEGER NOT NULL DEFAULT 0,  -- No key that is due before this has an answer.
    tombstones INTEGER NOT NULL DEFAULT 0
);

CREATE TABLE sequences (
    id INTEGER PRIMARY KEY,
    model INTEGER NOT NULL,
    scope BLOB NOT NULL,
    pin INTEGER NOT NULL,
    token TEXT NOT NULL,
    holder TEXT NOT NULL,
    position INTEGER NOT NULL,
    steps INTEGER NOT NULL,  -- The number of the latest step. Like the position, it never falls.
    started INTEGER NOT NULL,  -- The number of the START, or 0.
    recoverable INTEGER NOT NULL,
    reason TEXT NOT NULL,
    session INTEGER NOT NULL,
    ttl INTEGER NOT NULL,
    expires INTEGER NOT NULL,
    due INTEGER NOT NULL,  -- When to check `expires`, which changes too often to index. For a tombstone, when it ended.
    UNIQUE (model, scope, pin)
);
CREATE INDEX open_sequences ON sequences (model, due) WHERE reason = '';
CREATE INDEX open_sessions ON sequences (model) WHERE reason = '' AND session;
CREATE INDEX tombstones ON sequences (model, due) WHERE reason != '';

CREATE TABLE records (id INTEGER PRIMARY KEY, sequence INTEGER NOT NULL, data BLOB NOT NULL);
CREATE INDEX records_by_sequence ON records (sequence);

CREATE TABLE callables (
    sequence INTEGER NOT NULL,
    handle INTEGER NOT NULL,
    data BLOB NOT NULL,
    PRIMARY KEY (sequence, handle)
);

CREATE TABLE keys (
    model INTEGER NOT NULL,
    scope BLOB NOT NULL,
    key BLOB NOT NULL,
    sequence INTEGER NOT NULL,  -- The row and the number of its step, or 0 for a stateless request.
    step INTEGER NOT NULL,
    holder TEXT NOT NULL,
    lease INTEGER NOT NULL,
    expires INTEGER NOT NULL,
    due INTEGER NOT NULL,  -- It is later than `expires` for a key that its sequence keeps.
    counted INTEGER NOT NULL,
    fingerprint BLOB NOT NULL,
    applied INTEGER NOT NULL,
    answer BLOB NOT NULL,
    UNIQUE (model, scope, key)
);
CREATE INDEX keys_by_due ON keys (model, due);

CREATE TRIGGER key_added AFTER INSERT ON keys BEGIN
    UPDATE models SET keys = keys + new.counted, bytes = bytes + length(new.answer) WHERE id = new.model;
END;
CREATE TRIGGER key_changed AFTER UPDATE ON keys
WHEN new.counted != old.counted OR length(new.answer) != length(old.answer) BEGIN
    UPDATE models SET keys = keys + new.counted - old.counted, bytes = bytes + length(new.answer) - length(old.answer)
    WHERE id = new.model;
END;
CREATE TRIGGER key_deleted AFTER DELETE ON keys BEGIN
    UPDATE models SET keys = keys - old.counted, bytes = bytes - length(old.answer) WHERE id = old.model;
END;
CREATE TRIGGER sequence_added AFTER INSERT ON sequences WHEN new.reason != '' BEGIN
    UPDATE models SET tombstones = tombstones + 1 WHERE id = new.model;
END;
CREATE TRIGGER sequence_ended_or_reopened AFTER UPDATE OF reason ON sequences BEGIN
    UPDATE models SET tombstones = tombstones + (new.reason != '') - (old.reason != '') WHERE id = new.model;
    DELETE FROM records WHERE sequence = new.id;
    DELETE FROM callables WHERE sequence = new.id;
END;
