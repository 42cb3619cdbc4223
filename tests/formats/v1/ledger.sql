-- A ledger of schema version 1. SQLite and PostgreSQL both read this.
CREATE TABLE gpu_spawner_version (
    version_num VARCHAR(32) NOT NULL,
    CONSTRAINT gpu_spawner_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO gpu_spawner_version VALUES ('1');

CREATE TABLE gpu_spawner_records (
    claim_id TEXT NOT NULL,
    user_name TEXT NOT NULL,
    server_name TEXT NOT NULL,
    group_names TEXT NOT NULL,
    model TEXT NOT NULL,
    mode TEXT NOT NULL,
    mig_profile TEXT,
    count INTEGER NOT NULL,
    cards DOUBLE PRECISION NOT NULL,
    started_at DOUBLE PRECISION NOT NULL,
    ended_at DOUBLE PRECISION NOT NULL,
    is_open BOOLEAN NOT NULL,
    known_seconds DOUBLE PRECISION NOT NULL,
    busy_seconds DOUBLE PRECISION,
    idle_stop_at DOUBLE PRECISION,
    idle_dry_run_at DOUBLE PRECISION,
    PRIMARY KEY (claim_id)
);
CREATE INDEX ix_gpu_spawner_records_ended_at ON gpu_spawner_records (ended_at);
CREATE INDEX ix_gpu_spawner_records_is_open ON gpu_spawner_records (is_open);
CREATE INDEX ix_gpu_spawner_records_user_name ON gpu_spawner_records (user_name);

INSERT INTO gpu_spawner_records VALUES
    ('ada-0', 'ada', 'train', '["ml", "\u00e9quipe"]', 'A100', 'exclusive', NULL, 2, 2.0,
     1772409600.0, 1772445600.0, FALSE, 18000.0, 3600.0, 1772443800.0, NULL),
    ('bob-4', 'bob', '', '[]', 'T4', 'shared', NULL, 1, 0.25,
     1772424000.0, 1772452800.0, FALSE, 0.0, NULL, NULL, 1772427600.0),
    ('cy-8', 'cy', '', '["ml"]', 'A30', 'mig', '2g.12gb', 1, 0.5,
     1772438400.0, 1772442000.0, TRUE, 0.0, NULL, NULL, NULL);
