-- A store as format 3 wrote it, with its objects in data-3. Never change either: add one for each new format.
BEGIN TRANSACTION;
CREATE TABLE actions (
    seq INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, name TEXT, project TEXT, service TEXT,
    group_id TEXT, code TEXT, state TEXT NOT NULL, ended_at REAL, spec TEXT NOT NULL, record TEXT NOT NULL
    );
INSERT INTO "actions" VALUES(2,'prep',NULL,NULL,NULL,NULL,'sha256:5694d08a2e53ffcae0c3103e5ad6f6076abd960eb1f8a56577040bc1028f702b','succeeded',1015.0,'{"command": "work", "code": "sha256:5694d08a2e53ffcae0c3103e5ad6f6076abd960eb1f8a56577040bc1028f702b", "inputs": {"data": "tree:843a09d24a30bed02d57b99929bb5308686de0d745f08c72982a52cf2e1b2555"}}','{"id": "prep", "fingerprint": "bd50407bb1a1b3c9ac816cdb", "submitted_at": 1012.0, "user": null, "service": null, "lease": false, "folder": null, "path": null, "after": [], "group_id": null, "state": "succeeded", "reason": "exited with code 0", "reason_code": "completed", "number": 1, "retries_used": 0, "quick_ends": 0, "not_before": 0.0, "grown_mib": null, "same_container": false, "ended_at": 1015.0, "unreadable": null}');
INSERT INTO "actions" VALUES(3,'train',NULL,NULL,NULL,NULL,NULL,'running',NULL,'{"command": "work", "inputs": {"tokens": "action:prep"}}','{"id": "train", "fingerprint": "369e41404624439612d9de35", "submitted_at": 1017.0, "user": null, "service": null, "lease": false, "folder": null, "path": null, "after": ["prep"], "group_id": null, "state": "running", "reason": null, "reason_code": null, "number": 1, "retries_used": 0, "quick_ends": 0, "not_before": 0.0, "grown_mib": null, "same_container": false, "ended_at": null, "unreadable": null}');
CREATE TABLE attempts (
    action TEXT NOT NULL, number INTEGER NOT NULL, node TEXT NOT NULL, placed_at REAL NOT NULL, ended_at REAL,
    share REAL NOT NULL, whole_share REAL NOT NULL, price REAL, record TEXT NOT NULL, samples TEXT,
    UNIQUE (action, number)
    );
INSERT INTO "attempts" VALUES('prep',1,'small-4',1012.0,1015.0,0.25,0.25,0.53,'{"number": 1, "node": "small-4", "placed_at": 1012.0, "need": {"gpus": 0, "gpu_mib": null, "split": false, "milli_cpus": 1000, "memory_mib": 0, "models": [], "node": null, "spot": null, "exclusive": false, "most_mib": null, "data": []}, "slices": [], "share": 0.25, "whole_share": 0.25, "price": 0.53, "simulated": false, "env": {}, "intent": null, "reason": "exited with code 0", "reason_code": "completed", "started_at": 1013.0, "ended_at": 1015.0, "exit_code": 0, "peak": {}, "container": null, "ports": [], "healthy": null, "progress": null, "notices": [], "lost": null, "unsaved_until": null, "discard": false, "unreadable": null}',NULL);
INSERT INTO "attempts" VALUES('train',1,'small-4',1017.0,NULL,0.25,0.25,0.53,'{"number": 1, "node": "small-4", "placed_at": 1017.0, "need": {"gpus": 0, "gpu_mib": null, "split": false, "milli_cpus": 1000, "memory_mib": 0, "models": [], "node": null, "spot": null, "exclusive": false, "most_mib": null, "data": []}, "slices": [], "share": 0.25, "whole_share": 0.25, "price": 0.53, "simulated": false, "env": {}, "intent": null, "reason": null, "reason_code": null, "started_at": 1018.0, "ended_at": null, "exit_code": null, "peak": {}, "container": null, "ports": [], "healthy": null, "progress": null, "notices": [], "lost": null, "unsaved_until": null, "discard": false, "unreadable": null}',NULL);
CREATE TABLE contents (
    tree TEXT NOT NULL, object TEXT NOT NULL, PRIMARY KEY (tree, object)
    ) WITHOUT ROWID;
INSERT INTO "contents" VALUES('6829e3911d48baf410df3ef845ece3b0870153f4f5a4d49871bc8cc8d8924e18','4b53720039feed47ae7fc3a3137495caf6443845e60fff51bdc3f853008f9b70');
INSERT INTO "contents" VALUES('843a09d24a30bed02d57b99929bb5308686de0d745f08c72982a52cf2e1b2555','5be12e6bd282443e28a0266fac5f91b587b94f45c15afb9ca695f86997edd253');
INSERT INTO "contents" VALUES('6829e3911d48baf410df3ef845ece3b0870153f4f5a4d49871bc8cc8d8924e18','9a129038d9a00aed0cf6a7ea059ca50a813449061ab87848cf1a13eafdf33b2c');
INSERT INTO "contents" VALUES('e41cd6e20980008dd8ffb957151b2c5c7d0b582cbc5a6a299a64ce2bc7d6c245','c51e455b41df6c017327e16001dd064b8b6733faeaa69b23d9bd79c8079237d5');
INSERT INTO "contents" VALUES('e41cd6e20980008dd8ffb957151b2c5c7d0b582cbc5a6a299a64ce2bc7d6c245','d76169dbc5954ef2ee79384607c856a7d0f2a50129a89d8d991d218a95633814');
INSERT INTO "contents" VALUES('843a09d24a30bed02d57b99929bb5308686de0d745f08c72982a52cf2e1b2555','dba36bffa5cab0f922d087a3aeb179f9d4e745df40b323e1b1471402848c8a3e');
INSERT INTO "contents" VALUES('e41cd6e20980008dd8ffb957151b2c5c7d0b582cbc5a6a299a64ce2bc7d6c245','dba36bffa5cab0f922d087a3aeb179f9d4e745df40b323e1b1471402848c8a3e');
CREATE TABLE events (
    number INTEGER PRIMARY KEY AUTOINCREMENT, at REAL NOT NULL, type TEXT NOT NULL, subject TEXT NOT NULL,
    data TEXT NOT NULL
    );
INSERT INTO "events" VALUES(1,1000.0,'action.state','removed','{"state": "pending", "reason": null, "reason_code": "submitted", "attempt": 1, "exit_code": null, "node": null, "name": null, "project": "vision", "labels": {}, "user": null}');
INSERT INTO "events" VALUES(2,1001.0,'node.state','node-id2','{"state": "claiming", "type": "small", "name": null, "reason": null}');
INSERT INTO "events" VALUES(3,1008.0,'node.state','small-4','{"state": "held", "type": "small", "name": null, "reason": "its agent is starting"}');
INSERT INTO "events" VALUES(4,1008.0,'node.state','small-4','{"state": "ready", "type": "small", "name": null, "reason": null, "launch_seconds": 7.0}');
INSERT INTO "events" VALUES(5,1008.0,'action.state','removed','{"state": "starting", "reason": null, "reason_code": null, "attempt": 1, "exit_code": null, "node": "small-4", "name": null, "project": "vision", "labels": {}, "user": null}');
INSERT INTO "events" VALUES(6,1009.0,'action.state','removed','{"state": "running", "reason": null, "reason_code": null, "attempt": 1, "exit_code": null, "node": "small-4", "name": null, "project": "vision", "labels": {}, "user": null}');
INSERT INTO "events" VALUES(7,1010.0,'action.state','removed','{"state": "succeeded", "reason": "exited with code 0", "reason_code": "completed", "attempt": 1, "exit_code": 0, "node": "small-4", "name": null, "project": "vision", "labels": {}, "user": null}');
INSERT INTO "events" VALUES(8,1012.0,'action.removed','removed','{"cause": "requested", "user": null}');
INSERT INTO "events" VALUES(9,1012.0,'action.state','prep','{"state": "pending", "reason": null, "reason_code": "submitted", "attempt": 1, "exit_code": null, "node": null, "name": null, "project": null, "labels": {}, "user": null}');
INSERT INTO "events" VALUES(10,1012.0,'action.state','prep','{"state": "starting", "reason": null, "reason_code": null, "attempt": 1, "exit_code": null, "node": "small-4", "name": null, "project": null, "labels": {}, "user": null}');
INSERT INTO "events" VALUES(11,1014.0,'action.state','prep','{"state": "running", "reason": null, "reason_code": null, "attempt": 1, "exit_code": null, "node": "small-4", "name": null, "project": null, "labels": {}, "user": null}');
INSERT INTO "events" VALUES(12,1015.0,'action.state','prep','{"state": "succeeded", "reason": "exited with code 0", "reason_code": "completed", "attempt": 1, "exit_code": 0, "node": "small-4", "name": null, "project": null, "labels": {}, "user": null}');
INSERT INTO "events" VALUES(13,1017.0,'action.state','train','{"state": "pending", "reason": null, "reason_code": "submitted", "attempt": 1, "exit_code": null, "node": null, "name": null, "project": null, "labels": {}, "user": null}');
INSERT INTO "events" VALUES(14,1017.0,'action.state','train','{"state": "starting", "reason": null, "reason_code": null, "attempt": 1, "exit_code": null, "node": "small-4", "name": null, "project": null, "labels": {}, "user": null}');
INSERT INTO "events" VALUES(15,1019.0,'action.state','train','{"state": "running", "reason": null, "reason_code": null, "attempt": 1, "exit_code": null, "node": "small-4", "name": null, "project": null, "labels": {}, "user": null}');
CREATE TABLE inputs (
    action TEXT NOT NULL, name TEXT NOT NULL, source TEXT, tree TEXT, size INTEGER NOT NULL,
    PRIMARY KEY (action, name)
    );
INSERT INTO "inputs" VALUES('prep','data',NULL,'843a09d24a30bed02d57b99929bb5308686de0d745f08c72982a52cf2e1b2555',5);
INSERT INTO "inputs" VALUES('train','tokens','prep','e41cd6e20980008dd8ffb957151b2c5c7d0b582cbc5a6a299a64ce2bc7d6c245',11);
CREATE TABLE loose_trees (id TEXT PRIMARY KEY);
CREATE TABLE objects (
    name TEXT PRIMARY KEY, size INTEGER NOT NULL, state TEXT NOT NULL, trees INTEGER NOT NULL DEFAULT 0,
    offers INTEGER NOT NULL DEFAULT 0, kept_until REAL NOT NULL DEFAULT 0,
    wanted_until REAL NOT NULL DEFAULT 0, origin TEXT
    ) WITHOUT ROWID;
INSERT INTO "objects" VALUES('03f7d94a41fb4b05460fcd12bfc2aab8025c1cb00d6c0e08df3a8e6af1221523',216,'offered',0,1,1619.0,22619.0,NULL);
INSERT INTO "objects" VALUES('4b53720039feed47ae7fc3a3137495caf6443845e60fff51bdc3f853008f9b70',215,'present',1,0,0.0,0.0,NULL);
INSERT INTO "objects" VALUES('5694d08a2e53ffcae0c3103e5ad6f6076abd960eb1f8a56577040bc1028f702b',4,'present',0,1,4600.0,22600.0,NULL);
INSERT INTO "objects" VALUES('5be12e6bd282443e28a0266fac5f91b587b94f45c15afb9ca695f86997edd253',215,'present',1,0,0.0,0.0,NULL);
INSERT INTO "objects" VALUES('9a129038d9a00aed0cf6a7ea059ca50a813449061ab87848cf1a13eafdf33b2c',7,'present',1,0,0.0,0.0,NULL);
INSERT INTO "objects" VALUES('c51e455b41df6c017327e16001dd064b8b6733faeaa69b23d9bd79c8079237d5',6,'present',1,0,0.0,0.0,NULL);
INSERT INTO "objects" VALUES('d76169dbc5954ef2ee79384607c856a7d0f2a50129a89d8d991d218a95633814',274,'present',1,0,0.0,0.0,NULL);
INSERT INTO "objects" VALUES('dba36bffa5cab0f922d087a3aeb179f9d4e745df40b323e1b1471402848c8a3e',5,'present',2,0,0.0,0.0,NULL);
INSERT INTO "objects" VALUES('fbf980930eee5837329586f5075e7f07e0d0d6ad409fedbb65d174144966c3fa',11,'offered',0,1,1619.0,22619.0,NULL);
CREATE TABLE removed_attempts (
    action TEXT NOT NULL, node TEXT NOT NULL, placed_at REAL NOT NULL, ended_at REAL NOT NULL,
    share REAL NOT NULL, whole_share REAL NOT NULL, project TEXT, labels TEXT NOT NULL
    );
INSERT INTO "removed_attempts" VALUES('removed','small-4',1008.0,1010.0,0.25,1.0,'vision','{}');
CREATE TABLE rentals (
    node TEXT NOT NULL, type TEXT NOT NULL, price REAL, started_at REAL NOT NULL, seen_at REAL NOT NULL,
    open INTEGER NOT NULL
    );
INSERT INTO "rentals" VALUES('head-1','head',0.0,1001.0,1001.0,1);
INSERT INTO "rentals" VALUES('small-4','small',0.53,1003.0,1003.0,1);
CREATE TABLE shelves (
    shelf TEXT NOT NULL, key TEXT NOT NULL, value TEXT NOT NULL, PRIMARY KEY (shelf, key)
    );
INSERT INTO "shelves" VALUES('nodes','node-id2','{"key": "node-id2", "type": "small", "claim": "rayfleet-claim-id3", "since": 1008.0, "phase": "ready", "cause": "agent_reported", "detail": null, "claimed_at": 1001.0, "machine": "small-4", "hardware": "[4, 16384, [{\"model\": \"simulated\", \"memory_mib\": 16384}]]", "ip": "10.0.0.1", "name": null, "kept": false, "keep_until": null, "keep_idle": null, "leaving": null}');
INSERT INTO "shelves" VALUES('capacities','small','{"cards": [16384], "memory": 16384, "models": ["simulated"], "cpus": 4, "offer": "[\"[4, 16384, [{\\\"model\\\": \\\"simulated\\\", \\\"memory_mib\\\": 16384}]]\", null]"}');
CREATE TABLE snapshots (action TEXT PRIMARY KEY, tree TEXT NOT NULL, record TEXT NOT NULL);
INSERT INTO "snapshots" VALUES('prep','e41cd6e20980008dd8ffb957151b2c5c7d0b582cbc5a6a299a64ce2bc7d6c245','{"tree": "e41cd6e20980008dd8ffb957151b2c5c7d0b582cbc5a6a299a64ce2bc7d6c245", "size": 11, "files": 2, "attempt": 1, "taken_at": 0.0, "sequence": 0, "final": false, "unasked": false, "places": []}');
INSERT INTO "snapshots" VALUES('train','6829e3911d48baf410df3ef845ece3b0870153f4f5a4d49871bc8cc8d8924e18','{"tree": "6829e3911d48baf410df3ef845ece3b0870153f4f5a4d49871bc8cc8d8924e18", "size": 7, "files": 1, "attempt": 1, "taken_at": 0.0, "sequence": 3, "final": false, "unasked": false, "places": []}');
CREATE TABLE stored_bytes (total INTEGER NOT NULL);
INSERT INTO "stored_bytes" VALUES(953);
CREATE TABLE trees (
    id TEXT PRIMARY KEY, manifest TEXT, size INTEGER NOT NULL, files INTEGER NOT NULL, used_at REAL NOT NULL,
    committed_at REAL NOT NULL DEFAULT 0
    );
INSERT INTO "trees" VALUES('843a09d24a30bed02d57b99929bb5308686de0d745f08c72982a52cf2e1b2555','5be12e6bd282443e28a0266fac5f91b587b94f45c15afb9ca695f86997edd253',5,1,0.0,1000.0);
INSERT INTO "trees" VALUES('e41cd6e20980008dd8ffb957151b2c5c7d0b582cbc5a6a299a64ce2bc7d6c245','d76169dbc5954ef2ee79384607c856a7d0f2a50129a89d8d991d218a95633814',11,2,0.0,0.0);
INSERT INTO "trees" VALUES('6829e3911d48baf410df3ef845ece3b0870153f4f5a4d49871bc8cc8d8924e18','4b53720039feed47ae7fc3a3137495caf6443845e60fff51bdc3f853008f9b70',7,1,0.0,0.0);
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
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('actions',3);
INSERT INTO "sqlite_sequence" VALUES('events',15);
COMMIT;
PRAGMA user_version = 3;
