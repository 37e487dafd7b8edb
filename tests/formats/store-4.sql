-- A store as format 4 wrote it. Never change it: add one for each new format.
BEGIN TRANSACTION;
CREATE TABLE actions (
    seq INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, name TEXT, project TEXT, service TEXT,
    group_id TEXT, code TEXT, state TEXT NOT NULL, ended_at REAL, spec TEXT NOT NULL, record TEXT NOT NULL
    );
INSERT INTO "actions" VALUES(1,'map-0','map',NULL,NULL,NULL,NULL,'succeeded',1021.0,'{"command": "work", "name": "map"}','{"id": "map-0", "fingerprint": "c0ebd4db291b0e7ccf0eb0a7", "submitted_at": 1000.0, "user": null, "service": null, "lease": false, "folder": null, "path": null, "after": [], "group_id": null, "state": "succeeded", "reason": "exited with code 0", "reason_code": "completed", "number": 1, "retries_used": 0, "quick_ends": 0, "not_before": 0.0, "grown_mib": null, "same_container": false, "ended_at": 1021.0, "unreadable": null}');
INSERT INTO "actions" VALUES(2,'map-1','map',NULL,NULL,NULL,NULL,'running',NULL,'{"command": "work", "name": "map"}','{"id": "map-1", "fingerprint": "2fc9feebe2c7ff4d962c8a1f", "submitted_at": 1000.0, "user": null, "service": null, "lease": false, "folder": null, "path": null, "after": [], "group_id": null, "state": "running", "reason": null, "reason_code": null, "number": 1, "retries_used": 0, "quick_ends": 0, "not_before": 0.0, "grown_mib": null, "same_container": false, "ended_at": null, "unreadable": null}');
INSERT INTO "actions" VALUES(3,'reduce',NULL,NULL,NULL,NULL,NULL,'pending',NULL,'{"command": "work", "after": ["map"]}','{"id": "reduce", "fingerprint": "d9e339bf3756bae338ed1f04", "submitted_at": 1000.0, "user": null, "service": null, "lease": false, "folder": null, "path": null, "after": ["all/f32889087b8ed8e961891eb4"], "group_id": null, "state": "pending", "reason": null, "reason_code": "submitted", "number": 1, "retries_used": 0, "quick_ends": 0, "not_before": 0.0, "grown_mib": null, "same_container": false, "ended_at": null, "unreadable": null}');
CREATE TABLE attempts (
    action TEXT NOT NULL, number INTEGER NOT NULL, node TEXT NOT NULL, placed_at REAL NOT NULL, ended_at REAL,
    share REAL NOT NULL, whole_share REAL NOT NULL, price REAL, record TEXT NOT NULL, samples TEXT,
    UNIQUE (action, number)
    );
INSERT INTO "attempts" VALUES('map-1',1,'small-4',1008.0,NULL,0.25,0.25,0.53,'{"number": 1, "node": "small-4", "placed_at": 1008.0, "need": {"gpus": 0, "gpu_mib": null, "split": false, "milli_cpus": 1000, "memory_mib": 0, "models": [], "node": null, "spot": null, "exclusive": false, "most_mib": null, "data": []}, "slices": [], "share": 0.25, "whole_share": 0.25, "price": 0.53, "simulated": false, "env": {}, "intent": null, "reason": null, "reason_code": null, "started_at": 1008.0, "ended_at": null, "exit_code": null, "peak": {}, "container": null, "ports": [], "healthy": null, "progress": null, "notices": [], "lost": null, "unsaved_until": null, "discard": false, "unreadable": null}',NULL);
INSERT INTO "attempts" VALUES('map-0',1,'small-4',1008.0,1021.0,0.25,0.25,0.53,'{"number": 1, "node": "small-4", "placed_at": 1008.0, "need": {"gpus": 0, "gpu_mib": null, "split": false, "milli_cpus": 1000, "memory_mib": 0, "models": [], "node": null, "spot": null, "exclusive": false, "most_mib": null, "data": []}, "slices": [], "share": 0.25, "whole_share": 0.25, "price": 0.53, "simulated": false, "env": {}, "intent": null, "reason": "exited with code 0", "reason_code": "completed", "started_at": 1008.0, "ended_at": 1021.0, "exit_code": 0, "peak": {}, "container": null, "ports": [], "healthy": null, "progress": null, "notices": [], "lost": null, "unsaved_until": null, "discard": false, "unreadable": null}',NULL);
CREATE TABLE contents (
    tree TEXT NOT NULL, object TEXT NOT NULL, PRIMARY KEY (tree, object)
    ) WITHOUT ROWID;
CREATE TABLE events (
    number INTEGER PRIMARY KEY AUTOINCREMENT, at REAL NOT NULL, type TEXT NOT NULL, subject TEXT NOT NULL,
    data TEXT NOT NULL
    );
INSERT INTO "events" VALUES(1,1000.0,'action.state','map-0','{"state": "pending", "reason": null, "reason_code": "submitted", "attempt": 1, "exit_code": null, "node": null, "name": "map", "project": null, "labels": {}, "user": null}');
INSERT INTO "events" VALUES(2,1000.0,'action.state','map-1','{"state": "pending", "reason": null, "reason_code": "submitted", "attempt": 1, "exit_code": null, "node": null, "name": "map", "project": null, "labels": {}, "user": null}');
INSERT INTO "events" VALUES(3,1000.0,'action.state','reduce','{"state": "pending", "reason": null, "reason_code": "submitted", "attempt": 1, "exit_code": null, "node": null, "name": null, "project": null, "labels": {}, "user": null}');
INSERT INTO "events" VALUES(4,1001.0,'node.state','node-id2','{"state": "claiming", "type": "small", "name": null, "reason": null}');
INSERT INTO "events" VALUES(5,1008.0,'node.state','small-4','{"state": "held", "type": "small", "name": null, "reason": "its agent is starting"}');
INSERT INTO "events" VALUES(6,1008.0,'node.state','small-4','{"state": "ready", "type": "small", "name": null, "reason": null, "launch_seconds": 7.0}');
INSERT INTO "events" VALUES(7,1008.0,'action.state','map-0','{"state": "starting", "reason": null, "reason_code": null, "attempt": 1, "exit_code": null, "node": "small-4", "name": "map", "project": null, "labels": {}, "user": null}');
INSERT INTO "events" VALUES(8,1008.0,'action.state','map-1','{"state": "starting", "reason": null, "reason_code": null, "attempt": 1, "exit_code": null, "node": "small-4", "name": "map", "project": null, "labels": {}, "user": null}');
INSERT INTO "events" VALUES(9,1009.0,'action.state','map-0','{"state": "running", "reason": null, "reason_code": null, "attempt": 1, "exit_code": null, "node": "small-4", "name": "map", "project": null, "labels": {}, "user": null}');
INSERT INTO "events" VALUES(10,1009.0,'action.state','map-1','{"state": "running", "reason": null, "reason_code": null, "attempt": 1, "exit_code": null, "node": "small-4", "name": "map", "project": null, "labels": {}, "user": null}');
INSERT INTO "events" VALUES(11,1021.0,'action.state','map-0','{"state": "succeeded", "reason": "exited with code 0", "reason_code": "completed", "attempt": 1, "exit_code": 0, "node": "small-4", "name": "map", "project": null, "labels": {}, "user": null}');
CREATE TABLE inputs (
    action TEXT NOT NULL, name TEXT NOT NULL, source TEXT, tree TEXT, size INTEGER NOT NULL,
    PRIMARY KEY (action, name)
    );
CREATE TABLE loose_trees (id TEXT PRIMARY KEY);
CREATE TABLE namesakes (
    action TEXT PRIMARY KEY, token TEXT NOT NULL
    ) WITHOUT ROWID;
INSERT INTO "namesakes" VALUES('map-0','all/f32889087b8ed8e961891eb4');
INSERT INTO "namesakes" VALUES('map-1','all/f32889087b8ed8e961891eb4');
CREATE TABLE objects (
    name TEXT PRIMARY KEY, size INTEGER NOT NULL, state TEXT NOT NULL, trees INTEGER NOT NULL DEFAULT 0,
    offers INTEGER NOT NULL DEFAULT 0, kept_until REAL NOT NULL DEFAULT 0,
    wanted_until REAL NOT NULL DEFAULT 0, origin TEXT
    ) WITHOUT ROWID;
CREATE TABLE removed_attempts (
    action TEXT NOT NULL, node TEXT NOT NULL, placed_at REAL NOT NULL, ended_at REAL NOT NULL,
    share REAL NOT NULL, whole_share REAL NOT NULL, project TEXT, labels TEXT NOT NULL
    );
CREATE TABLE rentals (
    node TEXT NOT NULL, type TEXT NOT NULL, price REAL, started_at REAL NOT NULL, seen_at REAL NOT NULL,
    open INTEGER NOT NULL
    , holder TEXT);
INSERT INTO "rentals" VALUES('head-1','head',0.0,1001.0,1001.0,1,NULL);
INSERT INTO "rentals" VALUES('small-4','small',0.53,1003.0,1003.0,1,'fleet');
INSERT INTO "rentals" VALUES('small-0','small',0.5,0.0,720.0,0,'ray');
CREATE TABLE shelves (
    shelf TEXT NOT NULL, key TEXT NOT NULL, value TEXT NOT NULL, PRIMARY KEY (shelf, key)
    );
INSERT INTO "shelves" VALUES('nodes','node-id2','{"key": "node-id2", "type": "small", "claim": "rayfleet-claim-id3", "since": 1008.0, "phase": "ready", "cause": "agent_reported", "detail": null, "claimed_at": 1001.0, "machine": "small-4", "hardware": "[4, 16384, [{\"model\": \"simulated\", \"memory_mib\": 16384}]]", "ip": "10.0.0.1", "name": null, "kept": false, "keep_until": null, "keep_idle": null, "leaving": null, "overdue": false}');
INSERT INTO "shelves" VALUES('capacities','small','{"cards": [16384], "memory": 16384, "models": ["simulated"], "cpus": 4, "offer": "[\"[4, 16384, [{\\\"model\\\": \\\"simulated\\\", \\\"memory_mib\\\": 16384}]]\", null]"}');
CREATE TABLE snapshots (action TEXT PRIMARY KEY, tree TEXT NOT NULL, record TEXT NOT NULL);
CREATE TABLE state_counts (state TEXT PRIMARY KEY, actions INTEGER NOT NULL) WITHOUT ROWID;
INSERT INTO "state_counts" VALUES('pending',1);
INSERT INTO "state_counts" VALUES('running',1);
INSERT INTO "state_counts" VALUES('starting',0);
INSERT INTO "state_counts" VALUES('succeeded',1);
CREATE TABLE stored_bytes (total INTEGER NOT NULL);
INSERT INTO "stored_bytes" VALUES(0);
CREATE TABLE trees (
    id TEXT PRIMARY KEY, manifest TEXT, size INTEGER NOT NULL, files INTEGER NOT NULL, used_at REAL NOT NULL,
    committed_at REAL NOT NULL DEFAULT 0
    );
CREATE INDEX actions_by_state ON actions (state, seq);
CREATE INDEX actions_by_name ON actions (name) WHERE name IS NOT NULL;
CREATE INDEX actions_by_service ON actions (service) WHERE service IS NOT NULL;
CREATE INDEX actions_by_group ON actions (group_id) WHERE group_id IS NOT NULL;
CREATE INDEX actions_by_end ON actions (ended_at) WHERE ended_at IS NOT NULL;
CREATE INDEX objects_in_no_tree ON objects (name) WHERE trees = 0;
CREATE INDEX objects_offered ON objects (name, kept_until, size) WHERE state = 'offered';
CREATE INDEX objects_doomed ON objects (name) WHERE state = 'doomed';
CREATE INDEX objects_elsewhere ON objects (name) WHERE origin IS NOT NULL;
CREATE INDEX contents_by_object ON contents (object);
CREATE TRIGGER object_added AFTER INSERT ON objects
    BEGIN UPDATE stored_bytes SET total = total + new.size; END;
CREATE TRIGGER object_resized AFTER UPDATE OF size ON objects WHEN new.size != old.size
    BEGIN UPDATE stored_bytes SET total = total + new.size - old.size; END;
CREATE TRIGGER object_removed AFTER DELETE ON objects
    BEGIN UPDATE stored_bytes SET total = total - old.size; END;
CREATE TRIGGER content_added AFTER INSERT ON contents
    BEGIN UPDATE objects SET trees = trees + 1 WHERE name = new.object; END;
CREATE TRIGGER content_removed AFTER DELETE ON contents
    BEGIN UPDATE objects SET trees = trees - 1 WHERE name = old.object; END;
CREATE INDEX snapshots_by_tree ON snapshots (tree);
CREATE INDEX inputs_by_tree ON inputs (tree) WHERE tree IS NOT NULL;
CREATE INDEX inputs_by_source ON inputs (source) WHERE source IS NOT NULL;
CREATE INDEX actions_by_code ON actions (code) WHERE code IS NOT NULL;
CREATE INDEX removed_attempts_by_action ON removed_attempts (action);
CREATE INDEX namesakes_by_token ON namesakes (token);
CREATE INDEX rentals_by_node ON rentals (node, seen_at);
CREATE INDEX rentals_open ON rentals (node) WHERE open;
CREATE INDEX attempts_by_end ON attempts (ended_at);
CREATE INDEX removed_attempts_by_end ON removed_attempts (ended_at);
CREATE INDEX actions_live_by_name ON actions (name) WHERE name IS NOT NULL AND ended_at IS NULL;
CREATE TRIGGER action_added AFTER INSERT ON actions BEGIN
    INSERT INTO state_counts VALUES (new.state, 1) ON CONFLICT (state) DO UPDATE SET actions = actions + 1;
    END;
CREATE TRIGGER action_moved AFTER UPDATE OF state ON actions WHEN new.state != old.state BEGIN
    UPDATE state_counts SET actions = actions - 1 WHERE state = old.state;
    INSERT INTO state_counts VALUES (new.state, 1) ON CONFLICT (state) DO UPDATE SET actions = actions + 1;
    END;
CREATE TRIGGER action_removed AFTER DELETE ON actions BEGIN
    UPDATE state_counts SET actions = actions - 1 WHERE state = old.state;
    END;
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('actions',3);
INSERT INTO "sqlite_sequence" VALUES('events',11);
COMMIT;
PRAGMA user_version = 4;
